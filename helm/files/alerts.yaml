# A Prometheus rule file for one cluster. Each alert has a section in docs/runbook.md, and a test in
# testdata/alerts.yaml. No rule depends on a job's name: shoal_build_info tells shoal's series from those of others.
groups:
  - name: shoal
    rules:
      - alert: ShoalAbsent
        expr: absent(shoal_build_info)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No shoal process is being scraped.
          runbook: docs/runbook.md#shoalabsent

      - alert: ShoalNoLeader
        expr: |
          count by (fleet) (shoal_build_info)
          unless count by (fleet) (shoal_build_info and on (job, instance) shoal_coordinator_leader == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Fleet {{ $labels.fleet }} has no leading coordinator.
          runbook: docs/runbook.md#shoalnoleader

      - alert: ShoalNotInControl
        # Over a window, as a fleet that cannot serve lets go and takes over again and again.
        expr: min_over_time(shoal_manager_lease_held[3m]) == 0 and on (job, instance) shoal_manager_lease_wanted == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The fleet should hold the manager Lease, and does not.
          runbook: docs/runbook.md#shoalnotincontrol

      - alert: ShoalShardsUnserved
        expr: shoal_shards_unserved > 0 and on (job, instance) shoal_manager_lease_held == 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} shards are not being reconciled."
          runbook: docs/runbook.md#shoalshardsunserved

      - alert: ShoalWorkerInactive
        expr: |
          (shoal_build_info and on (job, instance) shoal_worker_active == 0)
          and on (fleet) (shoal_build_info and on (job, instance) shoal_manager_lease_held == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.instance }} may not write, though its fleet is in control.
          runbook: docs/runbook.md#shoalworkerinactive

      - alert: ShoalWorkersFailing
        expr: increase(shoal_worker_revocations_total[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: Workers keep losing their shards without a handoff.
          runbook: docs/runbook.md#shoalworkersfailing

      - alert: ShoalWorkerStalled
        expr: shoal_workers_stalled > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} workers have stalled."
          runbook: docs/runbook.md#shoalworkerstalled

      - alert: ShoalNamespaceIsolated
        # Over a window, so that a retry does not resolve it.
        expr: max_over_time(shoal_namespace_isolated[2m]) == 1
        labels: {severity: critical}
        annotations:
          summary: Namespace {{ $labels.name }} has killed or stalled workers, and is not being reconciled.
          runbook: docs/runbook.md#shoalnamespaceisolated

      - alert: ShoalHandoffStuck
        expr: shoal_shards_moving > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Shards have been moving for ten minutes.
          runbook: docs/runbook.md#shoalhandoffstuck

      - alert: ShoalFenceMissing
        expr: shoal_fence_in_force == 0 and on (job, instance) shoal_fence_wanted == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The admission fence is not in force.
          runbook: docs/runbook.md#shoalfencemissing

      - alert: ShoalCertificatesStuck
        expr: shoal_certificates_stuck == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The leader cannot read, repair or replace the fleet's certificates.
          runbook: docs/runbook.md#shoalcertificatesstuck

      - alert: ShoalPlanRebuilt
        # It mostly happens before a process is first scraped, and `increase` would miss that.
        expr: |
          increase(shoal_plan_rebuilds_total[15m]) > 0
          or (shoal_plan_rebuilds_total > 0 unless shoal_plan_rebuilds_total offset 15m)
        labels: {severity: warning}
        annotations:
          summary: The plan was lost or damaged, and has been rebuilt.
          runbook: docs/runbook.md#shoalplanrebuilt

      - alert: ShoalControllersPaused
        expr: shoal_controllers_paused > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Controllers have been paused for an hour.
          runbook: docs/runbook.md#shoalcontrollerspaused

      - alert: ShoalVersionsDiffer
        expr: count by (fleet) (count by (fleet, version) (shoal_build_info)) > 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Fleet {{ $labels.fleet }} has run several releases for an hour.
          runbook: docs/runbook.md#shoalversionsdiffer

      - alert: ShoalKubernetesSkew
        expr: shoal_workers_skewed > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} workers behave as a version of Kubernetes that does not suit the API servers."
          runbook: docs/runbook.md#shoalkubernetesskew

      - alert: ShoalReconcilesFailing
        expr: |
          sum by (job, instance, controller) (rate(shoal_reconciles_total{outcome="failed"}[5m])) > 0.05
          and sum by (job, instance, controller) (rate(shoal_reconciles_total{outcome="failed"}[5m]))
            > 0.25 * sum by (job, instance, controller) (rate(shoal_reconciles_total[5m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over a quarter of the reconciles of {{ $labels.controller }} fail on {{ $labels.instance }}.
          runbook: docs/runbook.md#shoalreconcilesfailing

      - alert: ShoalQueueBacklog
        expr: workqueue_depth > 100 and on (job, instance) shoal_build_info
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Queue {{ $labels.name }} on {{ $labels.instance }} does not drain.
          runbook: docs/runbook.md#shoalqueuebacklog

      - alert: ShoalReconcileStuck
        expr: workqueue_longest_running_processor_seconds > 600 and on (job, instance) shoal_build_info
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A reconcile of {{ $labels.name }} on {{ $labels.instance }} has run for over ten minutes.
          runbook: docs/runbook.md#shoalreconcilestuck

      - alert: ShoalWatchBehind
        expr: max_over_time(shoal_watch_behind_seconds[5m]) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The watch of {{ $labels.resource }} on {{ $labels.instance }} keeps falling behind.
          runbook: docs/runbook.md#shoalwatchbehind

      - alert: ShoalListsFailing
        expr: rate(shoal_list_failures_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot list {{ $labels.resource }}."
          runbook: docs/runbook.md#shoallistsfailing

      - alert: ShoalControllersWaiting
        expr: shoal_kind_failing{waiting!=""} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.resource }} cannot be listed ({{ $labels.obstacle }}). Waiting: {{ $labels.waiting }}."
          runbook: docs/runbook.md#shoalcontrollerswaiting

      - alert: ShoalUndecodableObjects
        # It mostly happens before a process is first scraped, and `increase` would miss that.
        expr: |
          increase(shoal_undecodable_objects_total[30m]) > 0
          or (shoal_undecodable_objects_total > 0 unless shoal_undecodable_objects_total offset 30m)
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot read some {{ $labels.resource }}."
          runbook: docs/runbook.md#shoalundecodableobjects

      - alert: ShoalRequestsFailing
        expr: |
          sum by (job, instance) (rate(rest_client_requests_total{code=~"5..|429|<error>"}[5m]))
            > 0.05 * sum by (job, instance) (rate(rest_client_requests_total[5m]))
          and on (job, instance) shoal_build_info
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of the requests of {{ $labels.instance }} get no answer, a 429 or a 5xx.
          runbook: docs/runbook.md#shoalrequestsfailing
