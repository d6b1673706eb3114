{{- $part := list . "cluster" -}}
{{- with $name := (include "cannstream.components" . | fromYaml).cluster -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "cannstream.metadata" (list $ $name (dict "app.kubernetes.io/component" "cluster")) | nindent 2 }}
spec:
  replicas: {{ int $.Values.cluster.replicas }}
  selector:
    matchLabels: {{- include "cannstream.componentSelector" $part | nindent 6 }}
  template:
    metadata: {{- include "cannstream.podMetadata" $part | nindent 6 }}
    spec:
      {{- include "cannstream.podSpec" $part | nindent 6 }}
      {{- with $.Values.cluster.nodeSelector }}
      nodeSelector: {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: cannstream
          args: [cluster]
          env:
            - name: CANNSTREAM_CONFIG
              value: /etc/cannstream/settings.toml
          {{- include "cannstream.container" $part | nindent 10 }}
          {{- include "cannstream.securityContext" (list 65532 list) | nindent 10 }}
          volumeMounts:
            - name: settings
              mountPath: /etc/cannstream
              readOnly: true
      volumes:
        {{- include "cannstream.settingsVolume" $part | nindent 8 }}
{{- end }}
