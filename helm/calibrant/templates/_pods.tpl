{{/* What every pod's spec has. Takes (list $ values), for the values' nodeSelector and tolerations. */}}
{{- define "calibrant.pod" -}}
{{- $ := first . -}}
serviceAccountName: {{ include "calibrant.serviceAccount" $ }}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  {{- toYaml $.Values.podSecurityContext | nindent 2 }}
{{- with $.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . }}
  {{- end }}
{{- end }}
{{- with (last .).nodeSelector }}
nodeSelector:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with (last .).tolerations }}
tolerations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "calibrant.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end }}

{{/* What every container of Calibrant's own has. Takes (list $ values), and ends inside `env`.
     `mounts` among the values are added to its own. */}}
{{- define "calibrant.container" -}}
{{- $ := first . -}}
image: {{ include "calibrant.image" (list $ (last .).image) | quote }}
imagePullPolicy: {{ $.Values.image.pullPolicy }}
{{ include "calibrant.containerSecurity" $ }}
resources:
  {{- toYaml (last .).resources | nindent 2 }}
volumeMounts:
  - {name: scratch, mountPath: /scratch}
  {{- if not $.Values.store.url }}
  - {name: store, mountPath: /store}
  {{- end }}
  {{- if $.Values.redis.external.caSecret }}
  - {name: redis-ca, mountPath: /redis-ca, readOnly: true}
  {{- end }}
  {{- range (last .).mounts }}
  - {{ toJson . }}
  {{- end }}
envFrom:
  - configMapRef:
      name: {{ include "calibrant.fullname" $ }}-settings
  {{- with $.Values.store.existingSecret }}
  - secretRef:
      name: {{ . }}
  {{- end }}
env:
  - {name: HOME, value: /scratch}
  - {name: TMPDIR, value: /scratch}
  {{- with include "calibrant.redisSecret" $ }}
  - name: CALIBRANT_REDIS_PASSWORD
    valueFrom:
      secretKeyRef: {name: {{ . }}, key: redis-password}
  {{- end }}
  {{- with $.Values.redis.external.sentinelPasswordKey }}
  - name: CALIBRANT_REDIS_SENTINEL_PASSWORD
    valueFrom:
      secretKeyRef: {name: {{ include "calibrant.redisSecret" $ }}, key: {{ quote . }}}
  {{- end }}
{{- end }}

{{/* Takes (list $ values). */}}
{{- define "calibrant.volumes" -}}
{{- $ := first . -}}
volumes:
  - name: scratch
    emptyDir:
      sizeLimit: {{ (last .).scratchSize }}
  {{- with $.Values.redis.external.caSecret }}
  - name: redis-ca
    secret:
      secretName: {{ . }}
      items: [{key: ca.crt, path: ca.crt}]
  {{- end }}
  {{- if not $.Values.store.url }}
  - name: store
    persistentVolumeClaim:
      claimName: {{ $.Values.store.volume.existingClaim | default (printf "%s-store" (include "calibrant.fullname" $)) }}
  {{- end }}
{{- end }}

{{/* A variable from the auth Secret. Only `token` must be there. Takes (list $ key). */}}
{{- define "calibrant.authVariable" -}}
- name: CALIBRANT_{{ last . | upper | replace "-" "_" }}
  valueFrom:
    secretKeyRef:
      name: {{ include "calibrant.authSecret" (first .) }}
      key: {{ last . }}
      optional: {{ ne (last .) "token" }}
{{- end }}

{{/* Restarts pods when what they read changes. Generated secrets never do, and named tokens are reloaded. */}}
{{- define "calibrant.checksums" -}}
checksum/settings: {{ include (print .Template.BasePath "/settings.yaml") . | sha256sum }}
checksum/secrets: {{ list (omit .Values.auth "tokens") .Values.redis.password | toJson | sha256sum }}
{{- end }}
