//! Which pods go when a set has too many. The order is that of stock's `ActivePodsWithRanks`.

use std::{cmp::Reverse, sync::Arc};

use jiff::Timestamp;
use shoal_runtime::kinds::{Container, Phase, Pod};
use shoal_seams::HashMap;

const DELETION_COST: &str = "controller.kubernetes.io/pod-deletion-cost";

/// The `count` pods whose loss matters least. `relatives` are all the active pods of the same application.
pub(super) fn choose(pods: &[Arc<Pod>], relatives: &[Arc<Pod>], count: usize, now: Timestamp) -> Vec<Arc<Pod>> {
    let mut crowds = HashMap::<&str, usize>::default();
    for relative in relatives {
        *crowds.entry(&relative.node_name).or_default() += 1;
    }
    let mut pods: Vec<_> = pods.iter().collect();
    pods.sort_by_cached_key(|pod| worth(pod, crowds.get(pod.node_name.as_str()).copied().unwrap_or(0), now));
    pods.into_iter().take(count).cloned().collect()
}

/// The pod with the lowest value is deleted first.
fn worth(pod: &Pod, crowd: usize, now: Timestamp) -> impl Ord + use<> {
    let progress = match pod.phase {
        Phase::Running => 2,
        Phase::Unknown => 1,
        Phase::Pending | Phase::Succeeded | Phase::Failed => 0,
    };
    let cost: i32 = pod.meta.annotations.get(DELETION_COST).and_then(|cost| cost.parse().ok()).unwrap_or(0);
    (
        !pod.node_name.is_empty(),
        progress,
        pod.is_ready(),
        cost,
        Reverse(crowd),
        rough_age(pod.ready_condition().and_then(|ready| ready.since), now),
        Reverse((most_restarts(pod.containers.iter()), most_restarts(pod.sidecars()))),
        rough_age(pod.meta.creation_timestamp, now),
        pod.meta.uid.clone(),
    )
}

/// Ages within a factor of two count as equal, and the random UID decides. Always taking the very newest would keep
/// undoing a spread over zones.
fn rough_age(since: Option<Timestamp>, now: Timestamp) -> Option<u32> {
    now.duration_since(since?).as_nanos().checked_ilog2()
}

fn most_restarts<'a>(containers: impl Iterator<Item = &'a Container>) -> i32 {
    containers.map(|container| container.restart_count).max().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use shoal_runtime::{Condition, Truth};

    use super::*;

    const NOW: i64 = 1_000_000;

    fn ago(seconds: i64) -> Option<Timestamp> {
        Timestamp::from_second(NOW - seconds).ok()
    }

    #[test]
    fn each_rule_outweighs_those_after_it() {
        let flaws: [fn(&mut Pod); 10] = [
            |pod| pod.node_name = "".into(),
            |pod| pod.phase = Phase::Pending,
            |pod| pod.phase = Phase::Unknown,
            |pod| pod.conditions.clear(),
            |pod| pod.meta.annotations = [(DELETION_COST, "-1")].into(),
            |pod| pod.node_name = "crowded".into(),
            |pod| pod.conditions[0].since = ago(10),
            |pod| pod.containers.push(Container { restart_count: 1, ..Container::default() }),
            |pod| pod.meta.creation_timestamp = ago(2000),
            |_| {},
        ];
        let pods = flaws.map(|flaw| {
            let ready = Condition { name: "Ready".into(), status: Truth::True, since: ago(1000), ..<_>::default() };
            let mut pod =
                Pod { node_name: "a".into(), phase: Phase::Running, conditions: vec![ready], ..<_>::default() };
            pod.meta.creation_timestamp = ago(10_000);
            flaw(&mut pod);
            Arc::new(pod)
        });
        let backwards: Vec<_> = pods.iter().rev().cloned().collect();
        assert_eq!(choose(&backwards, &pods[5..6], 9, ago(0).unwrap()), pods[..9]);
    }

    #[test]
    fn similar_ages_are_equal() {
        let age = |seconds| rough_age(ago(seconds), ago(0).unwrap());
        assert!(age(-5) < age(1) && age(1) < age(600) && age(600) == age(1000));
    }
}
