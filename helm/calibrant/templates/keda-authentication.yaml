{{- if and .Values.keda.enabled (include "calibrant.redisCredentials" .) }}
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  {{- include "calibrant.metadata" (list . "redis") | nindent 2 }}
spec:
  secretTargetRef:
    {{- include "calibrant.redisCredentials" . | trim | nindent 4 }}
{{- end }}
