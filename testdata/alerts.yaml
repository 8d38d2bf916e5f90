# For `promtool test rules`. Each alert stays quiet where it should, and then fires for just the series at fault.
rule_files: [../helm/files/alerts.yaml]
tests:
  - name: every process goes
    interval: 1m
    input_series:
      - {series: 'shoal_build_info{job="shoal", instance="c", fleet="kube-system/shoal", version="1"}', values: 1x9 stale}
    alert_rule_test:
      - {alertname: ShoalAbsent, eval_time: 14m}
      - alertname: ShoalAbsent
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No shoal process is being scraped.
              runbook: docs/runbook.md#shoalabsent

  - name: one of two fleets is left with a standby
    interval: 1m
    input_series:
      - {series: 'shoal_build_info{job="shoal", instance="c", fleet="kube-system/shoal", version="1"}', values: 1x90}
      - {series: 'shoal_coordinator_leader{job="shoal", instance="c"}', values: 1x9 0x80}
      - {series: 'shoal_build_info{job="shoal", instance="o", fleet="other/shoal"}', values: 1x90}
      - {series: 'shoal_coordinator_leader{job="shoal", instance="o"}', values: 1x90}
    alert_rule_test:
      - {alertname: ShoalNoLeader, eval_time: 11m}
      - alertname: ShoalNoLeader
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical, fleet: kube-system/shoal}
            exp_annotations:
              summary: Fleet kube-system/shoal has no leading coordinator.
              runbook: docs/runbook.md#shoalnoleader

  - name: a fleet stands by, and is then told to take over
    interval: 1m
    input_series:
      - {series: 'shoal_manager_lease_held{job="shoal", instance="c"}', values: 0x90}
      - {series: 'shoal_manager_lease_wanted{job="shoal", instance="c"}', values: 0x9 1x80}
    alert_rule_test:
      - {alertname: ShoalNotInControl, eval_time: 14m}
      - alertname: ShoalNotInControl
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, job: shoal, instance: c}
            exp_annotations:
              summary: The fleet should hold the manager Lease, and does not.
              runbook: docs/runbook.md#shoalnotincontrol

  - name: a fleet keeps letting go of the Lease
    interval: 1m
    input_series:
      - {series: 'shoal_manager_lease_held{job="shoal", instance="c"}', values: 1 0 1 0 1 0 0 1 0 0}
      - {series: 'shoal_manager_lease_wanted{job="shoal", instance="c"}', values: 1x9}
    alert_rule_test:
      - alertname: ShoalNotInControl
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, job: shoal, instance: c}
            exp_annotations:
              summary: The fleet should hold the manager Lease, and does not.
              runbook: docs/runbook.md#shoalnotincontrol

  - name: shards are unserved while standing by, and then in earnest
    interval: 1m
    input_series:
      - {series: 'shoal_shards_unserved{job="shoal", instance="c"}', values: 270x9 0x4 12x70}
      - {series: 'shoal_manager_lease_held{job="shoal", instance="c"}', values: 0x9 1x80}
    alert_rule_test:
      - {alertname: ShoalShardsUnserved, eval_time: 9m}
      - alertname: ShoalShardsUnserved
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: critical, job: shoal, instance: c}
            exp_annotations:
              summary: 12 shards are not being reconciled.
              runbook: docs/runbook.md#shoalshardsunserved

  - name: one worker stays out after a takeover
    interval: 1m
    input_series:
      - {series: 'shoal_build_info{job="shoal", instance="c", fleet="kube-system/shoal", version="1"}', values: 1x90}
      - {series: 'shoal_build_info{job="shoal", instance="w", fleet="kube-system/shoal", version="1"}', values: 1x90}
      - {series: 'shoal_build_info{job="shoal", instance="w2", fleet="kube-system/shoal", version="1"}', values: 1x90}
      - {series: 'shoal_worker_active{job="shoal", instance="w"}', values: 0x90}
      - {series: 'shoal_worker_active{job="shoal", instance="w2"}', values: 0x9 1x80}
      - {series: 'shoal_manager_lease_held{job="shoal", instance="c"}', values: 0x9 1x80}
    alert_rule_test:
      - {alertname: ShoalWorkerInactive, eval_time: 14m}
      - alertname: ShoalWorkerInactive
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: shoal, instance: w, fleet: kube-system/shoal, version: "1"}
            exp_annotations:
              summary: Worker w may not write, though its fleet is in control.
              runbook: docs/runbook.md#shoalworkerinactive

  - name: one failure, and later several
    interval: 1m
    input_series:
      - {series: 'shoal_worker_revocations_total{job="shoal", instance="c"}', values: 0x4 1x40 2+1x5}
    alert_rule_test:
      - {alertname: ShoalWorkersFailing, eval_time: 40m}
      - alertname: ShoalWorkersFailing
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, job: shoal, instance: c}
            exp_annotations:
              summary: Workers keep losing their shards without a handoff.
              runbook: docs/runbook.md#shoalworkersfailing

  - name: a brief move, and one that never ends
    interval: 1m
    input_series:
      - {series: 'shoal_shards_moving{job="shoal", instance="c"}', values: 0 80x2 0x5 3x80}
    alert_rule_test:
      - {alertname: ShoalHandoffStuck, eval_time: 19m}
      - alertname: ShoalHandoffStuck
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, job: shoal, instance: c}
            exp_annotations:
              summary: Shards have been moving for ten minutes.
              runbook: docs/runbook.md#shoalhandoffstuck

  - name: only the coordinator that wants a fence is missing one
    interval: 1m
    input_series:
      - {series: 'shoal_fence_in_force{job="shoal", instance="c"}', values: 0x90}
      - {series: 'shoal_fence_wanted{job="shoal", instance="c"}', values: 1x90}
      - {series: 'shoal_fence_in_force{job="shoal", instance="o"}', values: 0x90}
      - {series: 'shoal_fence_wanted{job="shoal", instance="o"}', values: 0x90}
    alert_rule_test:
      - {alertname: ShoalFenceMissing, eval_time: 9m}
      - alertname: ShoalFenceMissing
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, job: shoal, instance: c}
            exp_annotations:
              summary: The admission fence is not in force.
              runbook: docs/runbook.md#shoalfencemissing

  - name: the Secrets fail for a moment, and later for good
    interval: 1m
    input_series:
      - {series: 'shoal_certificates_stuck{job="shoal", instance="c"}', values: 0x4 1x4 0x9 1x70}
    alert_rule_test:
      - {alertname: ShoalCertificatesStuck, eval_time: 16m}
      - {alertname: ShoalCertificatesStuck, eval_time: 29m}
      - alertname: ShoalCertificatesStuck
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning, job: shoal, instance: c}
            exp_annotations:
              summary: The leader cannot read, repair or replace the fleet's certificates.
              runbook: docs/runbook.md#shoalcertificatesstuck

  - name: the plan is lost once
    interval: 1m
    input_series:
      - {series: 'shoal_plan_rebuilds_total{job="shoal", instance="c"}', values: _x10 1x80}
    alert_rule_test:
      - {alertname: ShoalPlanRebuilt, eval_time: 30m}
      - {alertname: ShoalPlanRebuilt, eval_time: 9m}
      - alertname: ShoalPlanRebuilt
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, job: shoal, instance: c}
            exp_annotations:
              summary: The plan was lost or damaged, and has been rebuilt.
              runbook: docs/runbook.md#shoalplanrebuilt

  - name: a pause is forgotten
    interval: 1m
    input_series:
      - {series: 'shoal_controllers_paused{job="shoal", instance="c"}', values: 1x90}
    alert_rule_test:
      - {alertname: ShoalControllersPaused, eval_time: 59m}
      - alertname: ShoalControllersPaused
        eval_time: 61m
        exp_alerts:
          - exp_labels: {severity: warning, job: shoal, instance: c}
            exp_annotations:
              summary: Controllers have been paused for an hour.
              runbook: docs/runbook.md#shoalcontrollerspaused

  - name: the API servers leave the workers behind
    interval: 1m
    input_series:
      - {series: 'shoal_workers_skewed{job="shoal", instance="c"}', values: 0x9 3x30}
    alert_rule_test:
      - {alertname: ShoalKubernetesSkew, eval_time: 24m}
      - alertname: ShoalKubernetesSkew
        eval_time: 26m
        exp_alerts:
          - exp_labels: {severity: warning, job: shoal, instance: c}
            exp_annotations:
              summary: 3 workers behave as a version of Kubernetes that does not suit the API servers.
              runbook: docs/runbook.md#shoalkubernetesskew

  - name: an upgrade stops halfway
    interval: 1m
    input_series:
      - {series: 'shoal_build_info{job="shoal", instance="c", fleet="kube-system/shoal", version="1"}', values: 1x90}
      - {series: 'shoal_build_info{job="shoal", instance="w", fleet="kube-system/shoal", version="2"}', values: 1x90}
    alert_rule_test:
      - {alertname: ShoalVersionsDiffer, eval_time: 59m}
      - alertname: ShoalVersionsDiffer
        eval_time: 61m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: kube-system/shoal}
            exp_annotations:
              summary: Fleet kube-system/shoal has run several releases for an hour.
              runbook: docs/runbook.md#shoalversionsdiffer

  - name: one controller fails mostly, one now and then, and one has a single bad key
    interval: 1m
    input_series:
      - {series: 'shoal_reconciles_total{job="shoal", instance="w", controller="job", outcome="failed"}', values: 0+60x90}
      - {series: 'shoal_reconciles_total{job="shoal", instance="w", controller="job", outcome="done"}', values: 0+10x90}
      - {series: 'shoal_reconciles_total{job="shoal", instance="w", controller="deployment", outcome="failed"}', values: 0+60x90}
      - {series: 'shoal_reconciles_total{job="shoal", instance="w", controller="deployment", outcome="done"}', values: 0+600x90}
      - {series: 'shoal_reconciles_total{job="shoal", instance="w", controller="cronjob", outcome="failed"}', values: 0+1x90}
    alert_rule_test:
      - {alertname: ShoalReconcilesFailing, eval_time: 14m}
      - alertname: ShoalReconcilesFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, job: shoal, instance: w, controller: job}
            exp_annotations:
              summary: Over a quarter of the reconciles of job fail on w.
              runbook: docs/runbook.md#shoalreconcilesfailing

  - name: a backlog of ours, and one of stock's
    interval: 1m
    input_series:
      - {series: 'shoal_build_info{job="shoal", instance="w", fleet="kube-system/shoal", version="1"}', values: 1x90}
      - {series: 'workqueue_depth{job="shoal", instance="w", name="job"}', values: 500x90}
      - {series: 'workqueue_depth{job="stock", instance="s", name="job"}', values: 500x90}
    alert_rule_test:
      - {alertname: ShoalQueueBacklog, eval_time: 14m}
      - alertname: ShoalQueueBacklog
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: shoal, instance: w, name: job}
            exp_annotations:
              summary: Queue job on w does not drain.
              runbook: docs/runbook.md#shoalqueuebacklog

  - name: a reconcile of ours hangs, and one of stock's
    interval: 1m
    input_series:
      - {series: 'shoal_build_info{job="shoal", instance="w", fleet="kube-system/shoal", version="1"}', values: 1x90}
      - {series: 'workqueue_longest_running_processor_seconds{job="shoal", instance="w", name="job"}', values: 0+60x90}
      - {series: 'workqueue_longest_running_processor_seconds{job="stock", instance="s", name="job"}', values: 0+60x90}
    alert_rule_test:
      - {alertname: ShoalReconcileStuck, eval_time: 15m}
      - alertname: ShoalReconcileStuck
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, job: shoal, instance: w, name: job}
            exp_annotations:
              summary: A reconcile of job on w has run for over ten minutes.
              runbook: docs/runbook.md#shoalreconcilestuck

  - name: one watch stalls once, and one again and again
    interval: 1m
    input_series:
      - {series: 'shoal_watch_behind_seconds{job="shoal", instance="w", resource="nodes"}', values: 0 9 0x88}
      - {series: 'shoal_watch_behind_seconds{job="shoal", instance="w", resource="pods"}', values: 0 0 8 0 0 8 0 0 8 0 0 8 0 0 8}
    alert_rule_test:
      - {alertname: ShoalWatchBehind, eval_time: 11m}
      - alertname: ShoalWatchBehind
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: warning, job: shoal, instance: w, resource: pods}
            exp_annotations:
              summary: The watch of pods on w keeps falling behind.
              runbook: docs/runbook.md#shoalwatchbehind

  - name: one list fails once, and one for good
    interval: 1m
    input_series:
      - {series: 'shoal_list_failures_total{job="shoal", instance="w", resource="nodes"}', values: 0 1x89}
      - {series: 'shoal_list_failures_total{job="shoal", instance="w", resource="pods"}', values: 0+6x90}
    alert_rule_test:
      - {alertname: ShoalListsFailing, eval_time: 10m}
      - alertname: ShoalListsFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: shoal, instance: w, resource: pods}
            exp_annotations:
              summary: w cannot list pods.
              runbook: docs/runbook.md#shoallistsfailing

  - name: a controller waits for one failing kind, and none for another
    interval: 1m
    input_series:
      - {series: 'shoal_kind_failing{resource="jobs.batch", obstacle="refused", waiting="cronjob,job"}', values: 2x9}
      - {series: 'shoal_kind_failing{resource="widgets.example.com", obstacle="failed"}', values: 2x9}
    alert_rule_test:
      - {alertname: ShoalControllersWaiting, eval_time: 1m}
      - alertname: ShoalControllersWaiting
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, resource: jobs.batch, obstacle: refused, waiting: "cronjob,job"}
            exp_annotations:
              summary: "jobs.batch cannot be listed (refused). Waiting: cronjob,job."
              runbook: docs/runbook.md#shoalcontrollerswaiting

  - name: an object cannot be decoded
    interval: 1m
    input_series:
      - {series: 'shoal_undecodable_objects_total{job="shoal", instance="w", resource="pods"}', values: _x10 1x80}
    alert_rule_test:
      - {alertname: ShoalUndecodableObjects, eval_time: 45m}
      - {alertname: ShoalUndecodableObjects, eval_time: 9m}
      - alertname: ShoalUndecodableObjects
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, job: shoal, instance: w, resource: pods}
            exp_annotations:
              summary: w cannot read some pods.
              runbook: docs/runbook.md#shoalundecodableobjects

  - name: errors of ours, conflicts of ours, and errors of stock's
    interval: 1m
    input_series:
      - {series: 'shoal_build_info{job="shoal", instance="w", fleet="kube-system/shoal", version="1"}', values: 1x90}
      - {series: 'shoal_build_info{job="shoal", instance="w2", fleet="kube-system/shoal", version="1"}', values: 1x90}
      - {series: 'rest_client_requests_total{job="shoal", instance="w", code="200"}', values: 0+100x90}
      - {series: 'rest_client_requests_total{job="shoal", instance="w", code="<error>"}', values: 0+10x90}
      - {series: 'rest_client_requests_total{job="shoal", instance="w2", code="409"}', values: 0+100x90}
      - {series: 'rest_client_requests_total{job="stock", instance="s", code="500"}', values: 0+100x90}
    alert_rule_test:
      - {alertname: ShoalRequestsFailing, eval_time: 10m}
      - alertname: ShoalRequestsFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: shoal, instance: w}
            exp_annotations:
              summary: Over 5% of the requests of w get no answer, a 429 or a 5xx.
              runbook: docs/runbook.md#shoalrequestsfailing

  - name: a worker stalls
    interval: 1m
    input_series:
      - {series: 'shoal_workers_stalled{job="shoal", instance="c"}', values: 0x9 1x9}
    alert_rule_test:
      - {alertname: ShoalWorkerStalled, eval_time: 10m}
      - alertname: ShoalWorkerStalled
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: shoal, instance: c}
            exp_annotations:
              summary: 1 workers have stalled.
              runbook: docs/runbook.md#shoalworkerstalled

  - name: a namespace is isolated, and then passes its retry
    interval: 1m
    input_series:
      - {series: 'shoal_namespace_isolated{job="shoal", instance="c", name="shop"}', values: 1x4 0x9}
    alert_rule_test:
      - alertname: ShoalNamespaceIsolated
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: shoal, instance: c, name: shop}
            exp_annotations:
              summary: Namespace shop has killed or stalled workers, and is not being reconciled.
              runbook: docs/runbook.md#shoalnamespaceisolated
      - {alertname: ShoalNamespaceIsolated, eval_time: 8m}
