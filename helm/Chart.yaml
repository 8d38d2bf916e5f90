apiVersion: v2
name: shoal
description: A sharded kube-controller-manager, in which every replica works
type: application
version: 0.1.0
appVersion: 0.1.0
# The oldest server that has every API in this chart. shoal itself is tested on 1.34.
kubeVersion: ">=1.30.0-0"
keywords: [kube-controller-manager, control-plane, sharding]
annotations:
  artifacthub.io/license: Apache-2.0
