//! Fails and deletes the pods that no kubelet will terminate. Each slot handles its own pods.

use std::{sync::Arc, time::Duration};

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use shoal_runtime::{
    Cache, Change, Context, Controller, Keys, Memory, ObjectKey, Patch, Registration, Result, Scope,
    kinds::{Node, Pod},
};
use shoal_seams::Instant;

use super::{ACCOUNT, AT_ONCE, awaits_only_finalizers};
use crate::pods::{SlotKey, disruption_target};

/// Stock's wait for a missing Node to appear, as it does when its kubelet registers late or anew. Each pod waits out
/// its own, so a workload that names such a node is not replaced in a loop.
const QUARANTINE: Duration = Duration::from_secs(40);

/// A pod on an out-of-service node is forced off no sooner after it was made. A StatefulSet that names the node makes
/// another at once, and in stock only this, the collector's period, slows that loop.
const MIN_AGE: SignedDuration = SignedDuration::from_secs(20);

const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";

pub(super) fn register() -> Registration {
    Registration::new(|setup| {
        let this = AbandonedPods { pods: setup.cache(), nodes: setup.cache(), missing_since: Arc::default() };
        setup.watch_with(&this, |this, change: Change<&Pod>, keys| match change.after() {
            Some(pod) => this.inspect(pod, keys),
            None => this.missing_since.forget(&change.latest().meta.key()),
        });
        setup.watch_with(&this, AbandonedPods::on_node_change);
        this
    })
}

#[derive(Clone)]
struct AbandonedPods {
    pods: Cache<Pod>,
    nodes: Cache<Node>,
    /// Since when each pod has had no node. After a handoff the quarantine starts again, which can only delay the
    /// deletion.
    missing_since: Arc<Memory<Instant>>,
}

/// Why no kubelet will end a pod.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Abandonment {
    /// It is terminating, and was never scheduled.
    Unscheduled,
    /// It is terminating, on a node that an administrator has declared dead.
    OutOfService,
    /// Its node does not exist.
    NoNode,
}

fn abandonment(pod: &Pod, node: Option<&Node>) -> Option<Abandonment> {
    match node {
        _ if pod.is_finished() && awaits_only_finalizers(&pod.meta) => None,
        _ if pod.node_name.is_empty() => pod.meta.is_terminating().then_some(Abandonment::Unscheduled),
        Some(node) => (pod.meta.is_terminating() && is_out_of_service(node)).then_some(Abandonment::OutOfService),
        None => Some(Abandonment::NoNode),
    }
}

fn is_out_of_service(node: &Node) -> bool {
    !node.is_ready() && node.taints.iter().any(|taint| taint.key == OUT_OF_SERVICE)
}

fn is_old_enough(pod: &Pod, cx: &Context) -> bool {
    let due = pod.meta.creation_timestamp.and_then(|created| created.checked_add(MIN_AGE).ok());
    due.filter(|&due| due > cx.now()).inspect(|&due| cx.wake_at(due)).is_none()
}

/// The patch that fails a pod, so that its Job can count it.
fn failure(pod: &Pod, abandonment: Abandonment, now: Timestamp) -> Value {
    let mut status = json!({"phase": "Failed", "observedGeneration": pod.meta.generation});
    if abandonment == Abandonment::NoNode {
        status["conditions"] = json!([disruption_target(pod, "DeletionByPodGC", "PodGC: node no longer exists", now)]);
    }
    json!({"status": status})
}

impl AbandonedPods {
    fn abandonment(&self, pod: &Pod) -> Option<Abandonment> {
        abandonment(pod, self.nodes.get(&ObjectKey::cluster_scoped(pod.node_name.clone())).as_deref())
    }

    fn inspect(&self, pod: &Pod, keys: &Keys<SlotKey>) {
        if self.abandonment(pod).is_some() {
            keys.add(SlotKey::of_pod(pod, keys.layout()));
        }
    }

    fn on_node_change(&self, change: Change<&Node>, keys: &Keys<SlotKey>) {
        let pods = || self.pods.indexed(Pod::on_node(&change.latest().meta.name));
        if matches!(change, Change::Added(_)) {
            pods().iter().for_each(|pod| self.missing_since.forget(&pod.meta.key()));
        }
        if change.after().is_none_or(is_out_of_service) {
            pods().iter().for_each(|pod| self.inspect(pod, keys));
        }
    }

