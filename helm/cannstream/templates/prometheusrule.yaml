{{- if include "cannstream.wanted" (list . .Values.prometheusRule.enabled "PrometheusRule") -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "cannstream.metadata" (list . (include "cannstream.name" .) .Values.prometheusRule.labels) | nindent 2 }}
spec:
  {{- .Files.Get "files/rules.yaml" | nindent 2 }}
{{- end }}
