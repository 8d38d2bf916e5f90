//! The controllers that keep pods running, and what they share.

mod claim;
pub(crate) mod daemonset;
mod history;
mod new_pod;
mod pod_control;
pub(crate) mod statefulset;
#[cfg(test)]
mod testing;

use shoal_runtime::{Resource, Selector};

/// An object that controls the children that its selector matches.
trait Workload: Resource {
    fn selector(&self) -> &Selector;
}
