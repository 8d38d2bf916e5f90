# A kube-burner configuration with each kind of job. ITERATIONS in the environment sets its size.
global:
  gc: true
  measurements:
    - name: podLatency
      thresholds:
        - {conditionType: Ready, metric: P99, threshold: 1m}

jobs:
  - name: shop
    namespace: shop
    jobIterations: {{ env "ITERATIONS" | default 20 }}
    qps: 50
    burst: 50
    churnConfig: {cycles: 1, percent: 25}
    objects:
      - objectTemplate: templates/app.yml
        replicas: 2
        inputVars:
          pods: 3
          image: {{ env "IMAGE" | default "app:1" }}

  - name: restart
    jobType: patch
    qps: 50
    burst: 50
    objects:
      - <<: &deployments {apiVersion: apps/v1, kind: Deployment, labelSelector: {kube-burner.io/job: shop}}
        objectTemplate: templates/restart.yml
        patchType: application/strategic-merge-patch+json

  - name: browse
    jobType: read
    jobIterations: 2
    qps: 100
    objects:
      - {kind: Service, labelSelector: {kube-burner.io/job: shop}}

  - name: close
    jobType: delete
    qps: 50
    objects:
      - *deployments
