{{- /*
Each hook is a bare Pod, as a Job would need the very manager that is being changed, and that may be dead or paused.
Their account exists only while they run.
*/ -}}

{{- define "shoal.hook.rules" -}}
{{- $fleet := .Values.fleet -}}
{{- if not .Values.shadow }}
cluster:
  # A takeover looks for pod ranges.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    resourceNames: [{{ include "shoal.fenceName" . }}]
    verbs: [delete]
{{- end }}
own:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $fleet }}-plan]
    verbs: [get, patch, delete]
  # Where an earlier release kept the plan.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ $fleet }}-plan]
    verbs: [get, delete]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ $fleet }}-viewer-tls, {{ $fleet }}-admin-tls]
    verbs: [get, delete]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ $fleet }}-ca, {{ $fleet }}-worker-tls]
    verbs: [delete]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $fleet }}-coordinator, {{ $fleet }}-manager]
    verbs: [get, delete]
{{- if not (or .Values.shadow (include "shoal.operator" .)) }}
system:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: {{ list "kube-controller-manager" .Values.leaderElection.resourceName | uniq | toJson }}
    verbs: [get, patch]
  # A takeover compares stock's flags with the fleet's.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
{{- end }}
{{- end -}}

{{- $it := list . "hook" -}}
{{- $hooks := dict -}}
{{- if not .Values.skipUninstallHooks -}}
  {{- $_ := set $hooks "purge" "post-delete" -}}
  {{- if not (or .Values.shadow (include "shoal.operator" .)) }}{{ $_ := set $hooks "handback" "pre-delete" }}{{ end -}}
{{- end -}}
{{- if .Values.takeover }}{{ $_ := set $hooks "takeover" "post-install,post-upgrade" }}{{ end -}}
{{- /* One that fails stays, for its log. */ -}}
{{- $deletion := dict "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" -}}
{{- $annotations := merge (dict "helm.sh/hook" (values $hooks | sortAlpha | join ",") "helm.sh/hook-weight" "-1") $deletion -}}

{{- if $hooks }}
{{ include "shoal.rbac" (dict "it" $it "rules" (include "shoal.hook.rules" .) "annotations" $annotations) }}
{{- end }}
{{- range $hook, $events := $hooks }}
---
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "shoal.name" (list $ $hook) }}
  namespace: {{ quote $.Release.Namespace }}
  {{- include "shoal.marks" (dict "it" $it "annotations" (merge (dict "helm.sh/hook" $events) $deletion)) | nindent 2 }}
spec:
  {{- include "shoal.pod" $it | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: {{ $hook }}
      args:
        - hook
        - {{ $hook }}
        {{- include "shoal.connection.args" $ | nindent 8 }}
        {{- if ne $hook "purge" }}
        - --lease={{ $.Values.leaderElection.resourceName }}
        {{- end }}
        {{- if $.Values.shadow }}
        - --shadow
        {{- end }}
        {{- if and (eq $hook "takeover") $.Values.forceTakeover }}
        - --force
        {{- end }}
      {{- include "shoal.container" $it | nindent 6 }}
      {{- with concat (include "shoal.connection.env" $ | fromYamlArray) $.Values.coordinator.extraEnv }}
      env:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with $.Values.coordinator.resources }}
      resources:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- include "shoal.volumeMounts" (list $ $.Values.coordinator.extraVolumeMounts) | nindent 6 }}
  {{- include "shoal.volumes" (list $ $.Values.coordinator.extraVolumes) | nindent 2 }}
{{- end }}
