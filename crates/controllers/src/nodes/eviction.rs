//! The last steps of an eviction for a taint, whether of a Node or of a device.

use std::sync::LazyLock;

use jiff::{SignedDuration, Timestamp};
use serde_json::json;
use shoal_runtime::{
    Context, Deletion, EventType, Patch, Priority, Resource, Result,
    kinds::{Pod, Taint},
    metrics::IntCounterVec,
};

use crate::pods::{disruption, disruption_target};

/// When a toleration of `seconds` runs out. Stored times are cut to whole seconds, which must not shorten it.
pub(super) fn expiry(start: Timestamp, seconds: i64) -> Timestamp {
    match seconds {
        ..=0 => Timestamp::MIN,
        _ => start.checked_add(SignedDuration::from_secs(seconds.saturating_add(1))).unwrap_or(Timestamp::MAX),
    }
}

/// Whether this is one of the two taints by which a failed Node is emptied.
pub(super) fn is_for_failure(taint: &Taint) -> bool {
    taint.evicts() && matches!(taint.key.as_str(), Taint::NOT_READY | Taint::UNREACHABLE)
}

/// Whether an eviction would add nothing. A pod that is going for another reason still gets the condition, by which
/// its Job tells that it was not at fault.
pub(super) fn is_evicted(pod: &Pod) -> bool {
    pod.meta.is_terminating() && disruption(pod).is_some()
}

/// One controller's way of reporting its evictions.
pub(super) struct Evictor {
    pub event_reason: &'static str,
    pub condition_reason: &'static str,
    pub condition_message: &'static str,
    pub deletions: LazyLock<IntCounterVec>,
}

impl Evictor {
    pub fn announce(&self, cx: &Context, pod: &Pod, message: impl Into<String>) {
        cx.event(Pod::KIND, &pod.meta, EventType::Normal, self.event_reason, message);
    }

    /// Marks the pod as disrupted, then deletes it. The first write fails if the pod has changed since it was judged.
    pub async fn evict(&self, cx: &Context, pod: &Pod, announcement: impl Into<String>) -> Result {
        let api = cx.api::<Pod>().with_priority(Priority::Normal);
        let is_marked = disruption(pod).is_some_and(|condition| condition.reason == self.condition_reason);
        if !is_marked {
            let condition = disruption_target(pod, self.condition_reason, self.condition_message, cx.now());
            api.patch_status(&pod.meta, Patch::Strategic(json!({"status": {"conditions": [condition]}}))).await?;
        }
        self.announce(cx, pod, announcement);
        if !pod.meta.is_terminating() {
            api.delete(&pod.meta, Deletion { only_if_unchanged: is_marked, ..Deletion::default() }).await?;
            self.deletions.with_label_values::<&str>(&[]).inc();
        }
        Ok(())
    }
}
