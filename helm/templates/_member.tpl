{{/* What coordinators and workers have in common. */}}

{{/* A Deployment's spec, down to the start of its pod's. */}}
{{- define "shoal.member.deployment" -}}
{{- $own := get (first .).Values (last .) -}}
# The fleet rolls its own pods, so an old one stops only once a new one is ready.
strategy:
  type: RollingUpdate
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
selector:
  matchLabels:
    {{- include "shoal.selector" . | nindent 4 }}
template:
  metadata:
    labels:
      {{- merge (include "shoal.labels" . | fromYaml) $own.podLabels | toYaml | nindent 6 }}
    {{- with $own.podAnnotations }}
    annotations:
      {{- toYaml . | nindent 6 }}
    {{- end }}
  spec:
    {{- include "shoal.pod" . | nindent 4 }}
    {{- with $own.affinity }}
    affinity:
      {{- toYaml . | nindent 6 }}
    {{- end }}
    topologySpreadConstraints:
      {{- if $own.topologySpreadConstraints }}
      {{- toYaml $own.topologySpreadConstraints | nindent 6 }}
      {{- else }}
      - topologyKey: kubernetes.io/hostname
        maxSkew: 1
        whenUnsatisfiable: ScheduleAnyway
        matchLabelKeys: [pod-template-hash]
        labelSelector:
          matchLabels:
            {{- include "shoal.selector" . | nindent 12 }}
      {{- end }}
{{- end }}

{{- define "shoal.member.args" -}}
- --fleet={{ .Values.fleet }}
- --namespace={{ .Release.Namespace }}
- --name=$(POD_NAME)
- --metrics-listen={{ include "shoal.listenHost" . }}:8080
- --leader-elect-lease-duration={{ .Values.leaderElection.leaseDuration }}
- --leader-elect-renew-deadline={{ .Values.leaderElection.renewDeadline }}
- --leader-elect-retry-period={{ .Values.leaderElection.retryPeriod }}
{{- if .Values.shadow }}
- --shadow
{{- end }}
{{- end }}

{{- define "shoal.member.container" -}}
{{- $own := get (first .).Values (last .) -}}
{{ include "shoal.container" . }}
env:
  - name: POD_NAME
    valueFrom: {fieldRef: {fieldPath: metadata.name}}
  - name: POD_IP
    valueFrom: {fieldRef: {fieldPath: status.podIP}}
  {{- with $own.extraEnv }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 5
  timeoutSeconds: 5
# Slow to act, as the fleet itself moves the work of a frozen process within seconds.
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 10
  timeoutSeconds: 10
  failureThreshold: 6
{{- with $own.resources }}
resources:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
