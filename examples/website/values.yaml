# The chart's values for this operator.
fleet: websites
runOnControlPlane: false
priorityClassName: ""
operator:
  image: website-operator:latest
  rules:
    - apiGroups: [example.com]
      resources: [websites, websites/status]
      verbs: [get, list, watch, patch]
    - apiGroups: [apps]
      resources: [deployments]
      verbs: [get, list, watch, create, patch]
    - apiGroups: [""]
      resources: [services]
      verbs: [get, list, watch, create, patch]
