{{- if not (or .Values.store.url .Values.store.volume.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "calibrant.metadata" (list . "store") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep  # It holds the published engines.
spec:
  accessModes: [ReadWriteMany]
  {{- with .Values.store.volume.storageClass }}
  storageClassName: {{ . }}
  {{- end }}
  resources:
    requests:
      storage: {{ .Values.store.volume.size }}
{{- end }}
