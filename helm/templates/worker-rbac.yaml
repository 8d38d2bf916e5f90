{{/* What a worker needs in the release's namespace, if it cannot get everything and acts under the fleet's own Lease. */}}
{{- define "shoal.membership.rules" -}}
{{- $fleet := .Values.fleet -}}
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ $fleet }}-worker-tls]
  verbs: [get]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [{{ $fleet }}-coordinator, {{ $fleet }}-plan]
  verbs: [get]
# A worker renews it when no coordinator does.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [{{ $fleet }}-manager]
  verbs: [get, patch]
{{- end -}}

{{- define "shoal.worker.rules" -}}
cluster:
  # The garbage collector and quotas follow every kind.
  - apiGroups: ["*"]
    resources: ["*"]
{{- if .Values.shadow }}
    # With get, the wildcard would also open pods/exec and nodes/proxy. A shadow reads one object by listing its name.
    verbs: [list, watch]
  # Autoscalers and disruption budgets.
  - apiGroups: ["*"]
    resources: ["*/scale"]
    verbs: [get]
  - apiGroups: [custom.metrics.k8s.io]
    resources: ["*"]
    verbs: [get]
own:
  {{- include "shoal.membership.rules" . | nindent 2 }}
{{- else }}
    verbs: [get, list, watch]
  # To correct or remove a slot label, and for the Event about that.
  - apiGroups: [""]
    resources: [endpoints, pods, services]
    verbs: [patch]
  - apiGroups: [apps]
    resources: [controllerrevisions, replicasets]
    verbs: [patch]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [patch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  # The token controller has no account of its own, in stock either.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [update, delete]
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [update]
  # Each write says which worker sent it.
  - apiGroups: [authentication.k8s.io]
    resources: [userextras/{{ if ne .Values.fleet "shoal" }}{{ .Values.fleet }}.{{ end }}shoal.dev/epoch]
    verbs: [impersonate]
system:
  # A worker renews the manager Lease when no coordinator does.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ quote .Values.leaderElection.resourceName }}]
    verbs: [patch]
  # Every other write is made as stock's account for that controller, and so within Kubernetes' own roles.
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [impersonate]
    # An empty list would allow every account.
    resourceNames: {{ .Files.Get "files/accounts.txt" | required "the chart lacks files/accounts.txt" | trim | splitList "\n" | toJson }}
{{- end }}
{{- end -}}

{{- define "shoal.operator.rules" -}}
{{- $fleet := .Values.fleet -}}
cluster:
  {{- toYaml .Values.operator.rules | nindent 2 }}
  # Each write says which worker sent it, and for that a worker impersonates itself.
  - apiGroups: [authentication.k8s.io]
    resources: [userextras/{{ $fleet }}.shoal.dev/epoch]
    verbs: [impersonate]
own:
  - apiGroups: [""]
    resources: [serviceaccounts]
    resourceNames: [{{ include "shoal.accountName" (list . "worker") | quote }}]
    verbs: [impersonate]
  {{- include "shoal.membership.rules" . | nindent 2 }}
{{- end -}}

{{- $rules := include "shoal.operator" . | empty | ternary "shoal.worker.rules" "shoal.operator.rules" -}}
{{ include "shoal.rbac" (dict "it" (list . "worker") "rules" (include $rules .)) }}
