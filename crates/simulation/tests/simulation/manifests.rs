//! The objects that the user makes.

use serde_json::{Value, json};
use shoal_apiserver::Object;

pub fn object(api_version: &str, kind: &str, name: &str) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}})
}

pub fn containers(version: u8) -> Value {
    json!([{"name": "app", "image": format!("app:{version}")}])
}

/// A workload whose pods have its name as their `app` label.
fn workload(api_version: &str, kind: &str, name: &str, mut spec: Value) -> Value {
    spec["selector"] = json!({"matchLabels": {"app": name}});
    spec["template"]["metadata"] = json!({"labels": {"app": name}});
    spec["template"]["spec"]["containers"] = containers(1);
    let mut workload = object(api_version, kind, name);
    workload["spec"] = spec;
    workload
}

pub fn deployment(name: &str, replicas: usize) -> Value {
    let strategy = json!({"type": "RollingUpdate", "rollingUpdate": {"maxSurge": "25%", "maxUnavailable": "25%"}});
    let spec =
        json!({"replicas": replicas, "strategy": strategy, "revisionHistoryLimit": 1, "progressDeadlineSeconds": 600});
    workload("apps/v1", "Deployment", name, spec)
}

pub fn stateful_set(name: &str, replicas: usize, policy: &str) -> Value {
    let strategy = json!({"type": "RollingUpdate", "rollingUpdate": {"partition": 0}});
    let spec = json!({
        "replicas": replicas, "podManagementPolicy": policy, "updateStrategy": strategy, "revisionHistoryLimit": 1,
    });
    workload("apps/v1", "StatefulSet", name, spec)
}

pub fn job(name: &str, completions: usize) -> Value {
    let spec = json!({
        "completions": completions, "parallelism": 2, "backoffLimit": 100, "manualSelector": true,
        "template": {"spec": {"restartPolicy": "Never"}},
    });
    workload("batch/v1", "Job", name, spec)
}

/// It selects the pods of the workload with its name.
pub fn service(name: &str) -> Value {
    let mut service = object("v1", "Service", name);
    service["spec"] = json!({
        "selector": {"app": name}, "ports": [{"port": 80, "targetPort": 80, "protocol": "TCP"}],
        "clusterIP": "None", "clusterIPs": ["None"], "ipFamilies": ["IPv4"],
    });
    service
}

/// A pod with no controller.
pub fn pod(name: &str) -> Value {
    let mut pod = object("v1", "Pod", name);
    pod["spec"] = json!({"containers": containers(1)});
    pod
}

/// The owner is not its controller.
pub fn owned_by(owner: &Object, mut dependent: Value) -> Value {
    dependent["metadata"]["ownerReferences"] = json!([{
        "apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": owner.name(), "uid": owner.uid(),
        "blockOwnerDeletion": true,
    }]);
    dependent
}
