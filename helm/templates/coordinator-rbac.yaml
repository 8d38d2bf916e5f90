{{- define "shoal.coordinator.rules" -}}
cluster:
  # To forget a split namespace that has been deleted.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
  # To find the API servers, and ask each for its version.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    resourceNames: [kubernetes]
    verbs: [get]
  {{- if not .Values.shadow }}
  # The fence. With the timer, one that is left from before is still read.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    resourceNames: [{{ include "shoal.fenceName" . }}]
  {{- if eq .Values.coordinator.fence "admission" }}
    verbs: [get, update]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    verbs: [create]
  {{- else }}
    verbs: [get]
  {{- end }}
  {{- end }}
# A coordinator creates these by server-side apply, which RBAC can limit by name.
own:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: {{ include "shoal.secretNames" . }}
    verbs: [get, create, patch]
  # For the dry run that tests the fence.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ .Values.fleet }}-fence-probe]
    verbs: [create, patch]
  # To migrate the plan of an earlier release.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ .Values.fleet }}-plan]
    verbs: [get]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ .Values.fleet }}-coordinator, {{ .Values.fleet }}-manager, {{ .Values.fleet }}-plan]
    verbs: [get, create, patch]
{{- if not .Values.shadow }}
system:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: {{ list "kube-controller-manager" .Values.leaderElection.resourceName | uniq | toJson }}
    verbs: [get, create, patch]
{{- end }}
{{- end -}}

{{ include "shoal.rbac" (dict "it" (list . "coordinator") "rules" (include "shoal.coordinator.rules" .)) }}
