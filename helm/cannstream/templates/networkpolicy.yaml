{{- if .Values.networkPolicy.enabled -}}
{{- $ports := list -}}
{{- range concat (.Values.kafka.brokers | default list) (.Values.networkPolicy.kafkaPorts | default list) -}}
{{- $ports = append $ports (ternary (toString . | splitList ":" | last) . (kindIs "string" .) | int) -}}
{{- end -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "cannstream.metadata" (list . (include "cannstream.name" .) dict) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "cannstream.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports:
        - port: metrics
      {{- with .Values.networkPolicy.metricsFrom }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
  {{- if .Values.kafka.brokers }}
  egress:
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
    - ports:
        {{- range uniq $ports }}
        - port: {{ . }}
        {{- end }}
      {{- with .Values.networkPolicy.kafkaTo }}
      to: {{- toYaml . | nindent 8 }}
      {{- end }}
  {{- end }}
{{- end }}