    /// Whether a pod's node has been missing for the whole quarantine, and the server agrees.
    async fn has_lost_its_node(&self, pod: &Pod, cx: &Context) -> Result<bool> {
        let since = self.missing_since.recall(&pod.meta).map_or_else(Instant::now, |since| *since);
        self.missing_since.keep(cx, &pod.meta, since);
        let missing_for = since.elapsed();
        let is_lost = missing_for >= QUARANTINE
            && cx.api::<Node>().get(&ObjectKey::cluster_scoped(pod.node_name.clone())).await?.is_none();
        if !is_lost {
            cx.wake_after(QUARANTINE.checked_sub(missing_for).unwrap_or(QUARANTINE));
        }
        Ok(is_lost)
    }
}

impl Controller<SlotKey> for AbandonedPods {
    const NAME: &'static str = "pod-garbage-collector";
    const ACCOUNT: Option<&'static str> = Some(ACCOUNT);
    const SCOPE: Scope = Scope::Keyed(None);
    /// Stock's period.
    const LONGEST_RETRY: Duration = Duration::from_secs(20);

    async fn reconcile(&self, key: &SlotKey, cx: &Context) -> Result {
        let Some(mut pod) = self.pods.get(&key.object) else { return Ok(()) };
        let Some(abandonment) = self.abandonment(&pod) else { return Ok(()) };
        let is_due = match abandonment {
            // The server removes most of these itself, an instant after it marks them.
            Abandonment::Unscheduled => !cx.defer(),
            Abandonment::OutOfService => is_old_enough(&pod, cx),
            Abandonment::NoNode => self.has_lost_its_node(&pod, cx).await?,
        };
        if !is_due {
            return Ok(());
        }
        let api = cx.api::<Pod>();
        if !pod.is_finished() {
            pod = api.patch_status(&pod.meta, Patch::Strategic(failure(&pod, abandonment, cx.now()))).await?;
        }
        if awaits_only_finalizers(&pod.meta) { Ok(()) } else { api.delete(&pod.meta, AT_ONCE).await }
    }
}

#[cfg(test)]
mod tests {
    use shoal_runtime::{
        Condition,
        kinds::{Phase, Taint},
    };

    use super::*;

    fn pod(node: &str, terminating: bool) -> Pod {
        let mut pod = Pod { node_name: node.into(), ..Pod::default() };
        pod.meta.deletion_timestamp = terminating.then_some(Timestamp::UNIX_EPOCH);
        pod
    }

    fn tainted_node(ready: bool) -> Node {
        Node {
            conditions: vec![Condition { name: "Ready".into(), status: ready.into(), ..Condition::default() }],
            taints: vec![Taint { key: OUT_OF_SERVICE.into(), ..Taint::default() }],
            ..Node::default()
        }
    }

    #[test]
    fn a_pod_that_is_not_terminating_is_abandoned_only_with_no_node() {
        assert_eq!(abandonment(&pod("", false), None), None);
        assert_eq!(abandonment(&pod("a", false), Some(&tainted_node(false))), None);
        assert_eq!(abandonment(&pod("a", false), None), Some(Abandonment::NoNode));
    }

    #[test]
    fn a_node_is_out_of_service_only_if_tainted_and_not_ready() {
        assert_eq!(abandonment(&pod("a", true), Some(&tainted_node(false))), Some(Abandonment::OutOfService));
        assert_eq!(abandonment(&pod("a", true), Some(&tainted_node(true))), None);
        assert_eq!(abandonment(&pod("a", true), Some(&Node::default())), None);
    }

    #[test]
    fn a_failed_pod_that_only_finalizers_keep_is_left_alone() {
        let mut pod = pod("", true);
        (pod.meta.deletion_grace_period_seconds, pod.meta.finalizers) = (Some(0), vec!["example.com/hold".into()]);
        assert_eq!(abandonment(&pod, None), Some(Abandonment::Unscheduled));
        assert_eq!(abandonment(&Pod { phase: Phase::Failed, ..pod }, None), None);
    }
}
