//! What the controllers share that act on single pods, whoever owns them.

use jiff::Timestamp;
use serde_json::{Value, json};
use shoal_runtime::{
    Change, Condition, Key, ObjectKey, Resource, Truth,
    kinds::{Pod, resource_claim::GroupSharing},
};
use shoal_sharding::{Layout, Shard, Slot};

use crate::settings::{Features, Gate};

/// A key that names its own slot, which for a pod does not follow from its name.
#[derive(Clone, PartialEq, Eq, Hash, derive_more::Display)]
#[display("{object}")]
pub(crate) struct SlotKey {
    pub object: ObjectKey,
    pub slot: Slot,
}

impl SlotKey {
    pub fn of_pod(pod: &Pod, layout: &Layout) -> Self {
        Self { object: pod.meta.key(), slot: slot_of(pod, layout) }
    }

    /// A key in the home slot of its namespace.
    pub fn at_home(object: ObjectKey) -> Self {
        Self { slot: Slot::home(&object.namespace), object }
    }
}

impl Key for SlotKey {
    fn object(&self) -> &ObjectKey {
        &self.object
    }

    fn shard(&self) -> Option<Shard> {
        Some(self.slot.into())
    }
}

pub(crate) fn slot_of(pod: &Pod, layout: &Layout) -> Slot {
    pod.meta.locate(Pod::KIND, layout).slot
}

/// Whether a change has moved a pod to another slot, which then has to look at it afresh.
pub(crate) fn has_moved(change: Change<&Pod>, layout: &Layout) -> bool {
    matches!(change, Change::Updated { old, new }
        if old.meta.owner_references != new.meta.owner_references && slot_of(old, layout) != slot_of(new, layout))
}

/// The condition that says that the pod is being ended through no fault of its own, if it holds.
pub(crate) fn disruption(pod: &Pod) -> Option<&Condition> {
    pod.condition("DisruptionTarget").filter(|condition| condition.status == Truth::True)
}

/// That condition, as an item of a strategic patch.
pub(crate) fn disruption_target(pod: &Pod, reason: &str, message: &str, now: Timestamp) -> Value {
    json!({
        "type": "DisruptionTarget",
        "status": "True",
        "reason": reason,
        "message": message,
        "observedGeneration": pod.meta.generation,
        "lastTransitionTime": disruption(pod).and_then(|condition| condition.since).unwrap_or(now),
    })
}

impl From<Features> for GroupSharing {
    fn from(features: Features) -> Self {
        if features.has(Gate::DRAWorkloadResourceClaims) { Self::On } else { Self::Off }
    }
}
