{{/* Always holds "cannstream": a Service's name is its scrape job's, and CannstreamDown looks for that word. */}}
{{- define "cannstream.name" -}}
{{- $release := .Release.Name | replace "." "-" -}}
{{- /* A release's name may start with a digit, and a Service's may not. */ -}}
{{- $release = regexReplaceAll "^[0-9]" $release "r${0}" -}}
{{- if contains "cannstream" $release -}}
{{ $release }}
{{- else if le (len $release) 44 -}}
{{ $release }}-cannstream
{{- else -}}
{{- /* The sum keeps apart two releases that differ only in what is cut off. */ -}}
{{ $release | trunc 37 }}-{{ sha256sum $release | trunc 6 }}-cannstream
{{- end -}}
{{- end }}

{{- define "cannstream.selector" -}}
app.kubernetes.io/name: cannstream
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "cannstream.labels" -}}
{{ include "cannstream.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service | quote }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" | quote }}
{{- end }}

{{/* Takes the root, a name, and further labels. */}}
{{- define "cannstream.metadata" -}}
{{- $root := index . 0 -}}
name: {{ index . 1 | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- merge (include "cannstream.labels" $root | fromYaml) (index . 2 | default dict) | toYaml | nindent 2 }}
{{- end }}

{{/* The parts that run, each with the name of its objects. */}}
{{- define "cannstream.components" -}}
daemon: {{ include "cannstream.name" . | quote }}
{{- if and .Values.cluster.enabled .Values.kafka.brokers }}
cluster: {{ printf "%s-cluster" (include "cannstream.name" .) | quote }}
{{- end }}
{{- end }}

{{/* Takes the root, the value of `enabled`, and a kind of the Prometheus Operator. Empty means no. */}}
{{- define "cannstream.wanted" -}}
{{- $enabled := index . 1 | toString -}}
{{- $known := (index . 0).Capabilities.APIVersions.Has (printf "monitoring.coreos.com/v1/%s" (index . 2)) -}}
{{- if or (eq $enabled "true") (and (eq $enabled "auto") $known) }}yes{{ end -}}
{{- end }}
