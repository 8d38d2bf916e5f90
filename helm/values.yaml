# "Stock" is kube-controller-manager. docs/install.md explains these values by task.

image:
  # Such as mirror.example:5000. It replaces any registry that the repository names.
  registry: ""
  repository: shoal
  # The chart's appVersion if empty.
  tag: ""
  # As sha256:…. It replaces the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The fleet's name: the --fleet of admin commands, and the start of every object's name. Do not change it in an upgrade.
fleet: shoal
# Start the names of the chart's objects with RELEASE-nameOverride, or with fullnameOverride. The fleet's plan, Leases,
# certificates and fence keep its name, and the label app.kubernetes.io/name stays shoal. Set these at the install.
nameOverride: ""
fullnameOverride: ""
# For each of the chart's objects and pods. They change no selector.
commonLabels: {}
commonAnnotations: {}

# Take over after each install and upgrade, unless `shoal handback` was the last order: only `shoal takeover` undoes
# that. With false, a new fleet stands by, and one that has taken over carries on.
takeover: false
# Give that takeover --force, as an untested server version, a missing key or controller, or other flags than stock's call for.
forceTakeover: false
# Neither hand back nor clean up on an uninstall. Argo CD needs this, as many of its versions hang on those hooks.
skipUninstallHooks: false

# Only read, beside stock. `shoal shadow` reports what the fleet would write. It needs a namespace other than
# kube-system, and leaves out every key, the workers' hostPath volumes, flowControl and priorityClassName.
shadow: false

# As stock's --controllers. kubeadm adds bootstrapsigner and tokencleaner.
controllers: ["*"]

# Run a custom operator as the workers, instead of the built-in controllers. It needs a `fleet` of its own, acts at
# once, and leaves out controllers, signingKeys and leaderElection.resourceName.
operator:
  # Its image, with the tag or digest. The program must take the flags of shoal-operator's Options.
  image: ""
  # Its rights, as a ClusterRole's rules: get, list, watch and patch on what it reconciles and owns, and its writes.
  rules: []

# Give the pods, ReplicaSets, ControllerRevisions and Jobs that the fleet creates their slot label, to filter watches by.
labelObjects: true

leaderElection:
  # The Lease in kube-system that the fleet must hold to act. Name another to run some controllers beside stock.
  resourceName: kube-controller-manager
  leaseDuration: 15s
  renewDeadline: 10s
  retryPeriod: 2s

# The keys that sign certificates and the tokens in Secrets. Without them, `shoal takeover` wants --force.
signingKeys:
  # none, secret or host. With host the workers run as root with no capabilities, unless podSecurityContext names
  # another runAsUser than its default.
  source: none
  # For source secret: a Secret in the release's namespace.
  secretName: ""
  # For source host: a directory on each node that runs a worker. Only the files below are mounted.
  hostPath: /etc/kubernetes/pki
  # The file in the Secret or directory for each of these flags of stock's. An empty name leaves the flag out.
  rootCAFile: ca.crt
  clusterSigningCertFile: ca.crt
  clusterSigningKeyFile: ca.key
  serviceAccountPrivateKeyFile: sa.key

# Manage another cluster than the one that runs the pods, as under Kamaji or Gardener. Apply deploy/rbac.yaml to that
# cluster first. The chart then makes no roles, FlowSchemas or policy, and leaves out runOnControlPlane.
kubeconfig:
  # A Secret in the release's namespace. All of its keys are mounted in /etc/shoal/kubeconfig.
  secretName: ""
  # The key that holds the kubeconfig.
  key: kubeconfig
  # Where the fleet keeps its plan, certificates and Leases in that cluster: the --namespace of admin commands.
  namespace: kube-system

# The API server's address, in place of the `kubernetes` Service, which needs kube-proxy, or of the kubeconfig's server.
apiServer:
  # A name or IP address that the server's certificate has. $(HOST_IP) is the pod's own node.
  host: ""
  port: 6443

# Use the nodes' network, and so need no CNI plugin. A node then has room for one coordinator and one worker.
hostNetwork: false
# The ports with hostNetwork. The nodes must be able to reach each other on the first.
hostPorts:
  grpc: 10360
  coordinatorMetrics: 10361
  workerMetrics: 10362
