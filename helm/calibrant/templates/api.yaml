{{- $mounts := list (dict "name" "tokens" "mountPath" "/tokens" "readOnly" true) -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "calibrant.metadata" (list . "api") | nindent 2 }}
spec:
  replicas: {{ .Values.api.replicas }}
  selector:
    matchLabels:
      {{- include "calibrant.selector" (list . "api") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "calibrant.labels" (list . "api") | nindent 8 }}
      annotations:
        {{- include "calibrant.checksums" . | nindent 8 }}
    spec:
      {{- include "calibrant.pod" (list . .Values.api) | nindent 6 }}
      {{- include "calibrant.volumes" (list . .Values.api) | nindent 6 }}
        - name: tokens
          secret:
            secretName: {{ .Values.auth.existingTokensSecret | default (printf "%s-tokens" (include "calibrant.fullname" .)) }}
      terminationGracePeriodSeconds: 30
      containers:
        - name: api
          command: [calibrant, serve, --host, 0.0.0.0, --port, {{ quote .Values.api.port }}, --workers, "0"]
          ports:
            - {name: http, containerPort: {{ .Values.api.port }}}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 20
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 10
            timeoutSeconds: 8
          {{- include "calibrant.container" (list . (merge (dict "mounts" $mounts) .Values.api)) | nindent 10 }}
            - {name: CALIBRANT_TOKENS_FILE, value: /tokens/tokens.yaml}
            {{- range list "token" "submit-tokens" "read-tokens" "webhook-secret" }}
            {{- include "calibrant.authVariable" (list $ .) | nindent 12 }}
            {{- end }}
