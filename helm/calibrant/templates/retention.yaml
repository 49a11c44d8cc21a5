{{- if .Values.retention.enabled }}
apiVersion: batch/v1
kind: CronJob
metadata:
  {{- include "calibrant.metadata" (list . "retention") | nindent 2 }}
spec:
  schedule: {{ quote .Values.retention.schedule }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      template:
        metadata:
          labels:
            {{- include "calibrant.labels" (list . "retention") | nindent 12 }}
        spec:
          {{- include "calibrant.pod" (list . .Values.api) | nindent 10 }}
          {{- include "calibrant.volumes" (list . .Values.api) | nindent 10 }}
          restartPolicy: Never
          containers:
            - name: retention
              command: [calibrant, gc]
              {{- include "calibrant.container" (list . .Values.api) | nindent 14 }}
{{- end }}
