//! The objects of one namespace at one moment, and the ways in which the proofs read them.

use std::sync::Arc;

use serde_json::Value;
use shoal_testbed::fixtures::Json;

/// The label by which a fleet indexes objects.
pub const SLOT_LABEL: &str = "shoal.dev/slot";

/// What a namespace holds, with the Namespace and any Node of the same name.
#[derive(Clone, Debug, Default)]
pub struct View(pub(crate) Vec<Arc<Value>>);

impl View {
    /// Every object.
    pub fn objects(&self) -> impl Iterator<Item = &Value> {
        self.0.iter().map(|object| &**object)
    }

    /// The objects of one kind, such as `ReplicaSet`.
    pub fn all<'a>(&'a self, kind: &'a str) -> impl Iterator<Item = &'a Value> {
        self.objects().filter(move |object| object["kind"] == kind)
    }

    /// One object, or `null`.
    pub fn get<'a>(&'a self, kind: &'a str, name: &str) -> &'a Value {
        self.all(kind).find(|object| object.name() == name).unwrap_or(&Value::Null)
    }

    /// The objects of one kind that `owner` controls.
    pub(crate) fn owned<'a>(&'a self, kind: &'a str, owner: &'a Value) -> impl Iterator<Item = &'a Value> {
        self.all(kind).filter(|object| controller(object) == Some(owner.uid()))
    }

    pub(crate) fn by_uid(&self, uid: &str) -> Option<&Value> {
        self.objects().find(|object| object.uid() == uid)
    }
}

pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// The API leaves out a count of zero.
pub(crate) fn count(value: &Value) -> usize {
    value.as_u64().unwrap_or_default() as usize
}

pub(crate) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The UID of an object's controller.
pub(crate) fn controller(object: &Value) -> Option<&str> {
    let owners = items(&object["metadata"]["ownerReferences"]);
    owners.iter().find(|owner| owner["controller"] == true).map(|owner| text(&owner["uid"]))
}

/// Understands both forms of selector, but no expressions.
pub(crate) fn selects(selector: &Value, object: &Value) -> bool {
    let wanted = selector.get("matchLabels").unwrap_or(selector).as_object();
    wanted.is_some_and(|wanted| wanted.iter().all(|(key, value)| object["metadata"]["labels"][key] == *value))
}

/// The first image of a pod, a workload or a revision. The proofs give each version of a template its own.
pub(crate) fn image(object: &Value) -> &str {
    let specs = [&object["spec"], &object["spec"]["template"]["spec"], &object["data"]["spec"]["template"]["spec"]];
    specs.iter().find_map(|spec| spec["containers"][0]["image"].as_str()).unwrap_or_default()
}

pub(crate) fn holds(object: &Value, condition: &str) -> bool {
    object.condition(condition)["status"] == "True"
}

pub(crate) fn is_running(pod: &Value) -> bool {
    pod["status"]["phase"] == "Running"
}

pub(crate) fn has_ended(pod: &Value) -> bool {
    matches!(text(&pod["status"]["phase"]), "Succeeded" | "Failed")
}
