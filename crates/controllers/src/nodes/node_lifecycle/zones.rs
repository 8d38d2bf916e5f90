//! How fast each zone's failed Nodes may be emptied. When many fail together the fault is likely to lie between them
//! and the control plane, and evicting would only take down pods that still serve.

use std::{
    collections::BTreeMap,
    sync::{Arc, LazyLock},
    time::Duration,
};

use shoal_runtime::{
    kinds::Node,
    metrics::{
        HistogramVec, IntCounterVec, IntGaugeVec, {self},
    },
};

use super::taints;
use crate::settings::NodeSettings;

/// A Node with this label says nothing about the health of its zone.
const EXCLUSION_LABEL: &str = "node.kubernetes.io/exclude-disruption";

/// No fewer failures make a zone unhealthy, however small it is.
const MIN_FOR_DISRUPTION: usize = 3;

static SIZE: LazyLock<IntGaugeVec> =
    LazyLock::new(|| metrics::gauges("node_collector_zone_size", "Nodes in a zone.", &["zone"]));
static UNHEALTHY: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    metrics::gauges("node_collector_unhealthy_nodes_in_zone", "Nodes in a zone that are not ready.", &["zone"])
});
static HEALTH: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    metrics::gauges("node_collector_zone_health", "The percentage of a zone's Nodes that are ready.", &["zone"])
});
pub(super) static EVICTIONS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    metrics::counters("node_collector_evictions_total", "[STABLE] Failed Nodes given a NoExecute taint.", &["zone"])
});
pub(super) static ROUNDS: LazyLock<HistogramVec> = LazyLock::new(|| {
    let (help, buckets) =
        ("How long a look at every Node takes.", [0.01, 0.04, 0.16, 0.64, 2.56, 10.24, 40.96, 163.84]);
    metrics::histograms("node_collector_update_all_nodes_health_duration_seconds", help, &[], &buckets)
});

/// A Node's region and zone, as stock's metrics spell them.
fn zone_of(node: &Node) -> String {
    let label = |beta, stable| node.meta.labels.get(beta).or(node.meta.labels.get(stable)).unwrap_or_default();
    let region = label("failure-domain.beta.kubernetes.io/region", "topology.kubernetes.io/region");
    let zone = label("failure-domain.beta.kubernetes.io/zone", "topology.kubernetes.io/zone");
    if region.is_empty() && zone.is_empty() { String::new() } else { format!("{region}:\0:{zone}") }
}

#[derive(Default)]
pub(super) struct Zone {
    size: usize,
    ready: usize,
    /// The ready Nodes that have sent a heartbeat lately. The others may be about to be marked.
    heard: usize,
    /// The Nodes that await eviction, those that failed first in front.
    pub waiting: Vec<Arc<Node>>,
}

impl Zone {
    /// Nodes a second, if `healthy` of this zone's are so and some Node in the cluster is.
    fn rate(&self, healthy: usize, settings: &NodeSettings) -> f64 {
        let failed = self.size - healthy;
        let is_disrupted =
            failed >= MIN_FOR_DISRUPTION && failed as f64 / self.size as f64 >= settings.unhealthy_zone_threshold;
        // A zone that has failed whole is taken to be really gone.
        if healthy == 0 || !is_disrupted {
            settings.node_eviction_rate
        } else if self.size > settings.large_cluster_size_threshold {
            settings.secondary_node_eviction_rate
        } else {
            0.0
        }
    }
}

/// How fast a zone's failed Nodes may be tainted for eviction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum EvictionRate {
    /// Too many Nodes have failed.
    Halted,
    /// So many Nodes have missed recent heartbeats that the zone may be about to halt.
    Doubtful,
    /// One Node may be emptied in each such interval.
    Every(Duration),
}

/// Every zone, by name.
pub(super) struct ZoneStates {
    pub zones: BTreeMap<String, Zone>,
    /// All of them as one, less the waiting Nodes.
    cluster: Zone,
}

impl ZoneStates {
    pub fn of(nodes: &[Arc<Node>], was_heard: impl Fn(&Node) -> bool) -> Self {
        let (mut zones, mut cluster) = (BTreeMap::<_, Zone>::new(), Zone::default());
        for node in nodes {
            let zone = zones.entry(zone_of(node)).or_default();
            zone.waiting.extend(taints::awaits_eviction(node).then(|| node.clone()));
            if !node.meta.labels.contains(EXCLUSION_LABEL) {
                let (ready, heard) = (node.is_ready(), was_heard(node));
                for tally in [zone, &mut cluster] {
                    tally.size += 1;
                    tally.ready += usize::from(ready);
                    tally.heard += usize::from(ready && heard);
                }
            }
        }
        let turn = |node: &Arc<Node>| (node.condition("Ready").and_then(|ready| ready.since), node.meta.name.clone());
        zones.values_mut().for_each(|zone| zone.waiting.sort_by_cached_key(turn));
        Self { zones, cluster }
    }

    /// Whether every Node has failed.
    pub fn is_outage(&self) -> bool {
        self.cluster.size > 0 && self.cluster.ready == 0
    }

    /// Stock goes by conditions alone. But Nodes that fall silent together are marked over several seconds, so it
    /// empties the first few before it sees the outage. The slower of that pace and the heartbeats' is taken here.
    pub fn eviction_rate(&self, zone: &Zone, settings: &NodeSettings) -> EvictionRate {
        let interval = |healthy: fn(&Zone) -> usize| {
            let has_life = self.cluster.size == 0 || healthy(&self.cluster) > 0;
            Duration::try_from_secs_f64(zone.rate(healthy(zone), settings).recip()).ok().filter(|_| has_life)
        };
        match (interval(|zone| zone.ready), interval(|zone| zone.heard)) {
            (None, _) => EvictionRate::Halted,
            (_, None) => EvictionRate::Doubtful,
            (Some(by_conditions), Some(by_heartbeats)) => EvictionRate::Every(by_conditions.max(by_heartbeats)),
        }
    }
}

