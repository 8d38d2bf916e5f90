//! Tells each kubelet how long it may cache Secrets and ConfigMaps: the larger the cluster, the longer.

use std::ops::RangeInclusive;

use serde_json::json;
use shoal_runtime::{
    Cache, Change, Context, Controller, ObjectKey, Patch, Priority, Registration, Result, Role, Scope, kinds::Node,
};

use crate::requests::try_all;

const ANNOTATION: &str = "node.alpha.kubernetes.io/ttl";

/// Stock's seconds for each number of nodes. The ranges overlap, so that a cluster at a boundary does not flap.
const STEPS: [(RangeInclusive<usize>, &str); 5] =
    [(0..=100, "0"), (90..=500, "15"), (450..=1000, "30"), (900..=2000, "60"), (1800..=usize::MAX, "300")];

pub(crate) fn register() -> Registration {
    Registration::new(|setup| Ttl {
        nodes: setup.watch(|change: Change<&Node>, keys| {
            if change.before().map(ttl) != change.after().map(ttl) {
                keys.add(super::all_nodes());
            }
        }),
    })
}

fn ttl(node: &Node) -> Option<&str> {
    node.meta.annotations.get(ANNOTATION)
}

/// The value for a cluster whose nodes bear `present`. Where two steps fit, the nodes show which one it came from.
fn desired(present: &[Option<&str>]) -> &'static str {
    let fitting = STEPS.into_iter().filter(|(sizes, _)| sizes.contains(&present.len())).map(|(_, seconds)| seconds);
    let bearers = |seconds: &&str| present.iter().filter(|ttl| **ttl == Some(*seconds)).count();
    // Of equals, the last one wins.
    fitting.rev().max_by_key(bearers).unwrap_or("0")
}

struct Ttl {
    nodes: Cache<Node>,
}

impl Controller for Ttl {
    const NAME: &'static str = "ttl";
    const ACCOUNT: Option<&'static str> = Some("ttl-controller");
    const SCOPE: Scope = Scope::Role(Role::NodeLifecycle);

    async fn reconcile(&self, _: &ObjectKey, cx: &Context) -> Result {
        // A new node's taints and ranges go first, and would conflict with this.
        if cx.defer() {
            return Ok(());
        }
        let nodes = self.nodes.all();
        let seconds = desired(&nodes.iter().map(|node| ttl(node)).collect::<Vec<_>>());
        let patch = Patch::Merge(json!({"metadata": {"annotations": {ANNOTATION: seconds}}}));
        let api = cx.api::<Node>().with_priority(Priority::Status);
        let outdated = nodes.iter().filter(|node| ttl(node) != Some(seconds));
        try_all(outdated.map(|node| api.patch(&node.meta, patch.clone())).collect()).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cluster_steps_up_later_than_it_steps_down() {
        let (mut seconds, mut steps) = ("0", Vec::new());
        for size in (1..=2001).chain((1..=2000).rev()) {
            let next = desired(&vec![Some(seconds); size]);
            if std::mem::replace(&mut seconds, next) != next {
                steps.push((size, next));
            }
        }
        let (up, down) = steps.split_at(4);
        assert_eq!(up, [(101, "15"), (501, "30"), (1001, "60"), (2001, "300")]);
        assert_eq!(down, [(1799, "60"), (899, "30"), (449, "15"), (89, "0")]);
    }

    #[test]
    fn with_nothing_to_go_by_the_lower_step_is_taken() {
        assert_eq!(desired(&[None; 95]), "0");
        assert_eq!(desired(&[Some("soon"); 950]), "30");
    }
}
