//! The controllers that say where a Service's traffic goes.

mod backends;
pub(crate) mod endpoints;
pub(crate) mod endpointslice;
pub(crate) mod ip;
pub(crate) mod mirroring;
mod selection;
pub(crate) mod service_cidr;
mod slices;
mod slot_labels;
mod subsets;
#[cfg(test)]
mod testing;

use shoal_runtime::{Context, Priority};

/// When the change happened that a write publishes. kube-proxy measures its lag from this.
const TRIGGER_TIME_ANNOTATION: &str = "endpoints.kubernetes.io/last-change-trigger-time";

/// Additions share the withdrawals' priority. A Service has one reconcile at a time, so an addition at a lower priority
/// would hold up the withdrawal that follows it.
const PRIORITY: Priority = Priority::Urgent;

/// How soon a change to a Service's addresses must be written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Urgency {
    /// Traffic is going to an address that should get none.
    Withdrawal,
    /// No further change is in sight.
    Final,
    /// More pods are starting, but the Service is down until it is written.
    First,
    /// More pods are starting, and will outdate it.
    Interim,
}

impl Urgency {
    fn of(withdraws: bool, more_to_come: bool) -> Self {
        match (withdraws, more_to_come) {
            (true, _) => Self::Withdrawal,
            (false, false) => Self::Final,
            (false, true) => Self::Interim,
        }
    }

    fn ending_an_outage(self, does: bool) -> Self {
        if does && self == Self::Interim { Self::First } else { self }
    }

    /// Whether the write is left to a later reconcile.
    fn defers(self, cx: &Context) -> bool {
        match self {
            Self::Withdrawal | Self::Final => false,
            Self::First => cx.defer_briefly(),
            Self::Interim => cx.defer(),
        }
    }
}
