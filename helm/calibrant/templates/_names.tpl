{{/* Short enough that every suffix, and the hashes that controllers add, fit in 63 characters. */}}
{{- define "calibrant.fullname" -}}
{{- $name := ternary .Release.Name (printf "%s-calibrant" .Release.Name) (contains "calibrant" .Release.Name) | replace "." "-" -}}
{{- if gt (len $name) 36 -}}
{{- printf "%s-%s" (trunc 29 $name | trimSuffix "-") (sha256sum $name | trunc 6) -}}
{{- else -}}
{{- $name -}}
{{- end -}}
{{- end }}

{{- define "calibrant.releaseLabels" -}}
app.kubernetes.io/name: calibrant
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* These two take (list $ component). */}}
{{- define "calibrant.selector" -}}
{{ include "calibrant.releaseLabels" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "calibrant.labels" -}}
{{- $ := first . -}}
{{ include "calibrant.selector" . }}
app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $.Release.Service }}
helm.sh/chart: {{ $.Chart.Name }}-{{ $.Chart.Version | replace "+" "_" }}
{{- end }}

{{/* The name and labels of a component's object. Takes (list $ component). */}}
{{- define "calibrant.metadata" -}}
name: {{ include "calibrant.fullname" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "calibrant.labels" . | nindent 2 }}
{{- end }}

{{- define "calibrant.serviceAccount" -}}
{{ .Values.serviceAccount.name | default (ternary (include "calibrant.fullname" .) "default" .Values.serviceAccount.create) }}
{{- end }}

{{- define "calibrant.authSecret" -}}
{{ .Values.auth.existingSecret | default (printf "%s-auth" (include "calibrant.fullname" .)) }}
{{- end }}

{{/* Empty for an external Redis that has no password. */}}
{{- define "calibrant.redisSecret" -}}
{{- if or .Values.redis.existingSecret .Values.redis.password (not .Values.redis.external.host) -}}
{{ .Values.redis.existingSecret | default (printf "%s-redis" (include "calibrant.fullname" .)) }}
{{- end -}}
{{- end }}

{{- define "calibrant.redisAddress" -}}
{{ .Values.redis.external.host | default (printf "%s-redis.%s.svc" (include "calibrant.fullname" .) .Release.Namespace) }}
{{- if not .Values.redis.external.sentinels }}:{{ .Values.redis.port }}{{ end }}
{{- end }}

{{/* What KEDA needs of Secrets to reach Redis. */}}
{{- define "calibrant.redisCredentials" -}}
{{- $secret := include "calibrant.redisSecret" . -}}
{{- with $secret }}
- {parameter: password, name: {{ . }}, key: redis-password}
{{- end }}
{{- with .Values.redis.external.sentinelPasswordKey }}
- {parameter: sentinelPassword, name: {{ $secret }}, key: {{ quote . }}}
{{- end }}
{{- with .Values.redis.external.caSecret }}
- {parameter: ca, name: {{ . }}, key: ca.crt}
{{- end }}
{{- end }}

{{/* Takes (list $ image). */}}
{{- define "calibrant.image" -}}
{{- $ := first . -}}
{{- if regexMatch "[/:]" (last .) -}}
{{ last . }}
{{- else -}}
{{ with $.Values.image.registry }}{{ trimSuffix "/" . }}/{{ end }}{{ last . }}:{{ $.Values.image.tag | default $.Chart.AppVersion }}
{{- end -}}
{{- end }}

{{/* A secret value: the given one, else the one already installed, else a new one. Takes (list $ given component key). */}}
{{- define "calibrant.keptSecret" -}}
{{- $ := first . -}}
{{- $installed := lookup "v1" "Secret" $.Release.Namespace (printf "%s-%s" (include "calibrant.fullname" $) (index . 2)) -}}
{{ index . 1 | b64enc | default (dig "data" (last .) "" $installed) | default (randAlphaNum 40 | b64enc) | quote }}
{{- end }}

{{/* A value as text; Helm would print a large whole number as 1e+06. */}}
{{- define "calibrant.text" -}}
{{- if kindIs "slice" . }}{{ join "," . | quote }}
{{- else if kindIs "string" . }}{{ quote . }}
{{- else }}{{ toJson . | quote }}
{{- end }}
{{- end }}
