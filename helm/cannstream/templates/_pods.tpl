{{/* Kubernetes sets no ambient capabilities, so an added one takes effect only for user 0. */}}
{{- define "cannstream.daemonUser" -}}
{{ ternary 0 65532 (eq .Values.access.mode "capability") }}
{{- end }}

{{- define "cannstream.image" -}}
{{- with .Values.image -}}
{{- $version := ternary (printf ":%s" (.tag | default $.Chart.AppVersion)) (printf "@%s" .digest) (empty .digest) -}}
image: {{ print .repository $version | quote }}
imagePullPolicy: {{ .pullPolicy }}
{{- end -}}
{{- end }}

{{/* Takes a user and a list of capabilities. */}}
{{- define "cannstream.securityContext" -}}
securityContext:
  runAsUser: {{ index . 0 }}
  runAsGroup: 65532
  runAsNonRoot: {{ ne (int (index . 0)) 0 }}
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    {{- with index . 1 }}
    add: {{ toJson . }}
    {{- end }}
{{- end }}

{{/* The rest take the root and "daemon" or "cluster". */}}

{{- define "cannstream.componentSelector" -}}
{{ include "cannstream.selector" (index . 0) }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{/* No version among the labels, so that a new chart alone restarts no pod. */}}
{{- define "cannstream.podMetadata" -}}
{{- $own := get (index . 0).Values (index . 1) -}}
labels:
  {{- merge (include "cannstream.componentSelector" . | fromYaml) ($own.podLabels | default dict) | toYaml | nindent 2 }}
annotations:
  {{- merge (dict "checksum/settings" (include "cannstream.settings" . | sha256sum)) ($own.podAnnotations | default dict) | toYaml | nindent 2 }}
{{- end }}

{{- define "cannstream.podSpec" -}}
{{- $values := (index . 0).Values -}}
{{- $own := get $values (index . 1) -}}
automountServiceAccountToken: false
enableServiceLinks: false
{{- with $values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with $own.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- with $own.nodeAffinity }}
affinity:
  nodeAffinity: {{- toYaml . | nindent 4 }}
{{- end }}
{{- with $own.tolerations }}
tolerations: {{- toYaml . | nindent 2 }}
{{- end }}
securityContext:
  # Lets the pod read its Secrets. It does not touch a hostPath.
  fsGroup: 65532
  seccompProfile:
    type: RuntimeDefault
  {{- if and (eq (index . 1) "daemon") $values.access.groups }}
  supplementalGroups: {{ toJson $values.access.groups }}
  {{- end }}
{{- end }}

{{- define "cannstream.container" -}}
{{- $own := get (index . 0).Values (index . 1) -}}
{{ include "cannstream.image" (index . 0) }}
ports:
  - name: metrics
    containerPort: {{ int $own.port }}
startupProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 60
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 20
  timeoutSeconds: 5
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 10
  timeoutSeconds: 5
resources: {{- $own.resources | default dict | toYaml | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{/* Secrets are files and not variables, so that a rotated one needs no restart. */}}
{{- define "cannstream.settingsVolume" -}}
{{- $root := index . 0 -}}
- name: settings
  projected:
    defaultMode: 288 # 0440
    sources:
      - configMap:
          name: {{ get (include "cannstream.components" $root | fromYaml) (index . 1) | quote }}
      {{- range $file, $secret := include "cannstream.secretFiles" $root | fromYaml }}
      - secret:
          name: {{ index $secret 0 | quote }}
          items:
            - key: {{ index $secret 1 | quote }}
              path: {{ $file }}
      {{- end }}
{{- end }}
