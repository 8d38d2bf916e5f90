//! The controllers that keep pods running, and what they share.

mod claim;
pub(crate) mod daemonset;
pub(crate) mod deployment;
mod history;
mod holds;
mod new_pod;
mod pod_control;
pub(crate) mod replicaset;
pub(crate) mod statefulset;
mod templates;
#[cfg(test)]
mod testing;

use shoal_runtime::{Resource, Selector};

/// An object that controls the children that its selector matches.
trait Workload: Resource {
    fn selector(&self) -> &Selector;
}
