//! How much of the cluster's CPU each zone has, and so how many of a Service's endpoints it should get.

use std::{collections::BTreeMap, sync::Arc};

use shoal_runtime::{
    Text,
    kinds::{Node, Quantity},
};

const ZONE_LABEL: &str = "topology.kubernetes.io/zone";

/// Nodes with these labels are taken to send no traffic.
const CONTROL_PLANE_LABELS: [&str; 2] = ["node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master"];

/// Stock gives no hints if they would load an endpoint by more than a fifth above the average.
const TOLERATED_OVERLOAD: f64 = 0.2;

pub(super) fn zone_of(node: &Node) -> Option<&str> {
    node.meta.labels.get(ZONE_LABEL).filter(|zone| !zone.is_empty())
}

/// A node's zone and CPU, if it counts towards [`Capacity`].
pub(super) fn contribution(node: &Node) -> Option<(Option<&str>, &str)> {
    let counts = node.is_ready() && !CONTROL_PLANE_LABELS.iter().any(|label| node.meta.labels.contains(label));
    counts.then(|| (zone_of(node), node.allocatable_cpu.as_str()))
}

/// Each zone's share of the CPU. It is empty if any node that counts does not give both its zone and its CPU.
pub(super) struct Capacity(BTreeMap<Text, f64>);

/// How many endpoints should serve a zone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct ZoneAllocation {
    pub least: usize,
    pub ideal: f64,
    /// With more, some other zone would get less than its minimum.
    pub most: usize,
}

/// Why a Service gets no topology-aware hints, in the words of stock's Events.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum NoHintsReason {
    #[error("Insufficient Node information: allocatable CPU or zone not specified on one or more nodes")]
    NodeInformation,
    #[error("Insufficient number of endpoints ({endpoints} endpoints, {zones} zones)")]
    TooFewEndpoints { endpoints: usize, zones: usize },
    #[error(
        "Unable to allocate minimum required endpoints to each zone without exceeding overload threshold \
         ({endpoints} endpoints, {zones} zones)"
    )]
    Overload { endpoints: usize, zones: usize },
    #[error("One or more endpoints do not have a zone specified")]
    EndpointWithoutZone,
}

impl Capacity {
    pub fn of(nodes: &[Arc<Node>]) -> Self {
        let mut millicores: BTreeMap<&str, f64> = BTreeMap::new();
        for (zone, cpu) in nodes.iter().filter_map(|node| contribution(node)) {
            let cpu = cpu.parse::<Quantity>().ok().map(|cpu| cpu.milli()).filter(|&cpu| cpu > 0);
            let Some((zone, cpu)) = zone.zip(cpu) else { return Self(BTreeMap::new()) };
            *millicores.entry(zone).or_default() += cpu as f64;
        }
        let total: f64 = millicores.values().sum();
        Self(millicores.into_iter().map(|(zone, cpu)| (zone.into(), cpu / total)).collect())
    }

    /// Shares out this many ready endpoints.
    pub fn allocations(&self, endpoints: usize) -> Result<BTreeMap<Text, ZoneAllocation>, NoHintsReason> {
        let zones = self.0.len();
        if zones < 2 {
            return Err(NoHintsReason::NodeInformation);
        }
        if endpoints < zones {
            return Err(NoHintsReason::TooFewEndpoints { endpoints, zones });
        }
        // Multiplying by the inverse rounds as stock does, which decides the cases on the threshold.
        let least = |share: f64| (share * endpoints as f64 * (1.0 / (1.0 + TOLERATED_OVERLOAD))).ceil() as usize;
        let spare = endpoints.checked_sub(self.0.values().copied().map(least).sum());
        let spare = spare.ok_or(NoHintsReason::Overload { endpoints, zones })?;
        let allocation = |share: f64| {
            let least = least(share);
            ZoneAllocation { least, ideal: (share * endpoints as f64).max(least as f64), most: least + spare }
        };
        Ok(self.0.iter().map(|(zone, &share)| (zone.clone(), allocation(share))).collect())
    }
}

#[cfg(test)]
pub(super) mod tests {
    use shoal_runtime::{Condition, Truth};

    use super::*;

    fn node(zone: &str, cpu: &str) -> Node {
        let ready = Condition { name: "Ready".into(), status: Truth::True, reason: "".into(), since: None };
        let mut node = Node { allocatable_cpu: cpu.into(), conditions: vec![ready], ..Node::default() };
        node.meta.labels.insert(ZONE_LABEL, zone);
        node
    }

    pub fn capacity(nodes: &[(&str, &str)]) -> Capacity {
        Capacity::of(&nodes.iter().map(|(zone, cpu)| Arc::new(node(zone, cpu))).collect::<Vec<_>>())
    }

    #[test]
    fn quotas_follow_the_cpu() {
        let allocations = capacity(&[("a", "1500m"), ("a", "1.5"), ("b", "1")]).allocations(20).unwrap();
        assert_eq!(allocations["a"], ZoneAllocation { least: 13, ideal: 15.0, most: 15 });
        assert_eq!(allocations["b"], ZoneAllocation { least: 5, ideal: 5.0, most: 7 });
    }

    #[test]
    fn each_obstacle_is_named() {
        let even = capacity(&[("a", "1"), ("b", "1"), ("c", "1")]);
        assert_eq!(even.allocations(2), Err(NoHintsReason::TooFewEndpoints { endpoints: 2, zones: 3 }));
        assert_eq!(even.allocations(4), Err(NoHintsReason::Overload { endpoints: 4, zones: 3 }));
        for last in [("a", "1"), ("", "1"), ("b", ""), ("b", "0")] {
            assert_eq!(capacity(&[("a", "1"), last]).allocations(9), Err(NoHintsReason::NodeInformation));
        }
    }

    #[test]
    fn unready_and_control_plane_nodes_do_not_count() {
        let mut control_plane = node("", "1");
        control_plane.meta.labels.insert(CONTROL_PLANE_LABELS[0], "");
        assert_eq!(contribution(&control_plane), None);
        assert_eq!(contribution(&Node { conditions: vec![], ..node("a", "1") }), None);
    }
}
