//! Reads the few fields of stored objects that the simulation needs.

use std::sync::Arc;

use serde_json::Value;
use shoal_api::PLAN_KEY;
use shoal_apiserver::{ApiServer, Commit, Object};
use shoal_sharding::{Class, Identity, Layout, OwnerIdentity, Plan, Slot};

use crate::cluster::FLEET_NAMESPACE;

pub const SLOT_LABEL: &str = "shoal.dev/slot";

/// The resources whose objects get the slot label when shoal creates them.
pub const LABELLED: [&str; 4] = ["pods", "replicasets", "controllerrevisions", "jobs"];

pub const PLAN: &str = "shoal-plan";

/// The object that was written, as it now is or last was.
pub fn subject(commit: &Commit) -> &Arc<Object> {
    commit.after.as_ref().or(commit.before.as_ref()).expect("a write has an object")
}

pub fn stored_plan(server: &ApiServer) -> Option<Plan> {
    Plan::decode(server.get("leases", FLEET_NAMESPACE, PLAN)?["metadata"]["annotations"][PLAN_KEY].as_str()?).ok()
}

/// The path of a resource's objects in a namespace.
pub fn collection(resource: &str, namespace: &str) -> String {
    let api = match resource {
        "deployments" | "replicasets" | "statefulsets" | "controllerrevisions" => "apis/apps/v1",
        "jobs" => "apis/batch/v1",
        "leases" => "apis/coordination.k8s.io/v1",
        _ => "api/v1",
    };
    format!("/{api}/namespaces/{namespace}/{resource}")
}

pub fn path(resource: &str, object: &Object) -> String {
    format!("{}/{}", collection(resource, object.namespace()), object.name())
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn count(value: &Value) -> usize {
    value.as_u64().unwrap_or_default() as usize
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn owners(object: &Object) -> &[Value] {
    items(&object["metadata"]["ownerReferences"])
}

pub fn controller(object: &Object) -> Option<&Value> {
    owners(object).iter().find(|owner| owner["controller"] == true)
}

/// The stored object that a reference from `namespace` names.
pub fn find_owner(server: &ApiServer, namespace: &str, reference: &Value) -> Option<Arc<Object>> {
    let resource = format!("{}s", text(&reference["kind"]).to_lowercase());
    server.get(&resource, namespace, text(&reference["name"])).filter(|owner| owner.uid() == reference["uid"])
}

/// The image of a pod, or of a workload's template.
pub fn image(object: &Object) -> &str {
    let spec = &object["spec"];
    text(&spec.get("template").map_or(spec, |template| &template["spec"])["containers"][0]["image"])
}

pub fn phase(pod: &Object) -> &str {
    text(&pod["status"]["phase"])
}

/// Whether a pod counts towards its controller's replicas.
pub fn is_active(pod: &Object) -> bool {
    !pod.is_terminating() && !["Succeeded", "Failed"].contains(&phase(pod))
}

/// The class of an object, or of the owner that a reference names.
pub fn class(typed: &Value) -> Class {
    Class::of(text(&typed["apiVersion"]).split_once('/').unwrap_or_default().0, text(&typed["kind"]))
}

pub fn slot(object: &Object, layout: &Layout) -> Slot {
    let owners = owners(object).iter().map(|owner| OwnerIdentity {
        class: class(owner),
        name: text(&owner["name"]),
        controller: owner["controller"] == true,
    });
    layout.locate(Identity { class: class(object), namespace: object.namespace(), name: object.name(), owners }).slot
}