# If empty: ClusterFirst, or with hostNetwork Default, or with a kubeconfig as well ClusterFirstWithHostNet.
dnsPolicy: ""

serviceAccount:
  # With false, all three accounts must exist, and the hooks' must outlast the release.
  create: true
  annotations: {}
  # If empty, each is named like the chart's other objects, as in shoal-worker.
  names: {coordinator: "", worker: "", hook: ""}
rbac:
  # With false, grant those accounts the roles that `helm template` shows with true.
  create: true

coordinator:
  replicas: 2
  # How a failed worker is stopped: admission or timer.
  fence: admission
  # What a slot holds: namespace or object.
  shardBy: namespace
  # Split a namespace that has more pods than this. 0 is never.
  splitAbove: 0
  # More flags, each as --flag=value.
  extraArgs: []
  # The pods of the chart's hooks get these four as well.
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  resources:
    requests: {cpu: 50m, memory: 64Mi}
  podAnnotations: {}
  podLabels: {}
  affinity: {}
  # If empty, the pods spread over nodes where they can.
  topologySpreadConstraints: []
  podDisruptionBudget:
    enabled: true
    maxUnavailable: 1

worker:
  replicas: 3
  # More flags, each as --flag=value. Stock's go here, such as --cluster-cidr=10.244.0.0/16.
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  # There is no memory limit, as for stock: a worker that inherits a failed one's shards needs room for them.
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  # How long a new worker must stay ready before an upgrade stops an old one.
  minReadySeconds: 10
  podAnnotations: {}
  podLabels: {}
  affinity: {}
  topologySpreadConstraints: []
  podDisruptionBudget:
    enabled: true
    maxUnavailable: 1
  # Replaces `replicas`. It needs the resource metrics API.
  autoscaling:
    enabled: false
    minReplicas: 3
    maxReplicas: 8
    # The average to aim for. A worker has one thread, so it cannot use more than 1000m.
    targetCPU: 500m

# One more worker, which tries another image on a few slots before the rest follow.
canary:
  # The whole reference, such as registry.example/shoal:0.2.0. There is no canary while it is empty.
  image: ""
  # Its share of the slots. With 0 it has only those of `namespaces`.
  percent: 5
  namespaces: []
  # Flags to try, after worker.extraArgs.
  extraArgs: []

# Select the control-plane nodes, and tolerate their taints. Whoever is root on a worker's node has the worker's rights.
runOnControlPlane: true
# These add to that, for every pod.
nodeSelector: {}
tolerations: []
# Taints that do not keep a new pod off a node, so that a lone control-plane node runs the fleet while it is cordoned or
# sick. Only the effect NoSchedule is tolerated. A shadow leaves these out.
toleratedTaints:
  - node.kubernetes.io/unschedulable
  - node.kubernetes.io/not-ready
  - node.kubernetes.io/disk-pressure
  - node.kubernetes.io/memory-pressure
  - node.kubernetes.io/pid-pressure
  - node.cloudprovider.kubernetes.io/uninitialized
priorityClassName: system-cluster-critical

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# The family of a pod's first address: IPv4 or IPv6.
ipFamily: IPv4

# FlowSchemas that give the fleet's requests the priority of stock's. Controllers' writes get stock's level anyway.
flowControl:
  enabled: true
  # For the Leases, the plan, the certificates and the fence.
  leasePriorityLevel: leader-election
  # For the workers' reads and slot labels.
  workerPriorityLevel: workload-high

# Limits who may connect to the fleet's pods.
networkPolicy:
  enabled: false
  # Peers that may reach the coordinators' gRPC port, beside the fleet's own pods.
  adminFrom: []
  # Peers that may scrape metrics. If empty, all may.
  metricsFrom: []

monitoring:
  # Give the workqueue_* metrics stock's names for the queues.
  stockQueueNames: true
  # This and the next need the Prometheus Operator's CRDs.
  serviceMonitor:
    enabled: false
    interval: 30s
    # The label `job`: the fleet's name if empty. With kube-controller-manager, queries for stock read the fleet too.
    job: ""
    labels: {}
    # These follow the one that sets `job`.
    relabelings: []
    metricRelabelings: []
  prometheusRule:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}

# More objects for the release, each as a map or as a string of YAML. Both are rendered as templates.
extraObjects: []
