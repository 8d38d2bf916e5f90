//! Decides which of a DaemonSet's pods to create and delete next.
//!
//! Upkeep (stock's `manage`) comes first: one pod on each node that should have one, and none elsewhere. A rolling
//! update takes a step only when upkeep has nothing to do.

use std::sync::Arc;

use shoal_runtime::{
    Text,
    kinds::{
        Phase, Pod,
        daemon_set::{Limits, Strategy},
    },
};

use super::{
    placement::Fit,
    pods_by_node::{NodePods, PodsByNode},
};

#[derive(Debug, Default)]
pub(super) struct Plan<'a> {
    /// The nodes that get a new pod.
    pub create: Vec<&'a Text>,
    pub delete: Vec<&'a Arc<Pod>>,
    /// Those of `delete` that go because they have ended, which users are told.
    pub finished: Vec<&'a Arc<Pod>>,
}

impl Plan<'_> {
    pub fn is_empty(&self) -> bool {
        self.create.is_empty() && self.delete.is_empty()
    }
}

/// `may_retry` says whether a failed pod on a node may be replaced yet.
pub(super) fn plan<'a>(pods_by_node: &PodsByNode<'a>, mut may_retry: impl FnMut(&Text) -> bool) -> Plan<'a> {
    let limits = match &pods_by_node.set.spec.update_strategy {
        Strategy::RollingUpdate { rolling_update } => Some(rolling_update),
        Strategy::OnDelete => None,
    };
    let surges = limits.is_some_and(|limits| limits.max_surge.ceil(1) > 0);
    let mut planner = Planner { pods_by_node, plan: Plan::default() };
    for node_pods in &pods_by_node.sites {
        planner.keep_up(node_pods, surges, &mut may_retry);
    }
    if let Some(limits) = limits.filter(|_| planner.plan.is_empty()) {
        planner.roll(limits);
    }
    planner.plan
}

struct Planner<'s, 'a> {
    pods_by_node: &'s PodsByNode<'a>,
    plan: Plan<'a>,
}

