{{- range $component, $name := include "cannstream.components" . | fromYaml }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "cannstream.metadata" (list $ $name (dict "app.kubernetes.io/component" $component)) | nindent 2 }}
data:
  settings.toml: {{ include "cannstream.settings" (list $ $component) | quote }}
{{- end }}
