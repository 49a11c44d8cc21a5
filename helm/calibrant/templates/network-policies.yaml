{{- if .Values.networkPolicy.enabled }}
# Nothing reaches this release's pods but what the next two policies allow.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "calibrant.metadata" (list . "closed") | nindent 2 }}
spec:
  policyTypes: [Ingress]
  podSelector:
    matchLabels:
      {{- include "calibrant.releaseLabels" . | nindent 6 }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "calibrant.metadata" (list . "api") | nindent 2 }}
spec:
  policyTypes: [Ingress]
  podSelector:
    matchLabels:
      {{- include "calibrant.selector" (list . "api") | nindent 6 }}
  ingress:
    - ports:
        - port: http
      {{- with .Values.networkPolicy.apiFrom }}
      from:
        - podSelector:
            matchLabels:
              {{- include "calibrant.selector" (list $ "test") | nindent 14 }}
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- if not .Values.redis.external.host }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "calibrant.metadata" (list . "redis") | nindent 2 }}
spec:
  policyTypes: [Ingress]
  podSelector:
    matchLabels:
      {{- include "calibrant.selector" (list . "redis") | nindent 6 }}
  ingress:
    - ports:
        - port: redis
      from:
        - podSelector:
            matchLabels:
              {{- include "calibrant.releaseLabels" . | nindent 14 }}
        {{- if .Values.keda.enabled }}
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{ .Values.keda.namespace }}
        {{- end }}
{{- end }}
{{- end }}
