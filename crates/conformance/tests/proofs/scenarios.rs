//! A short story for each controller, in which it makes each kind of write that it can.

use std::time::Duration;

use serde_json::{Value, json};
use shoal_conformance::Action::{self, Create, CreateDependent, Delete, Patch, PatchStatus};
use shoal_conformance::workloads::{
    KEEPSAKE_FINALIZER, bare_pod, budget, claim_templates, edit, quota, service, spec, workload,
};
use shoal_conformance::{Deed, Step, View, is_chosen};
use shoal_testbed::Cascade::{Background, Foreground, Orphan};
use shoal_testbed::fixtures::{self, Json};

pub struct Scenario {
    pub controller: &'static str,
    /// The ServiceAccount under which the controller writes.
    pub account: &'static str,
    pub steps: fn() -> Vec<Step>,
}

const fn scenario(controller: &'static str, account: &'static str, steps: fn() -> Vec<Step>) -> Scenario {
    Scenario { controller, account, steps }
}

/// These end with their objects gone.
pub static CLEANERS: &[Scenario] = &[
    scenario("namespace", "namespace-controller", namespace),
    scenario("pod-garbage-collector", "pod-garbage-collector", pod_garbage_collector),
    scenario("ttl-after-finished", "ttl-after-finished-controller", ttl_after_finished),
];

/// These leave their controllers something to look after. The slowest come first, so that a sweep does not end by
/// waiting for them.
pub static KEEPERS: &[Scenario] = &[
    scenario("horizontal-pod-autoscaler", "horizontal-pod-autoscaler", autoscaler),
    scenario("job", "job-controller", job),
    scenario("cronjob", "cronjob-controller", cron_job),
    scenario("daemonset", "daemon-set-controller", daemon_set),
    scenario("deployment", "deployment-controller", deployment),
    scenario("disruption", "disruption-controller", disruption),
    scenario("endpoints", "endpoint-controller", endpoints),
    scenario("endpointslice", "endpointslice-controller", endpoints),
    scenario("endpointslice-mirroring", "endpointslicemirroring-controller", mirroring),
    scenario("garbage-collector", "generic-garbage-collector", garbage_collector),
    scenario("node-lifecycle", "node-controller", node_lifecycle),
    scenario("replicaset", "replicaset-controller", || replicas("ReplicaSet")),
    scenario("replicationcontroller", "replication-controller", || replicas("ReplicationController")),
    scenario("resourcequota", "resourcequota-controller", resource_quota),
    scenario("root-ca-certificate-publisher", "root-ca-cert-publisher", root_ca),
    scenario("serviceaccount", "service-account-controller", service_account),
    scenario("statefulset", "statefulset-controller", stateful_set),
];

pub fn chosen(among: &'static [Scenario]) -> Vec<&'static Scenario> {
    among.iter().filter(|scenario| is_chosen(scenario.controller)).collect()
}

fn one_by_one(actions: impl IntoIterator<Item = Action>) -> Vec<Step> {
    actions.into_iter().map(|action| Step::of([action])).collect()
}

fn web(kind: &str, fields: Value) -> Action {
    Create(workload(kind, "web", 1, fields))
}

fn pod(nth: usize, deed: Deed) -> Action {
    Action::Pod { origin: "web", nth, deed }
}

fn scale(kind: &'static str, replicas: u32) -> Action {
    Patch(kind, "web", spec(json!({"replicas": replicas})))
}

fn replicas(kind: &'static str) -> Vec<Step> {
    let [release, adopt] = [0, 0].map(|nth| pod(nth, Deed::Relabel));
    one_by_one([web(kind, json!({"replicas": 2})), release, adopt, scale(kind, 1)])
}

fn deployment() -> Vec<Step> {
    let deployment = web("Deployment", json!({"replicas": 1, "revisionHistoryLimit": 1}));
    let roll = |version| Patch("Deployment", "web", edit(version));
    one_by_one([deployment.clone(), roll(2), roll(1), roll(3), Delete("Deployment", "web", Orphan), deployment])
}

fn stateful_set() -> Vec<Step> {
    let fields = json!({"replicas": 2, "revisionHistoryLimit": 1, "volumeClaimTemplates": claim_templates()});
    let (set, roll) = (web("StatefulSet", fields), |version| Patch("StatefulSet", "web", edit(version)));
    let own_claims = spec(json!({"replicas": 1, "persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Delete"}}));
    let orphan = Delete("StatefulSet", "web", Orphan);
    one_by_one([set.clone(), roll(2), orphan, set, Patch("StatefulSet", "web", own_claims), roll(3)])
}

fn daemon_set() -> Vec<Step> {
    let one_node = json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": "node-0"}}});
    let set = web("DaemonSet", json!({"revisionHistoryLimit": 1, "template": one_node}));
    let roll = |version| Patch("DaemonSet", "web", edit(version));
    one_by_one([set.clone(), roll(2), Delete("DaemonSet", "web", Orphan), set, roll(3), pod(0, Deed::Fail)])
}

fn job() -> Vec<Step> {
    let job = web("Job", json!({"completions": 3, "parallelism": 2, "backoffLimit": 0}));
    let suspend = |suspend| Patch("Job", "web", spec(json!({"suspend": suspend})));
    one_by_one([job, pod(0, Deed::Succeed), suspend(true), suspend(false), pod(0, Deed::Fail)])
}

fn ttl_after_finished() -> Vec<Step> {
    one_by_one([web("Job", json!({"completions": 1, "ttlSecondsAfterFinished": 0})), pod(0, Deed::Succeed)])
}

