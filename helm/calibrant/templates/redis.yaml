{{- if not .Values.redis.external.host }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "calibrant.metadata" (list . "redis") | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ include "calibrant.fullname" . }}-redis
  selector:
    matchLabels:
      {{- include "calibrant.selector" (list . "redis") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "calibrant.selector" (list . "redis") | nindent 8 }}
      annotations:
        checksum/secrets: {{ sha256sum .Values.redis.password }}
    spec:
      {{- include "calibrant.pod" (list . .Values.redis) | nindent 6 }}
      terminationGracePeriodSeconds: 60
      containers:
        - name: redis
          image: {{ .Values.redis.image | quote }}
          command: [redis-server]
          args: [
            --bind, 0.0.0.0, --port, {{ quote .Values.redis.port }}, --requirepass, $(REDISCLI_AUTH),
            --dir, /data, --appendonly, "yes", --maxmemory-policy, noeviction,
          ]
          env:
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: {name: {{ include "calibrant.redisSecret" . }}, key: redis-password}
          ports:
            - {name: redis, containerPort: {{ .Values.redis.port }}}
          # It accepts connections while it loads its data, but answers no ping until it has.
          livenessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 20
          readinessProbe:
            exec:
              command: [redis-cli, -e, -p, {{ quote .Values.redis.port }}, ping]
            periodSeconds: 5
            timeoutSeconds: 3
          {{- include "calibrant.containerSecurity" . | nindent 10 }}
          resources:
            {{- toYaml .Values.redis.resources | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.redis.storageClass }}
        storageClassName: {{ . }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.redis.size }}
{{- end }}
