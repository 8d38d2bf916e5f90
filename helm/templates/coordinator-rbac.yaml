{{- define "shoal.coordinator.rules" -}}
cluster:
  # To forget a split namespace that has been deleted.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
  {{- if not .Values.shadow }}
  # The fence. With the timer, one that is left from before is still read.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    resourceNames: [{{ include "shoal.globalName" (list . "fence") }}]
  {{- if eq .Values.coordinator.fence "admission" }}
    verbs: [get, update]
  # RBAC cannot limit a creation by name.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    verbs: [create]
  {{- else }}
    verbs: [get]
  {{- end }}
  {{- end }}
own:
  # The plan and the certificates.
  - apiGroups: [""]
    resources: [configmaps, secrets]
    verbs: [get, create, patch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, patch]
{{- if not .Values.shadow }}
system:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, patch]
{{- end }}
{{- end -}}

{{ include "shoal.rbac" (dict "it" (list . "coordinator") "rules" (include "shoal.coordinator.rules" .)) }}