fn cron_job() -> Vec<Step> {
    let job = workload("Job", "web", 1, json!({"completions": 1}));
    let cron_job = json!({
        "apiVersion": "batch/v1",
        "kind": "CronJob",
        "metadata": {"name": "web"},
        "spec": {
            "schedule": "@yearly",
            "suspend": true,
            "successfulJobsHistoryLimit": 0,
            "jobTemplate": {"spec": job["spec"]},
        },
    });
    // A missed run is made up at once, which saves waiting for the clock.
    let long_ago = json!({"status": {"lastScheduleTime": "2020-01-01T00:00:00Z"}});
    let wake = spec(json!({"suspend": false}));
    vec![
        Step::of([Create(cron_job), PatchStatus("CronJob", "web", long_ago), Patch("CronJob", "web", wake)])
            .until(|view| view.all("Job").count() == 1),
        Step::of([pod(0, Deed::Succeed)]).until(|view| view.all("Job").count() == 0),
    ]
}

/// Needs no metrics: the target is first beyond the autoscaler's limits, and then switched off.
fn autoscaler() -> Vec<Step> {
    fn inactive_for(view: &View) -> &Value {
        &view.get("HorizontalPodAutoscaler", "web").condition("ScalingActive")["reason"]
    }
    let autoscaler = json!({
        "apiVersion": "autoscaling/v2",
        "kind": "HorizontalPodAutoscaler",
        "metadata": {"name": "web"},
        "spec": {"maxReplicas": 1, "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"}},
    });
    vec![
        Step::of([web("Deployment", json!({"replicas": 2}))]),
        Step::of([Create(autoscaler)]).until(|view| inactive_for(view) == "FailedGetResourceMetric"),
        Step::of([scale("Deployment", 0)]).until(|view| inactive_for(view) == "ScalingDisabled"),
    ]
}

fn disruption() -> Vec<Step> {
    one_by_one([web("ReplicaSet", json!({"replicas": 2})), Create(budget("web", 1)), pod(0, Deed::FlipReadiness)])
}

fn resource_quota() -> Vec<Step> {
    one_by_one([web("ReplicaSet", json!({"replicas": 2})), Create(quota("web")), scale("ReplicaSet", 1)])
}

fn endpoints() -> Vec<Step> {
    vec![
        Step::of([Create(bare_pod("web", "old", 1)), Create(service("web")), Create(service("spare"))]),
        // The new version has another port, and so needs another slice while the old one lasts.
        Step::of([Delete("Service", "spare", Background), Create(bare_pod("web", "new", 2))]),
        Step::of([Delete("Pod", "old", Background)]),
        Step::of([pod(0, Deed::FlipReadiness)]),
    ]
}

fn mirroring() -> Vec<Step> {
    let subset = |port, address| json!({"addresses": [{"ip": address}], "ports": [{"name": "http", "port": port}]});
    let endpoints = json!({"apiVersion": "v1", "kind": "Endpoints", "metadata": {"name": "web"}});
    one_by_one([
        Create(service("web").with(spec(json!({"selector": null})))),
        Create(endpoints.with(json!({"subsets": [subset(80, "192.0.2.1"), subset(81, "192.0.2.2")]}))),
        Patch("Endpoints", "web", json!({"subsets": [subset(80, "192.0.2.3")]})),
    ])
}

fn garbage_collector() -> Vec<Step> {
    let owners = [("a", Background), ("b", Foreground), ("c", Orphan), ("d", Background)];
    let family = |(owner, _)| {
        let dependent = fixtures::config_map(&format!("of-{owner}"));
        [Create(fixtures::config_map(owner)), CreateDependent(dependent, "ConfigMap", owner)]
    };
    let delete = |&(owner, cascade)| Delete("ConfigMap", owner, cascade);
    vec![Step::of(owners.into_iter().flat_map(family)), Step::of(owners[..3].iter().map(delete))]
}

fn pod_garbage_collector() -> Vec<Step> {
    let unscheduled = fixtures::pod("web").with(json!({
        "metadata": {"finalizers": [KEEPSAKE_FINALIZER]},
        "spec": {"schedulerName": "nobody", "automountServiceAccountToken": false},
    }));
    let stranded = bare_pod("web", "stranded", 1).with(spec(json!({"nodeName": "lost"})));
    let quarantine = Duration::from_secs(40);
    let has_failed = |view: &View| view.get("Pod", "web")["status"]["phase"] == "Failed";
    vec![
        Step::of([Create(unscheduled), Delete("Pod", "web", Background)]).until(has_failed),
        Step::of([Patch("Pod", "web", json!({"metadata": {"finalizers": null}}))]),
        Step::of([Create(stranded)]).with_timer(quarantine),
    ]
}

fn namespace() -> Vec<Step> {
    vec![
        Step::of([Create(bare_pod("web", "web", 1)), Create(service("web"))]),
        Step::of([Action::DeleteNamespace]).until(|view| view.objects().count() == 0),
    ]
}

fn node_lifecycle() -> Vec<Step> {
    fn taints(view: &View) -> usize {
        view.all("Node").filter_map(|node| node["spec"]["taints"].as_array()).flatten().count()
    }
    vec![
        Step::of([Action::AddNode]).until(|view| taints(view) == 0),
        Step::of([Action::NodeCondition("DiskPressure", true)]).until(|view| taints(view) == 1),
    ]
}

fn root_ca() -> Vec<Step> {
    let name = "kube-root-ca.crt";
    one_by_one([Patch("ConfigMap", name, json!({"data": {"ca.crt": null}})), Delete("ConfigMap", name, Background)])
}

fn service_account() -> Vec<Step> {
    one_by_one([Delete("ServiceAccount", "default", Background)])
}
