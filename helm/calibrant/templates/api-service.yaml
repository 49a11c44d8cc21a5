apiVersion: v1
kind: Service
metadata:
  {{- include "calibrant.metadata" (list . "api") | nindent 2 }}
spec:
  type: {{ .Values.api.serviceType }}
  selector:
    {{- include "calibrant.selector" (list . "api") | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.api.port }}, targetPort: http}
