//! Removes the pods that nobody else will: those that no kubelet will terminate, and finished ones beyond a threshold.

mod abandoned;
mod threshold;

use shoal_runtime::{Deletion, Meta, Registration};

use crate::Settings;

const ACCOUNT: &str = "pod-garbage-collector";

/// No kubelet will confirm these deletions.
const AT_ONCE: Deletion = Deletion { propagation: None, grace_seconds: Some(0), only_if_unchanged: false };

pub(crate) fn register(settings: &Settings) -> Registration {
    match usize::try_from(settings.lifecycle.terminated_pod_gc_threshold) {
        Ok(limit @ 1..) => abandoned::register().and(threshold::register(limit)),
        _ => abandoned::register(),
    }
}

/// Whether only finalizers keep a pod, so that another deletion would change nothing.
fn awaits_only_finalizers(meta: &Meta) -> bool {
    meta.deletion_grace_period_seconds == Some(0) && !meta.finalizers.is_empty()
}
