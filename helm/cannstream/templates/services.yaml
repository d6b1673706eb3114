{{- range $component, $name := include "cannstream.components" . | fromYaml }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "cannstream.metadata" (list $ $name (dict "app.kubernetes.io/component" $component)) | nindent 2 }}
spec:
  clusterIP: None
  # A pod is unready while Kafka is down, and its metrics are what say so.
  publishNotReadyAddresses: true
  selector: {{- include "cannstream.componentSelector" (list $ $component) | nindent 4 }}
  ports:
    - name: metrics
      port: {{ int (get $.Values $component).port }}
      targetPort: metrics
{{- end }}
