{{- range $component := list "coordinator" "worker" }}
{{- $it := list $ $component }}
{{- $budget := (get $.Values $component).podDisruptionBudget }}
{{- if $budget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "shoal.metadata" $it | nindent 2 }}
spec:
  maxUnavailable: {{ $budget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "shoal.selector" $it | nindent 6 }}
{{- end }}
{{- end }}
