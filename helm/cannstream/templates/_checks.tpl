{{/* Mistakes that the schema cannot name, and with which no pod would start. */}}
{{- define "cannstream.checks" -}}
{{- range $path := .Values.watch -}}
  {{- range list "/opt/cannstream" "/usr/local/lib" "/etc/cannstream" "/var/lib/cannstream" -}}
    {{- if hasPrefix (printf "%s/" (clean $path | trimSuffix "/")) (printf "%s/" .) -}}
      {{- fail (printf "watch: %s would be mounted over the container's own %s; name a folder further down" $path .) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- $settings := .Values.settings -}}
{{- $names := keys ($settings.label | default dict) | toStrings -}}
{{- if kindIs "slice" $settings.labels_file_keys -}}
  {{- $names = concat $names $settings.labels_file_keys -}}
{{- end -}}
{{- range $pattern := $settings.path_pattern -}}
  {{- if regexMatch "[}*][{*]" $pattern -}}
    {{- fail (printf "settings.path_pattern: %q needs some text between its parts" $pattern) -}}
  {{- end -}}
  {{- $seen := list -}}
  {{- range regexFindAll "[{][^}]*[}]" $pattern -1 -}}
    {{- $name := trimAll "{ }" . -}}
    {{- if has $name $seen -}}
      {{- fail (printf "settings.path_pattern: %q names %s twice" $pattern .) -}}
    {{- else if and (ne $name (lower $name)) (has (lower $name) (list "job" "rank" "namespace" "pod_name" "container_name")) -}}
      {{- fail (printf "settings.path_pattern: write %s, since letter case matters in a label's name" (lower .)) -}}
    {{- end -}}
    {{- $seen = append $seen $name -}}
  {{- end -}}
  {{- $names = concat $names $seen -}}
{{- end -}}
{{- $taken := splitList " " "call capture device group kind le link op_type quantile reason rule state sync tag task_type transport type version" -}}
{{- range $names -}}
  {{- if has . $taken -}}
    {{- fail (printf "settings: label name %q is taken by the metrics, as are: %s" . (join ", " $taken)) -}}
  {{- end -}}
{{- end -}}
{{- end }}
