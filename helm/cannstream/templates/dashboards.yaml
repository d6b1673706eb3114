{{- if .Values.dashboards.enabled }}
{{- $annotations := dict "annotations" (.Values.dashboards.annotations | default dict) }}
{{- range $path, $_ := .Files.Glob "files/grafana/*.json" }}
{{- $name := printf "%s-dashboard-%s" (include "cannstream.name" $) (base $path | trimSuffix ".json") }}
{{- $metadata := include "cannstream.metadata" (list $ $name $.Values.dashboards.labels) | fromYaml }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- merge (pick $.Values.dashboards "namespace") $metadata $annotations | toYaml | nindent 2 }}
data:
  # The sidecar puts the files of all charts in one folder.
  cannstream-{{ base $path }}: {{ $.Files.Get $path | quote }}
{{- end }}
{{- end }}
