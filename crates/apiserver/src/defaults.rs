//! What the server fills in, as far as the simulated controllers read it.

use serde_json::{Value, json};

use crate::kinds::Kind;

/// The Service range is 10.96.0.0/12.
const FIRST_CLUSTER_IP: u32 = 0x0a60_0000;
const CLUSTER_IPS: u64 = 1 << 20;

/// What an object gets once, at its creation, before [`apply`]. No other object is created at the same `revision`.
pub(crate) fn initialize(kind: &Kind, object: &mut Value, revision: u64) {
    // A kubelet registers its Node with the status.
    if kind.has_status() && kind.resource != "nodes" {
        object["status"] = match kind.resource {
            "namespaces" => json!({"phase": "Active"}),
            "persistentvolumeclaims" | "pods" => json!({"phase": "Pending"}),
            "replicasets" | "statefulsets" => json!({"replicas": 0}),
            _ => json!({}),
        };
    }
    match kind.resource {
        "jobs" if object["spec"]["manualSelector"] != true => {
            let (name, uid) = (&object["metadata"]["name"], &object["metadata"]["uid"]);
            let selector = json!({"matchLabels": {"batch.kubernetes.io/controller-uid": uid}});
            let labels = json!({
                "batch.kubernetes.io/controller-uid": uid,
                "batch.kubernetes.io/job-name": name,
                "controller-uid": uid,
                "job-name": name,
            });
            fill(object, json!({"spec": {"selector": selector, "template": {"metadata": {"labels": labels}}}}));
        }
        "namespaces" => fill(object, json!({"spec": {"finalizers": ["kubernetes"]}})),
        "services" if object["spec"]["type"] != "ExternalName" => {
            let free = std::net::Ipv4Addr::from(FIRST_CLUSTER_IP + (revision % CLUSTER_IPS) as u32).to_string();
            let ip = object["spec"]["clusterIP"].as_str().unwrap_or(&free);
            let spec =
                json!({"clusterIP": ip, "clusterIPs": [ip], "ipFamilies": ["IPv4"], "ipFamilyPolicy": "SingleStack"});
            fill(object, json!({"spec": spec}));
        }
        _ => {}
    }
}

/// What an object gets at every write.
pub(crate) fn apply(kind: &Kind, object: &mut Value) {
    match kind.resource {
        "deployments" => deployment(&mut object["spec"]),
        "endpointslices" => each(object, "ports", |port| fill(port, json!({"name": "", "protocol": "TCP"}))),
        "jobs" => job(object),
        "namespaces" => {
            let name = object["metadata"]["name"].clone();
            fill(&mut object["metadata"], json!({"labels": {"kubernetes.io/metadata.name": name}}));
        }
        "pods" => pod(&mut object["spec"]),
        "replicasets" => fill(&mut object["spec"], json!({"replicas": 1})),
        "secrets" => fill(object, json!({"type": "Opaque"})),
        "services" => service(&mut object["spec"]),
        "statefulsets" => stateful_set(&mut object["spec"]),
        _ => {}
    }
    if let Some(spec) = object.pointer_mut("/spec/template/spec") {
        pod(spec);
    }
}

fn pod(spec: &mut Value) {
    fill(spec, json!({"restartPolicy": "Always", "terminationGracePeriodSeconds": 30}));
    each(spec, "containers", |container| each(container, "ports", |port| fill(port, json!({"protocol": "TCP"}))));
}

fn deployment(spec: &mut Value) {
    fill(spec, json!({"replicas": 1, "revisionHistoryLimit": 10, "progressDeadlineSeconds": 600}));
    if spec["strategy"]["type"] != "Recreate" {
        let bounds = json!({"maxSurge": "25%", "maxUnavailable": "25%"});
        fill(&mut spec["strategy"], json!({"type": "RollingUpdate", "rollingUpdate": bounds}));
    }
}

fn stateful_set(spec: &mut Value) {
    let retention = json!({"whenDeleted": "Retain", "whenScaled": "Retain"});
    fill(spec, json!({"replicas": 1, "revisionHistoryLimit": 10, "podManagementPolicy": "OrderedReady"}));
    fill(spec, json!({"persistentVolumeClaimRetentionPolicy": retention}));
    let strategy = &mut spec["updateStrategy"];
    if strategy["type"].is_null() || !strategy["rollingUpdate"].is_null() {
        fill(strategy, json!({"type": "RollingUpdate", "rollingUpdate": {"partition": 0}}));
    }
}

fn job(job: &mut Value) {
    let spec = &mut job["spec"];
    if spec["parallelism"].is_null() {
        fill(spec, json!({"completions": 1, "parallelism": 1}));
    }
    let backoff_limit = if spec["backoffLimitPerIndex"].is_null() { 6 } else { i32::MAX };
    let replacement = if spec["podFailurePolicy"].is_null() { "TerminatingOrFailed" } else { "Failed" };
    fill(spec, json!({"backoffLimit": backoff_limit, "podReplacementPolicy": replacement}));
    fill(spec, json!({"completionMode": "NonIndexed", "manualSelector": false, "suspend": false}));
    let labels = spec.pointer("/template/metadata/labels").cloned();
    if let Some(labels) = labels.filter(|_| job["metadata"]["labels"].is_null()) {
        job["metadata"]["labels"] = labels;
    }
}

fn service(spec: &mut Value) {
    fill(spec, json!({"type": "ClusterIP", "sessionAffinity": "None"}));
    each(spec, "ports", |port| {
        let defaults = json!({"protocol": "TCP", "targetPort": port.get("port")});
        fill(port, defaults);
    });
}

/// Drops what Go's types cannot tell from nothing, so that to write it changes nothing.
pub(crate) fn prune(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(prune),
        Value::Object(fields) => fields.retain(|name, value| {
            // A ControllerRevision's data has no type.
            if name != "data" {
                prune(value);
            }
            match value {
                Value::Null => false,
                Value::Array(items) => !items.is_empty(),
                Value::Object(map) => !map.is_empty() || !matches!(name.as_str(), "labels" | "annotations" | "data"),
                _ => true,
            }
        }),
        _ => {}
    }
}

/// Adds whatever `target` lacks.
fn fill(target: &mut Value, defaults: Value) {
    match (target, defaults) {
        (Value::Object(target), Value::Object(defaults)) => {
            for (name, default) in defaults {
                fill(target.entry(name).or_insert(Value::Null), default);
            }
        }
        (target @ Value::Null, default) => *target = default,
        _ => {}
    }
}

fn each(parent: &mut Value, list: &str, edit: impl FnMut(&mut Value)) {
    parent.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten().for_each(edit);
}