/// How far the update of one node has come.
enum UpdateProgress<'a> {
    Empty,
    Old(&'a Arc<Pod>),
    Both {
        old: &'a Arc<Pod>,
        new: &'a Arc<Pod>,
    },
    New(&'a Arc<Pod>),
    /// It has two old pods or two new ones. Upkeep deletes the extra one.
    Crowded,
}

impl<'a> Planner<'_, 'a> {
    fn keep_up(&mut self, node_pods: &NodePods<'a>, surges: bool, may_retry: &mut impl FnMut(&Text) -> bool) {
        match node_pods.fit {
            Fit::Barred => return self.plan.delete.extend(node_pods.staying()),
            // The pod garbage collector deletes only the bound ones.
            Fit::Gone => return self.plan.delete.extend(node_pods.staying().filter(|pod| pod.node_name.is_empty())),
            Fit::Wanted | Fit::Closed => {}
        }
        // Without `maxSurge`, a new pod must wait until the terminating one has gone.
        if node_pods.fit == Fit::Wanted
            && (node_pods.pods.is_empty() || (surges && node_pods.staying().next().is_none()))
        {
            return self.plan.create.push(node_pods.node);
        }
        for pod in node_pods.staying().filter(|pod| pod.is_finished()) {
            if pod.phase == Phase::Succeeded || may_retry(node_pods.node) {
                self.plan.delete.push(pod);
                self.plan.finished.push(pod);
            }
        }

        let active = node_pods.staying().filter(|pod| !pod.is_finished());
        if !surges {
            self.plan.delete.extend(active.skip(1));
        } else if node_pods.pods.len() > 1 {
            let (new, old): (Vec<_>, Vec<_>) = active.partition(|pod| self.pods_by_node.is_updated(pod));
            if let ([new, ..], [old, ..]) = (&new[..], &old[..])
                && (!old.is_ready() || self.pods_by_node.is_available(new))
            {
                self.plan.delete.push(old);
            }
            self.plan.delete.extend(new.iter().skip(1).chain(old.iter().skip(1)));
        }
    }

    fn roll(&mut self, limits: &Limits) {
        let wanted = self.pods_by_node.wanted();
        match limits.max_surge.ceil(wanted) {
            // With both limits at zero, nothing could ever be updated.
            0 => self.replace(limits.max_unavailable.ceil(wanted).max(usize::from(wanted > 0))),
            max_surge => self.surge(max_surge, wanted),
        }
    }

    /// Deletes old pods, for upkeep to replace. One that is unavailable anyway goes whatever the limit.
    fn replace(&mut self, max_unavailable: usize) {
        let (mut unavailable, mut candidates) = (0, Vec::new());
        for node_pods in &self.pods_by_node.sites {
            match self.stage(node_pods) {
                UpdateProgress::New(pod) if self.pods_by_node.is_available(pod) => {}
                UpdateProgress::Old(pod) if self.pods_by_node.is_available(pod) => candidates.push(pod),
                UpdateProgress::Old(pod) => {
                    self.plan.delete.push(pod);
                    unavailable += 1;
                }
                _ => unavailable += 1,
            }
        }
        self.plan.delete.extend(candidates.into_iter().take(max_unavailable.saturating_sub(unavailable)));
    }

    /// Creates new pods beside old ones. A node whose old pod is unavailable gets one whatever the limit.
    fn surge(&mut self, max_surge: usize, wanted: usize) {
        let (mut surging, mut available, mut candidates, mut stranded) = (0, 0, Vec::new(), Vec::new());
        for node_pods in &self.pods_by_node.sites {
            let stage = self.stage(node_pods);
            let is_served = matches!(stage,
                UpdateProgress::Old(pod) | UpdateProgress::Both { old: pod, .. } | UpdateProgress::New(pod) if self.pods_by_node.is_available(pod));
            available += usize::from(is_served);
            match stage {
                UpdateProgress::Empty | UpdateProgress::New(_) => {}
                UpdateProgress::Old(old) => match (node_pods.fit == Fit::Wanted, is_served) {
                    (true, true) => candidates.push(node_pods.node),
                    (true, false) => self.plan.create.push(node_pods.node),
                    (false, true) => stranded.push(old),
                    (false, false) => self.plan.delete.push(old),
                },
                UpdateProgress::Both { old, new } if self.pods_by_node.is_available(new) => self.plan.delete.push(old),
                UpdateProgress::Both { .. } | UpdateProgress::Crowded => surging += 1,
            }
        }
        self.plan.create.extend(candidates.into_iter().take(max_surge.saturating_sub(surging)));
        // An old pod on a node that can take no new one is deleted only while enough others are available.
        self.plan.delete.extend(stranded.into_iter().take(available.saturating_sub(wanted)));
    }

    fn stage(&self, node_pods: &NodePods<'a>) -> UpdateProgress<'a> {
        node_pods.staying().fold(UpdateProgress::Empty, |stage, pod| match (stage, self.pods_by_node.is_updated(pod)) {
            (UpdateProgress::Empty, false) => UpdateProgress::Old(pod),
            (UpdateProgress::Empty, true) => UpdateProgress::New(pod),
            (UpdateProgress::Old(old), true) => UpdateProgress::Both { old, new: pod },
            (UpdateProgress::New(new), false) => UpdateProgress::Both { old: pod, new },
            _ => UpdateProgress::Crowded,
        })
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use proptest::{
        prelude::*,
        test_runner::{Config, RngSeed},
    };
    use serde_json::{Value, json};
    use shoal_runtime::{
        Meta,
        kinds::{Node, Operators, Taint},
    };

    use super::*;
    use crate::workloads::testing::pod_in_state;

    /// Nodes `a`, `b` and so on, separated by commas. Each has the states of its pods, oldest first, after the effect
    /// of a taint or `gone`, if any. A step is `+` and a node, or `-` and a pod.
    fn steps(strategy: &Value, cluster: &str, may_retry: bool) -> String {
        let (mut nodes, mut pods) = (Vec::new(), Vec::new());
        for (name, words) in ["a", "b", "c", "d"].into_iter().zip(cluster.split(',')) {
            let (states, traits): (Vec<_>, Vec<_>) =
                words.split_whitespace().partition(|word| word.starts_with("old") || word.starts_with("new"));
            for (index, state) in states.iter().enumerate() {
                pods.push(Arc::new(Pod { node_name: name.into(), ..pod_in_state(&format!("{name}{index}"), state) }));
            }
            let taints = traits.iter().map(|&effect| Taint { effect: effect.into(), ..Taint::default() }).collect();
            let node = Node { meta: Meta { name: name.into(), ..Meta::default() }, taints, ..Node::default() };
            nodes.extend((traits != ["gone"]).then(|| Arc::new(node)));
        }
        let set = serde_json::from_str(&json!({"spec": {"updateStrategy": strategy}}).to_string()).unwrap();
        let plan =
            plan(&PodsByNode::new(&set, "new", &nodes, &pods, Operators::Basic, Timestamp::UNIX_EPOCH), |_| may_retry);
        let deleted = plan.delete.iter().map(|pod| format!("-{}", pod.meta.name));
        plan.create.iter().map(|node| format!("+{node}")).chain(deleted).collect::<Vec<_>>().join(" ")
    }

    fn check(strategy: Value, cases: &[(&str, &str)]) {
        for (cluster, expected) in cases {
            assert_eq!(steps(&strategy, cluster, true), *expected, "{cluster}");
        }
    }

    fn rolling(max_unavailable: Value, max_surge: Value) -> Value {
        json!({"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": max_unavailable, "maxSurge": max_surge}})
    }

    #[test]
    fn upkeep_leaves_one_pod_on_each_node_that_may_have_one() {
        check(
            json!({"type": "OnDelete"}),
            &[
                (", old, NoSchedule, PreferNoSchedule", "+a +d"),
                ("NoSchedule old, NoExecute new new~, gone new", "-b0"),
                ("old new new, new! new", "-a1 -a2 -b0"),
                ("new~, new!~", "+b"),
            ],
        );
    }

    #[test]
    fn an_update_keeps_within_max_unavailable() {
        check(
            rolling(json!("50%"), json!(0)),
            &[
                ("old, old, old", "-a0 -b0"),
                ("old, old, ", "+c"),
                ("new?, old~, old", ""),
                ("new, new?, old, old", "-c0"),
                ("old, old?, old?, old?", "-b0 -c0 -d0"),
            ],
        );
        check(rolling(json!(0), json!(0)), &[("old, old", "-a0")]);
    }

    #[test]
    fn an_update_keeps_within_max_surge() {
        check(
            rolling(json!(0), json!(1)),
            &[
                ("old, old", "+a"),
                ("old new?, old", ""),
                ("old new?, old?", "+b"),
                ("old new, old? new?", "-a0 -b0"),
                ("old old new? new?", "-a3 -a1"),
                ("old~, new", "+a"),
                ("NoSchedule old, new?", ""),
                ("NoSchedule old, new", "-a0"),
                ("NoSchedule old?, gone old?, new?", "-a0 -b0"),
            ],
        );
    }

    #[test]
    fn a_failed_pod_holds_its_node_until_it_may_be_retried() {
        for strategy in [rolling(json!(1), json!(0)), rolling(json!(0), json!(1))] {
            assert_eq!([false, true].map(|may_retry| steps(&strategy, "new!", may_retry)), ["", "-a0"]);
        }
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn an_update_ends_and_never_exceeds_its_limit(
            limit in 1..4_usize,
            surges: bool,
            progress in prop::collection::vec(0..4_usize, 0..30),
        ) {
            let limits = if surges { [0, limit] } else { [limit, 0] };
            let strategy = rolling(json!(limits[0]), json!(limits[1]));
            let mut nodes = vec![vec!["old"]; 4];
            for lucky in progress.into_iter().chain((0..4).cycle().take(60)) {
                let cluster = nodes.iter().map(|pods| pods.join(" ")).collect::<Vec<_>>().join(",");
                for step in steps(&strategy, &cluster, true).split_whitespace() {
                    match *step.as_bytes() {
                        [b'-', node, pod] => nodes[usize::from(node - b'a')][usize::from(pod - b'0')] = "old~",
                        [_, node, ..] => nodes[usize::from(node - b'a')].push("new?"),
                        _ => unreachable!("{step}"),
                    }
                }
                let unserved = nodes.iter().filter(|pods| !pods.contains(&"old") && !pods.contains(&"new")).count();
                let doubled = nodes.iter().filter(|pods| pods.contains(&"old") && pods.contains(&"new?")).count();
                prop_assert!(unserved <= limits[0] && doubled <= limits[1], "{nodes:?}");

                nodes[lucky].retain(|pod| *pod != "old~");
                nodes[lucky].iter_mut().for_each(|pod| *pod = pod.trim_end_matches('?'));
            }
            prop_assert_eq!(nodes, [["new"]; 4]);
        }
    }
}
