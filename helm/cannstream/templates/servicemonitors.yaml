{{- if include "cannstream.wanted" (list . .Values.serviceMonitor.enabled "ServiceMonitor") }}
{{- range $component, $name := include "cannstream.components" . | fromYaml }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "cannstream.metadata" (list $ $name $.Values.serviceMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "cannstream.componentSelector" (list $ $component) | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ quote $.Values.serviceMonitor.interval }}
      # A capture's namespace is its job's, not the daemon's.
      honorLabels: true
      {{- if eq $component "daemon" }}
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: node
        # Alerts and dashboards show the instance, and a pod's address means nothing to their readers.
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: instance
      {{- end }}
{{- end }}
{{- end }}
