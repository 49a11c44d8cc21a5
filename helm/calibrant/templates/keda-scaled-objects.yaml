{{- if .Values.keda.enabled }}
{{- $redis := .Values.redis.external }}
{{- range $pool := include "calibrant.pools" . | fromJson }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "calibrant.metadata" (list $ $pool.component) | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ include "calibrant.fullname" $ }}-{{ $pool.component }}
  minReplicaCount: {{ $pool.minReplicas }}
  maxReplicaCount: {{ $pool.maxReplicas }}
  pollingInterval: 5
  cooldownPeriod: {{ $.Values.keda.cooldownSeconds }}
  advanced:
    horizontalPodAutoscalerConfig:
      name: {{ include "calibrant.fullname" $ }}-{{ $pool.component }}
  triggers:
    {{- range include "calibrant.watchedQueues" $pool | fromJsonArray }}
    - type: {{ if $redis.sentinels }}redis-sentinel{{ else }}redis{{ end }}
      metadata:
        {{- if $redis.sentinels }}
        addresses: {{ join "," $redis.sentinels | quote }}
        sentinelMaster: {{ quote $redis.host }}
        {{- else }}
        address: {{ include "calibrant.redisAddress" $ | quote }}
        {{- end }}
        databaseIndex: {{ quote $redis.database }}
        enableTLS: {{ quote $redis.tls }}
        {{- with $redis.username }}
        username: {{ quote . }}
        {{- end }}
        # A sorted set of queued plus running tasks, so that a busy pool is never scaled to zero.
        listName: "calibrant:queue:{{ . }}"
        listLength: {{ quote $.Values.keda.tasksPerWorker }}
      {{- if include "calibrant.redisCredentials" $ }}
      authenticationRef:
        name: {{ include "calibrant.fullname" $ }}-redis
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}
