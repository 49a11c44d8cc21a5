{{- $values := mergeOverwrite (deepCopy .Values.cpuWorkers) (dict "resources" (dict "requests" (dict "cpu" "250m" "memory" "1Gi"))) }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "calibrant.metadata" (list . "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "calibrant.pod" (list . $values) | nindent 2 }}
  {{- include "calibrant.volumes" (list . $values) | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: doctor
      command: [calibrant, doctor]
      {{- include "calibrant.container" (list . $values) | nindent 6 }}
        - name: CALIBRANT_URL
          value: http://{{ include "calibrant.fullname" . }}-api.{{ .Release.Namespace }}.svc:{{ .Values.api.port }}
        {{- include "calibrant.authVariable" (list . "token") | nindent 8 }}
