{{- if not .Values.auth.existingSecret }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "calibrant.metadata" (list . "auth") | nindent 2 }}
data:
  token: {{ include "calibrant.keptSecret" (list . .Values.auth.token "auth" "token") }}
  {{- with .Values.auth.submitTokens }}
  submit-tokens: {{ join "," . | b64enc | quote }}
  {{- end }}
  {{- with .Values.auth.readTokens }}
  read-tokens: {{ join "," . | b64enc | quote }}
  {{- end }}
  {{- with .Values.auth.webhookSecret }}
  webhook-secret: {{ b64enc . | quote }}
  {{- end }}
{{- end }}
