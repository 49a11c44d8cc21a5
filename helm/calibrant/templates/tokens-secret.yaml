{{- if not .Values.auth.existingTokensSecret }}
# Also while it is empty, so that adding the first token restarts nothing.
apiVersion: v1
kind: Secret
metadata:
  {{- include "calibrant.metadata" (list . "tokens") | nindent 2 }}
data:
  tokens.yaml: {{ dict "tokens" .Values.auth.tokens | toJson | b64enc | quote }}
{{- end }}
