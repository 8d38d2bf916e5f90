//! How long each Node has been silent, by this worker's own clock. A kubelet's times are only compared for equality.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};
use shoal_runtime::{
    Decode, DecodeError, Meta, Object, ObjectKey, Payload, Resource, Truth, Version, Wire,
    kinds::{Lease, Node},
};
use shoal_seams::Instant;

/// The conditions that only a kubelet reports.
const REPORTED: [&str; 4] = ["Ready", "MemoryPressure", "DiskPressure", "PIDPressure"];

/// A Node's Lease. Only the worker that holds the role watches these.
#[derive(Resource)]
#[resource(kind = Lease::KIND, field_selector = "metadata.namespace=kube-node-lease")]
pub(super) struct Heartbeat(Lease);

impl Heartbeat {
    pub fn key(node: &Node) -> ObjectKey {
        ObjectKey::new("kube-node-lease", node.meta.name.clone())
    }
}

impl Object for Heartbeat {
    fn meta(&self) -> &Meta {
        &self.0.meta
    }
}

impl Decode for Heartbeat {
    const WIRE: Wire = Lease::WIRE;

    fn decode(payload: &Payload) -> Result<Self, DecodeError> {
        Lease::decode(payload).map(Self)
    }
}

/// The last heartbeats of one Node, like stock's `nodeHealthData`.
pub(super) struct NodeHealth {
    /// The heartbeat in its `Ready` condition, if it has that.
    report: Option<Option<Timestamp>>,
    renewal: Option<Timestamp>,
    lease_version: Version,
    first_seen: Instant,
    /// When either heartbeat was last seen to change.
    heard: Option<Instant>,
}

impl NodeHealth {
    /// A Node's silence starts now, as nobody can tell how old its heartbeats are.
    pub fn new(node: &Node, lease: Option<&Heartbeat>, now: Instant) -> Self {
        let mut node_health =
            Self { report: None, renewal: None, lease_version: Version::NONE, first_seen: now, heard: None };
        node_health.listen(node, lease, now);
        Self { heard: None, ..node_health }
    }

    pub fn listen(&mut self, node: &Node, lease: Option<&Heartbeat>, now: Instant) {
        let before = (self.report, self.renewal);
        self.report = node.condition("Ready").map(|_| node.heartbeat);
        // After a live read, the cache may show an older Lease.
        if let Some(Heartbeat(lease)) = lease.filter(|lease| lease.meta().resource_version > self.lease_version) {
            (self.renewal, self.lease_version) = (lease.renew_time, lease.meta.resource_version);
        }
        if before != (self.report, self.renewal) {
            self.heard = Some(now);
        }
    }

    pub fn silence(&self, now: Instant) -> Duration {
        now - self.heard.unwrap_or(self.first_seen)
    }

    /// Whether a heartbeat has come, and no longer than `window` ago.
    pub fn was_heard_within(&self, window: Duration, now: Instant) -> bool {
        self.heard.is_some_and(|heard| now - heard <= window)
    }
}

pub(super) fn is_unknown(node: &Node) -> bool {
    node.condition("Ready").is_some_and(|ready| ready.status == Truth::Unknown)
}

/// The strategic patch that makes all of a kubelet's conditions `Unknown`.
pub(super) fn unknown_status(node: &Node, now: Timestamp) -> Value {
    let change = |name: &str| match node.condition(name) {
        Some(condition) if condition.status == Truth::Unknown => None,
        Some(_) => Some(json!({
            "type": name,
            "status": "Unknown",
            "reason": "NodeStatusUnknown",
            "message": "Kubelet stopped posting node status.",
            "lastTransitionTime": now,
        })),
        None => Some(json!({
            "type": name,
            "status": "Unknown",
            "reason": "NodeStatusNeverUpdated",
            "message": "Kubelet never posted node status.",
            "lastHeartbeatTime": node.meta.creation_timestamp,
            "lastTransitionTime": now,
        })),
    };
    // Scripts take the last condition for `Ready`, so the order must stay.
    let missing = REPORTED.into_iter().filter(|name| node.condition(name).is_none());
    let names: Vec<_> = node.conditions.iter().map(|condition| condition.name.as_str()).chain(missing).collect();
    let order: Vec<_> = names.iter().map(|name| json!({"type": name})).collect();
    let changes: Vec<_> = names.into_iter().filter(|name| REPORTED.contains(name)).filter_map(change).collect();
    json!({"status": {"$setElementOrder/conditions": order, "conditions": changes}})
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nodes::testing::{node, second};

    fn lease(version: u64, renewed: i64) -> Heartbeat {
        let meta = Meta { resource_version: Version(version), ..Meta::default() };
        Heartbeat(Lease { meta, renew_time: Some(second(renewed)) })
    }

    #[test]
    fn only_a_changed_heartbeat_ends_a_silence() {
        let (start, mut node) = (Instant::now(), node("a", Truth::True));
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut node_health = NodeHealth::new(&node, Some(&lease(1, 500)), start);
        assert!(!node_health.was_heard_within(Duration::MAX, start));

        let mut silence_at = |seconds, node: &Node, lease: Option<Heartbeat>| {
            node_health.listen(node, lease.as_ref(), at(seconds));
            node_health.silence(at(seconds)).as_secs()
        };
        assert_eq!(silence_at(10, &node, Some(lease(2, 500))), 10, "an edit that renews nothing");
        assert_eq!(silence_at(20, &node, Some(lease(4, 400))), 0, "a kubelet whose clock went back");
        assert_eq!(silence_at(30, &node, Some(lease(3, 510))), 10, "a cache behind a live read");
        assert_eq!(silence_at(40, &node, None), 20, "a deleted Lease");
        node.heartbeat = Some(second(7));
        assert_eq!(silence_at(50, &node, None), 0, "a status");
    }
}
