{{- $redis := .Values.redis.external }}
{{- $user := ternary (printf "%s@" (urlquery $redis.username)) "" (ne $redis.username "") }}
{{- $query := ternary "?ssl_ca_certs=/redis-ca/ca.crt" "" (ne $redis.caSecret "") }}
{{- if and $redis.sentinels (not $redis.host) }}{{ fail "with redis.external.sentinels, give the primary's name as redis.external.host" }}{{ end }}
{{- if and $redis.caSecret (not $redis.tls) }}{{ fail "redis.external.caSecret needs redis.external.tls" }}{{ end }}
{{- if and $redis.sentinelPasswordKey (not (include "calibrant.redisSecret" .)) }}{{ fail "redis.external.sentinelPasswordKey needs redis.existingSecret" }}{{ end }}
{{- $settings := dict
  "CALIBRANT_HOME" "/scratch/calibrant"
  "CALIBRANT_DEFAULT_RUNTIME" .Values.defaultRuntime
  "CALIBRANT_STORE_URL" (.Values.store.url | default "/store")
  "CALIBRANT_REDIS_URL" (printf "%s://%s%s/%v%s" (ternary "rediss" "redis" $redis.tls) $user (include "calibrant.redisAddress" .) $redis.database $query)
  "CALIBRANT_KEEP_JOBS_DAYS" .Values.retention.jobsDays
  "CALIBRANT_KEEP_UPLOADS_DAYS" .Values.retention.uploadsDays
  "CALIBRANT_KEEP_STATISTICS_DAYS" .Values.retention.statisticsDays
}}
{{- with $redis.sentinels }}{{ $_ := set $settings "CALIBRANT_REDIS_SENTINELS" . }}{{ end }}
{{- with .Values.store.endpoint }}{{ $_ := set $settings "AWS_ENDPOINT_URL_S3" . }}{{ end }}
{{- with .Values.store.region }}{{ $_ := set $settings "AWS_DEFAULT_REGION" . }}{{ end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "calibrant.metadata" (list . "settings") | nindent 2 }}
data:
  {{- range $name, $value := mergeOverwrite $settings .Values.settings }}
  {{ $name }}: {{ include "calibrant.text" $value }}
  {{- end }}
