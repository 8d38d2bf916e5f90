//! The `NoSchedule` taints that mirror a Node's conditions and its cordon. All other taints belong to others.

use jiff::Timestamp;
use shoal_runtime::{
    Truth,
    kinds::{Node, Taint},
};

const NO_SCHEDULE: &str = "NoSchedule";

enum Cause {
    Condition(&'static str, Truth),
    Cordon,
}

const TAINTS: [(&str, Cause); 7] = [
    ("node.kubernetes.io/not-ready", Cause::Condition("Ready", Truth::False)),
    ("node.kubernetes.io/unreachable", Cause::Condition("Ready", Truth::Unknown)),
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

/// All the taints that `node` should have, if they differ from those that it has.
pub(super) fn corrected(node: &Node, now: Timestamp) -> Option<Vec<Taint>> {
    let mut taints = None;
    for (key, cause) in &TAINTS {
        let is_it = |taint: &Taint| taint.key == *key && taint.effect == NO_SCHEDULE;
        let present = node.taints.iter().any(is_it);
        if present != cause.holds(node) {
            let taints = taints.get_or_insert_with(|| node.taints.clone());
            if present {
                taints.retain(|taint| !is_it(taint));
            } else {
                let (key, effect) = ((*key).into(), NO_SCHEDULE.into());
                taints.push(Taint { key, effect, time_added: Some(now), ..Taint::default() });
            }
        }
    }
    taints
}

#[cfg(test)]
mod tests {
    use shoal_runtime::Condition;

    use super::*;

    fn taint(key: &str, effect: &str) -> Taint {
        let key = format!("node.kubernetes.io/{key}").into();
        Taint { key, effect: effect.into(), time_added: Some(Timestamp::UNIX_EPOCH), ..Taint::default() }
    }

    #[test]
    fn only_our_own_taints_change() {
        let (evicting, foreign) = (taint("not-ready", "NoExecute"), taint("out-of-service", NO_SCHEDULE));
        let mut node = Node {
            conditions: vec![Condition { name: "Ready".into(), status: Truth::Unknown, ..Condition::default() }],
            taints: vec![taint("not-ready", NO_SCHEDULE), evicting.clone(), foreign.clone()],
            ..Node::default()
        };
        node.taints = corrected(&node, Timestamp::UNIX_EPOCH).unwrap();
        assert_eq!(node.taints, [evicting, foreign, taint("unreachable", NO_SCHEDULE)]);
        assert_eq!(corrected(&node, Timestamp::MAX), None);
    }
}
