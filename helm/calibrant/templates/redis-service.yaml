{{- if not .Values.redis.external.host }}
apiVersion: v1
kind: Service
metadata:
  {{- include "calibrant.metadata" (list . "redis") | nindent 2 }}
spec:
  selector:
    {{- include "calibrant.selector" (list . "redis") | nindent 4 }}
  ports:
    - {name: redis, port: {{ .Values.redis.port }}, targetPort: redis}
{{- end }}
