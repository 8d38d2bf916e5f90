//! The least that the real server takes.

use serde_json::{Value, json};

pub fn named(name: &str) -> Value {
    json!({"metadata": {"name": name}})
}

pub fn labelled(name: &str, labels: Value) -> Value {
    json!({"metadata": {"name": name, "labels": labels}})
}

pub fn pod(name: &str) -> Value {
    json!({"metadata": {"name": name}, "spec": {"containers": [{"name": "main", "image": "web:1"}]}})
}

/// A Deployment, a ReplicaSet or a StatefulSet.
pub fn workload(name: &str) -> Value {
    let template = json!({"metadata": {"labels": {"app": name}}, "spec": pod(name)["spec"]});
    json!({"metadata": {"name": name}, "spec": {"selector": {"matchLabels": {"app": name}}, "template": template}})
}

pub fn job(name: &str) -> Value {
    let template = json!({"spec": with(pod(name), json!({"spec": {"restartPolicy": "Never"}}))["spec"]});
    json!({"metadata": {"name": name}, "spec": {"template": template}})
}

pub fn owner(name: &str) -> Value {
    json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": name, "uid": name, "controller": true})
}

pub fn finalizers(finalizers: &[&str]) -> Value {
    json!({"metadata": {"finalizers": finalizers}})
}

/// `object` after a merge patch.
pub fn with(mut object: Value, patch: Value) -> Value {
    json_patch::merge(&mut object, &patch);
    object
}
