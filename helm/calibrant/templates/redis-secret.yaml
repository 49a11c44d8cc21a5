{{- if and (include "calibrant.redisSecret" .) (not .Values.redis.existingSecret) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "calibrant.metadata" (list . "redis") | nindent 2 }}
data:
  redis-password: {{ include "calibrant.keptSecret" (list . .Values.redis.password "redis" "redis-password") }}
{{- end }}
