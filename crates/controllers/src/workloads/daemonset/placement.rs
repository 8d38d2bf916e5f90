//! Which nodes a DaemonSet's pods belong on, and how a pod is tied to its node.

use serde_json::{Value, json};
use shoal_runtime::{
    Text,
    kinds::{DaemonSet, Node, Operators, Toleration, scheduling::Constraints},
};

/// The taints that say that a node is in trouble or drained, which is no reason for it to go without its daemons.
const ALWAYS_TOLERATED: [(&str, &str); 6] = [
    ("node.kubernetes.io/not-ready", "NoExecute"),
    ("node.kubernetes.io/unreachable", "NoExecute"),
    ("node.kubernetes.io/disk-pressure", "NoSchedule"),
    ("node.kubernetes.io/memory-pressure", "NoSchedule"),
    ("node.kubernetes.io/pid-pressure", "NoSchedule"),
    ("node.kubernetes.io/unschedulable", "NoSchedule"),
];
const TOLERATED_ON_THE_HOST_NETWORK: (&str, &str) = ("node.kubernetes.io/network-unavailable", "NoSchedule");

/// Whether a set's pod belongs on a node, as stock's `NodeShouldRunDaemonPod` decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fit {
    /// It should have a pod.
    Wanted,
    /// A `NoSchedule` taint keeps new pods off it, but one that is there may stay.
    Closed,
    /// It must have no pod.
    Barred,
    /// It does not exist.
    Gone,
}

/// One set's rules, ready to be applied to many nodes.
pub(super) struct Placement<'a> {
    constraints: &'a Constraints,
    /// The template's, and those that every daemon pod gets.
    tolerations: Vec<Toleration>,
    operators: Operators,
}

impl<'a> Placement<'a> {
    pub fn of(set: &'a DaemonSet, operators: Operators) -> Self {
        let constraints = &set.spec.template.spec;
        let mut tolerations = constraints.tolerations.clone();
        let on_host_network = constraints.host_network.then_some(TOLERATED_ON_THE_HOST_NETWORK);
        for (key, effect) in ALWAYS_TOLERATED.into_iter().chain(on_host_network) {
            let [key, operator, effect] = [key, "Exists", effect].map(Text::new_static);
            let lasting = Toleration { key, operator, effect, ..Toleration::default() };
            // The template may have the same toleration with a time limit, which is lifted.
            let is_same = |own: &Toleration| Toleration { toleration_seconds: None, ..own.clone() } == lasting;
            tolerations.iter_mut().filter(|own| is_same(own)).for_each(|own| own.toleration_seconds = None);
            if !tolerations.contains(&lasting) {
                tolerations.push(lasting);
            }
        }
        Self { constraints, tolerations, operators }
    }

    pub fn fit(&self, node: &Node) -> Fit {
        let objects = |effect: &str| {
            let mut taints = node.taints.iter().filter(|taint| taint.effect == effect);
            taints
                .any(|taint| !self.tolerations.iter().any(|toleration| toleration.tolerates_by(self.operators, taint)))
        };
        if !self.constraints.select(node) || objects("NoExecute") {
            Fit::Barred
        } else if objects("NoSchedule") {
            Fit::Closed
        } else {
            Fit::Wanted
        }
    }

    /// Makes a pod's spec ask the scheduler for `node` alone. That replaces the required affinity, which it has met.
    pub fn pin(&self, spec: &mut Value, node: &str) {
        let by_name = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
        spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] =
            json!({"nodeSelectorTerms": [by_name]});

        // The template's own keep any field that is unknown here.
        let mut own = spec["tolerations"].as_array().into_iter().flatten();
        let spell = |toleration: &Toleration| {
            let mut json = own.next().cloned().unwrap_or_else(|| json!(toleration));
            json["tolerationSeconds"] = json!(toleration.toleration_seconds);
            json
        };
        spec["tolerations"] = self.tolerations.iter().map(spell).collect();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_toleration_loses_its_time_limit_and_nothing_else() {
        let (key, effect) = ALWAYS_TOLERATED[0];
        let own = json!({"key": key, "operator": "Exists", "effect": effect, "tolerationSeconds": 5, "future": 1});
        let mut spec = json!({"tolerations": [own]});
        let set = serde_json::from_str(&json!({"spec": {"template": {"spec": spec}}}).to_string()).unwrap();
        Placement::of(&set, Operators::Basic).pin(&mut spec, "a");
        let tolerations = spec["tolerations"].as_array().unwrap();
        assert_eq!(tolerations.len(), ALWAYS_TOLERATED.len());
        assert_eq!([&tolerations[0]["tolerationSeconds"], &tolerations[0]["future"]], [&Value::Null, &json!(1)]);
    }
}
