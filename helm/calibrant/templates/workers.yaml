{{- range $pool := include "calibrant.pools" . | fromJson }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "calibrant.metadata" (list $ $pool.component) | nindent 2 }}
spec:
  {{- if not $.Values.keda.enabled }}
  replicas: {{ $pool.replicas }}
  {{- end }}
  {{- if $pool.computeCapability }}
  # A new pod may have no GPU to go to until an old one has left.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  {{- end }}
  selector:
    matchLabels:
      {{- include "calibrant.selector" (list $ $pool.component) | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "calibrant.labels" (list $ $pool.component) | nindent 8 }}
      annotations:
        {{- include "calibrant.checksums" $ | nindent 8 }}
    spec:
      {{- include "calibrant.pod" (list $ $pool) | nindent 6 }}
      {{- include "calibrant.volumes" (list $ $pool) | nindent 6 }}
      {{- with $pool.runtimeClassName }}
      runtimeClassName: {{ . }}
      {{- end }}
      terminationGracePeriodSeconds: 60  # Time to hand the running task back, or to finish publishing.
      containers:
        - name: worker
          command: [calibrant, worker, --queues, {{ join "," $pool.queues | quote }}, --device, {{ $pool.device }}]
          startupProbe:
            exec:
              command: [calibrant, worker, --check]
            periodSeconds: 5
            timeoutSeconds: 15
            failureThreshold: 60
          readinessProbe:  # So that a rolling upgrade stops at the first pod that is unfit for work.
            exec:
              command: [calibrant, worker, --ready]
            periodSeconds: 30
            timeoutSeconds: 15
          livenessProbe:
            exec:
              command: [calibrant, worker, --check]
            periodSeconds: 30
            timeoutSeconds: 15
          {{- include "calibrant.container" (list $ $pool) | nindent 10 }}
            {{- range $name, $value := $pool.env }}
            - {name: {{ $name }}, value: {{ include "calibrant.text" $value }}}
            {{- end }}
{{- end }}
