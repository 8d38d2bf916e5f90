//! The controllers that keep pods running, and what they share.

mod controller_ref;
pub(crate) mod cronjob;
pub(crate) mod daemonset;
pub(crate) mod deployment;
mod history;
mod holds;
pub(crate) mod job;
mod new_pod;
mod pod_control;
pub(crate) mod pod_group_protection;
mod replacement;
pub(crate) mod replicaset;
pub(crate) mod statefulset;
mod templates;
#[cfg(test)]
mod testing;
pub(crate) mod ttl_after_finished;

use shoal_runtime::{Resource, Selector, Text, kinds::Pod};

/// An object that controls the children that its selector matches.
trait Workload: Resource {
    /// Goes on a child that it adopts, and comes off one that it releases, in the same write.
    const CHILD_FINALIZER: Option<&'static str> = None;

    fn selector(&self) -> &Selector;

    /// Whether a new pod has come through admission with all that the workload needs besides its labels.
    fn can_use(&self, _pod: &Pod) -> bool {
        true
    }

    /// What a pod shares with its replacement, such as a name or a node. It is `None` for a workload that has a
    /// back-off of its own.
    fn place_of(_pod: &Pod) -> Option<Text> {
        None
    }
}
