//! The taints that mirror a Node's conditions and its cordon. All other taints belong to others.

use jiff::Timestamp;
use shoal_runtime::{
    Text, Truth,
    kinds::{Node, Taint},
};

use crate::nodes::eviction::is_for_failure;

const NO_SCHEDULE: &str = "NoSchedule";

enum Cause {
    Condition(&'static str, Truth),
    Cordon,
}

const NO_SCHEDULE_TAINTS: [(&str, Cause); 7] = [
    (Taint::NOT_READY, Cause::Condition("Ready", Truth::False)),
    (Taint::UNREACHABLE, Cause::Condition("Ready", Truth::Unknown)),
    ("node.kubernetes.io/memory-pressure", Cause::Condition("MemoryPressure", Truth::True)),
    ("node.kubernetes.io/disk-pressure", Cause::Condition("DiskPressure", Truth::True)),
    ("node.kubernetes.io/pid-pressure", Cause::Condition("PIDPressure", Truth::True)),
    ("node.kubernetes.io/network-unavailable", Cause::Condition("NetworkUnavailable", Truth::True)),
    ("node.kubernetes.io/unschedulable", Cause::Cordon),
];

impl Cause {
    fn holds(&self, node: &Node) -> bool {
        match *self {
            Self::Condition(name, status) => node.condition(name).is_some_and(|it| it.status == status),
            Self::Cordon => node.unschedulable,
        }
    }
}

/// All the taints that `node` should have, if they differ from those that it has. This never starts an eviction.
pub(super) fn corrected(node: &Node, now: Timestamp) -> Option<Vec<Taint>> {
    let mut taints = node.taints.clone();
    for (key, cause) in &NO_SCHEDULE_TAINTS {
        let is_it = |taint: &Taint| taint.key == *key && taint.effect == NO_SCHEDULE;
        match (taints.iter().any(is_it), cause.holds(node)) {
            (true, false) => taints.retain(|taint| !is_it(taint)),
            (false, true) => taints.push(taint(key, NO_SCHEDULE, Some(now))),
            _ => {}
        }
    }
    let wanted = eviction_key(node);
    let is_outdated = |taint: &Taint| is_for_failure(taint) && Some(taint.key.as_str()) != wanted;
    if let Some(outdated) = node.taints.iter().find(|taint| is_outdated(taint)) {
        taints.retain(|taint| !is_outdated(taint));
        if let Some(key) = wanted.filter(|_| !taints.iter().any(is_for_failure)) {
            // Tolerations count from this date, and the node has not recovered since.
            taints.push(taint(key, Taint::NO_EXECUTE, outdated.time_added));
        }
    }
    (taints != node.taints).then_some(taints)
}

/// Whether `node` has failed, and has no `NoExecute` taint yet. Its `NoSchedule` taint comes first, as the two writes
/// would conflict.
pub(super) fn awaits_eviction(node: &Node) -> bool {
    eviction_key(node).is_some_and(|key| node.taints.iter().any(|taint| taint.key == key))
        && !node.taints.iter().any(is_for_failure)
}

/// The taints of a Node that [awaits eviction](awaits_eviction), with the one that starts it.
pub(super) fn with_eviction(node: &Node, now: Timestamp) -> Vec<Taint> {
    let added = eviction_key(node).map(|key| taint(key, Taint::NO_EXECUTE, Some(now)));
    node.taints.iter().cloned().chain(added).collect()
}

/// The taints of `node` less any that this controller evicts by, if it has one.
pub(super) fn without_eviction(node: &Node) -> Option<Vec<Taint>> {
    let others = || node.taints.iter().filter(|taint| !is_for_failure(taint)).cloned().collect();
    node.taints.iter().any(is_for_failure).then(others)
}

fn eviction_key(node: &Node) -> Option<&'static str> {
    match node.condition("Ready")?.status {
        Truth::True => None,
        Truth::False => Some(Taint::NOT_READY),
        Truth::Unknown => Some(Taint::UNREACHABLE),
    }
}

fn taint(key: &'static str, effect: &'static str, time_added: Option<Timestamp>) -> Taint {
    Taint { key: Text::new_static(key), effect: Text::new_static(effect), time_added, ..Taint::default() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nodes::testing::{node, second, taint};

    #[test]
    fn our_taints_follow_readiness_and_an_eviction_keeps_its_date() {
        let foreign = taint("node.kubernetes.io/out-of-service", "NoExecute", None);
        let mut taints = vec![
            taint(Taint::NOT_READY, NO_SCHEDULE, Some(1)),
            taint(Taint::NOT_READY, "NoExecute", Some(2)),
            foreign.clone(),
        ];
        taints = corrected(&Node { taints, ..node("a", Truth::Unknown) }, second(9)).unwrap();
        let unreachable = |effect, added| taint(Taint::UNREACHABLE, effect, Some(added));
        assert_eq!(taints, [foreign.clone(), unreachable(NO_SCHEDULE, 9), unreachable("NoExecute", 2)]);
        assert_eq!(corrected(&Node { taints: taints.clone(), ..node("a", Truth::Unknown) }, second(10)), None);
        assert_eq!(corrected(&Node { taints, ..node("a", Truth::True) }, second(10)), Some(vec![foreign]));
    }

    #[test]
    fn a_correction_starts_no_eviction() {
        let mut node = node("a", Truth::False);
        node.taints = corrected(&node, second(1)).unwrap();
        assert!(awaits_eviction(&node) && without_eviction(&node).is_none());
        let before = node.taints.clone();
        node.taints = with_eviction(&node, second(2));
        assert!(!awaits_eviction(&node) && corrected(&node, second(3)).is_none());
        assert_eq!(without_eviction(&node), Some(before));
    }
}
