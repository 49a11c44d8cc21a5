{{- if and .Values.keda.enabled (include "calibrant.redisSecret" .) }}
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  {{- include "calibrant.metadata" (list . "redis") | nindent 2 }}
spec:
  secretTargetRef:
    - {parameter: password, name: {{ include "calibrant.redisSecret" . }}, key: redis-password}
{{- end }}
