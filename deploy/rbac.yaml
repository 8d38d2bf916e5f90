# What shoal needs beyond the rights of kube-controller-manager, when it runs with that one's kubeconfig, the default
# --fleet and the default --namespace. Apply it before starting shoal.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: shoal
rules:
  # kube-controller-manager may already list and watch everything.
  - apiGroups: ["*"]
    resources: ["*"]
    verbs: [get, list, watch]
  # To correct or remove a slot label.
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
  # Each write says which worker sent it.
  - apiGroups: [authentication.k8s.io]
    resources: [userextras/shoal.dev/epoch]
    verbs: [impersonate]
  # The fence. RBAC cannot limit a creation by name. Without these two rules the fleet falls back to its timer.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    verbs: [create]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    resourceNames: [shoal-fence]
    verbs: [update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: shoal
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: shoal}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: "system:kube-controller-manager"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: shoal
  namespace: kube-system
rules:
  # Controllers write as the accounts for which kube-controller-manager asks for tokens.
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [impersonate]
  # The fleet's certificates, the dry run that tests the fence, and the fleet's Leases.
  - apiGroups: [""]
    resources: [configmaps, secrets]
    verbs: [create, patch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create, patch]
  # For the chart's uninstall, where its pods have this kubeconfig. So is the right to delete the fence.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [shoal-plan]
    verbs: [delete]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [shoal-coordinator, shoal-manager, shoal-plan]
    verbs: [delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: shoal
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: shoal}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: "system:kube-controller-manager"}
---
# The fleet renews its Leases by patch, which Kubernetes' own schema for leader election does not cover. A worker that
# cannot confirm the plan and the Lease stops, so these must not queue behind the controllers' work. The schema
# kube-controller-manager classes this user's other requests as the chart's shoal-worker would.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: shoal
spec:
  # Just after system-leader-election.
  matchingPrecedence: 150
  priorityLevelConfiguration: {name: leader-election}
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects:
        - {kind: User, user: {name: "system:kube-controller-manager"}}
      resourceRules:
        - apiGroups: [coordination.k8s.io]
          resources: [leases]
          namespaces: [kube-system]
          verbs: [get, create, patch]
        - apiGroups: [""]
          resources: [configmaps, secrets]
          namespaces: [kube-system]
          verbs: [get, create, patch]
        - apiGroups: [admissionregistration.k8s.io]
          resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
          clusterScope: true
          verbs: [get, create, update]
