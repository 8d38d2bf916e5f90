//! Objects whose outcome does not depend on chance.
//!
//! Where a controller chooses among pods, those of one version of a template are alike down to their node, and those
//! of different versions differ in their deletion cost.

use serde_json::{Value, json};
use shoal_testbed::fixtures::{self, Json};

/// The version of a template whose pods never become ready.
pub const BROKEN: u32 = 0;
/// Names the workload that a pod came from, whoever owns it now.
pub(crate) const ORIGIN_LABEL: &str = "origin";
/// Keeps a deleted object in place for a test to look at.
pub const KEEPSAKE_FINALIZER: &str = "test.shoal.dev/keep";

/// A merge patch that gives a workload this version of its template.
pub fn edit(version: u32) -> Value {
    let image = if version == BROKEN { "sim/never-ready".to_owned() } else { format!("app:{version}") };
    json!({"spec": {"template": {
        "metadata": {"annotations": {"controller.kubernetes.io/pod-deletion-cost": version.to_string()}},
        "spec": {"containers": [{
            "name": "app",
            "image": image,
            "ports": [{"name": "http", "containerPort": 8080 + version % 2}],
            "resources": {"requests": {"cpu": format!("{}m", 100 + version)}},
        }]},
    }}})
}

/// A merge patch, or more of an object, with these fields in its spec.
pub fn spec(fields: Value) -> Value {
    json!({"spec": fields})
}

/// A Deployment, ReplicaSet, ReplicationController, StatefulSet, DaemonSet or Job, with `fields` in its spec. Its pods
/// have the labels `app=NAME` and `tier=all`.
pub fn workload(kind: &str, name: &str, version: u32, fields: Value) -> Value {
    let labels = json!({"app": name});
    let (api_version, selector) = match kind {
        "ReplicationController" => ("v1", labels),
        "Job" => ("batch/v1", Value::Null),
        _ => ("apps/v1", json!({"matchLabels": labels})),
    };
    let nodes = match kind {
        // The three nodes that every rig has, and none that another namespace adds.
        "DaemonSet" => json!({"topology.kubernetes.io/region": "testbed"}),
        _ => json!({"kubernetes.io/hostname": "node-0"}),
    };
    let template = json!({
        "metadata": {"labels": {"app": name, "tier": "all", ORIGIN_LABEL: name}},
        "spec": {
            // The volume for the token would have a random name.
            "automountServiceAccountToken": false,
            "nodeSelector": nodes,
            "restartPolicy": if kind == "Job" { "Never" } else { "Always" },
        },
    });
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}})
        .with(spec(json!({"selector": selector, "template": template})))
        .with(edit(version))
        .with(spec(fields))
}

/// A pod with no owner, like one of the workload `origin`.
pub fn bare_pod(origin: &str, name: &str, version: u32) -> Value {
    let template = workload("ReplicaSet", origin, version, json!({}))["spec"]["template"].take();
    template.with(json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}}))
}

/// A StatefulSet's claim templates. They name a volume, since a claim that looks for one gets an Event every 15 s.
pub fn claim_templates() -> Value {
    json!([{
        "metadata": {"name": "data"},
        "spec": {"volumeName": "absent", "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}},
    }])
}

/// A Service for the pods of every workload, on a named port whose number differs between versions.
pub fn service(name: &str) -> Value {
    let ports = json!([{"name": "http", "port": 80, "targetPort": "http"}]);
    fixtures::service(name).with(spec(json!({"selector": {"app": null, "tier": "all"}, "ports": ports})))
}

/// A PodDisruptionBudget for the pods of every workload.
pub fn budget(name: &str, min_available: u32) -> Value {
    json!({
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": name},
        "spec": {"minAvailable": min_available, "selector": {"matchLabels": {"tier": "all"}}},
    })
}

/// A ResourceQuota that counts, and is too large to refuse anything.
pub fn quota(name: &str) -> Value {
    let hard = json!({"pods": "500", "requests.cpu": "500", "services": "50", "count/replicasets.apps": "50"});
    json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": name}, "spec": {"hard": hard}})
}