/// The zones whose gauges this worker exports. They are withdrawn when this is dropped, along with the role.
#[derive(Default)]
pub(super) struct Gauges(Vec<String>);

impl Gauges {
    pub fn show(&mut self, zone_states: &ZoneStates) {
        if self.0.iter().ne(zone_states.zones.keys()) {
            withdraw_gauges();
            self.0 = zone_states.zones.keys().cloned().collect();
        }
        for (name, zone) in &zone_states.zones {
            let health = (100 * zone.ready).checked_div(zone.size).unwrap_or(100);
            for (gauges, value) in [(&SIZE, zone.size), (&UNHEALTHY, zone.size - zone.ready), (&HEALTH, health)] {
                gauges.with_label_values(&[name]).set(value as i64);
            }
            EVICTIONS.with_label_values(&[name]).inc_by(0);
        }
    }
}

impl Drop for Gauges {
    fn drop(&mut self) {
        withdraw_gauges();
    }
}

fn withdraw_gauges() {
    [&SIZE, &UNHEALTHY, &HEALTH].into_iter().for_each(|gauges| gauges.reset());
}

#[cfg(test)]
mod tests {
    use shoal_runtime::Truth;

    use super::*;
    use crate::{
        Settings,
        nodes::testing::{node, second},
    };

    const NORMAL: EvictionRate = EvictionRate::Every(Duration::from_secs(10));
    const SLOW: EvictionRate = EvictionRate::Every(Duration::from_secs(100));

    /// A letter for each Node: Ready, Quiet though ready, Failed, or ready and eXcluded.
    fn zone_states(zones: &[&str]) -> ZoneStates {
        let in_zone = |zone: usize, letter: char| {
            let mut node = node(&letter.to_string(), Truth::from(letter != 'F'));
            node.meta.labels.insert("topology.kubernetes.io/zone", zone.to_string());
            if letter == 'X' {
                node.meta.labels.insert(EXCLUSION_LABEL, "");
            }
            Arc::new(node)
        };
        let nodes = zones.iter().enumerate().flat_map(|(zone, nodes)| nodes.chars().map(move |it| in_zone(zone, it)));
        ZoneStates::of(&nodes.collect::<Vec<_>>(), |node| node.meta.name != "Q")
    }

    fn paces(zones: &[&str], flags: &[&str]) -> Vec<EvictionRate> {
        let (zone_states, settings) = (zone_states(zones), Settings::parse(flags.iter().copied()).nodes);
        zone_states.zones.values().map(|zone| zone_states.eviction_rate(zone, &settings)).collect()
    }

    #[test]
    fn an_unhealthy_zone_slows_if_it_is_large_and_halts_if_it_is_small() {
        let large = "F".repeat(29) + &"R".repeat(22);
        assert_eq!(paces(&["FFR", "FFFRRR", "FFFRR", "FFFF"], &[]), [NORMAL, NORMAL, EvictionRate::Halted, NORMAL]);
        assert_eq!(paces(&[&large, &large[..50], &(large.clone() + "RR")], &[]), [SLOW, EvictionRate::Halted, NORMAL]);
        assert_eq!(paces(&[&("F".repeat(11) + &"R".repeat(9))], &[]), [EvictionRate::Halted]);
    }

    #[test]
    fn each_flag_is_honoured() {
        let flags = [
            "--node-eviction-rate=2",
            "--secondary-node-eviction-rate=0.5",
            "--unhealthy-zone-threshold=0.75",
            "--large-cluster-size-threshold=4",
        ];
        let [fast, slow] = [500, 2000].map(|millis| EvictionRate::Every(Duration::from_millis(millis)));
        assert_eq!(paces(&["FFFRR", "FFFR", "FFFFR"], &flags), [fast, EvictionRate::Halted, slow]);
        assert_eq!(paces(&["FR"], &["--node-eviction-rate=0"]), [EvictionRate::Halted]);
    }

    #[test]
    fn everything_halts_when_every_node_that_counts_has_failed() {
        assert!(
            zone_states(&["FF", "FX"]).is_outage()
                && !zone_states(&["FF", "FQ"]).is_outage()
                && !zone_states(&["X"]).is_outage()
        );
        assert_eq!(paces(&["FF", "FX"], &[]), [EvictionRate::Halted; 2]);
        assert_eq!(paces(&["X"], &[]), [NORMAL]);
    }

    #[test]
    fn an_outage_that_is_not_marked_yet_starts_no_eviction() {
        assert_eq!(paces(&["FQQQ", "QQQ"], &[]), [EvictionRate::Doubtful; 2]);
        assert_eq!(paces(&["FQQR", "FQQQ"], &[]), [EvictionRate::Doubtful, NORMAL]);
    }

    #[test]
    fn the_node_that_failed_first_is_emptied_first() {
        let nodes = [("a", 3), ("c", 1), ("b", 1)].map(|(name, since)| {
            let mut node = node(name, Truth::Unknown);
            node.conditions[0].since = Some(second(since));
            node.taints = taints::corrected(&node, second(since)).unwrap();
            Arc::new(node)
        });
        let zone_states = ZoneStates::of(&nodes, |_| true);
        assert!(zone_states.zones[""].waiting.iter().map(|node| &node.meta.name).eq(["b", "c", "a"]));
    }
}
