//! Runs one pod of each DaemonSet on every node that it selects.

mod backoff;
mod placement;
mod plan;
mod pods_by_node;
mod revisions;

use std::sync::Arc;

use shoal_runtime::{
    Cache, Change, Class, Context, Controller, EventType, Keys, Meta, ObjectKey, Registration, Resource, Result, Scope,
    Selector, Text,
    kinds::{ControllerRevision, DaemonSet, Node, Operators, Phase, Pod, RevisionData, daemon_set::Status},
};

use self::{
    backoff::FailureBackoff,
    placement::Placement,
    plan::Plan,
    pods_by_node::{GENERATION_LABEL, PodsByNode, template_generation},
};
use super::{
    Workload,
    controller_ref::{candidates, claim, wake_for_pod, wake_owners},
    history::{HasHistory, History, forget},
    new_pod::{NewPod, REVISION_LABEL, node_of},
    pod_control::{PodControl, delete_pods},
};
use crate::{Settings, nodes::toleration_operators};

/// The most creations, and deletions, of one reconcile, so that the status keeps up. It is stock's figure.
const BURST: usize = 250;

pub(crate) fn register(settings: &Settings) -> Registration {
    let operators = toleration_operators(settings.features);
    Registration::new(move |setup| {
        let sets: Cache<DaemonSet> = setup.watch_primary();
        DaemonSets {
            pods: setup.watch_with(&sets, wake_for_pod),
            revisions: setup.watch_with(&sets, wake_owners),
            nodes: setup.watch_with(&sets, move |sets, change, keys| wake_for_node(sets, change, keys, operators)),
            sets,
            control: PodControl::new(setup.cache()),
            backoff: FailureBackoff::default(),
            operators,
        }
    })
}

/// A reconcile looks at every node, so a set is queued only if the change alters whether its pod belongs on that node.
fn wake_for_node(sets: &Cache<DaemonSet>, change: Change<&Node>, keys: &Keys, operators: Operators) {
    if may_matter(change) {
        keys.add_all(sets.all().iter().filter(|set| is_affected(set, change, operators)).map(|set| set.meta.key()));
    }
}

/// False for a mere heartbeat.
fn may_matter(change: Change<&Node>) -> bool {
    match change {
        Change::Existing(_) => false,
        Change::Updated { old, new } => old.meta.labels != new.meta.labels || old.taints != new.taints,
        Change::Added(_) | Change::Deleted(_) | Change::Vanished(_) => true,
    }
}

/// A node that comes or goes matters even to a set that does not want it, whose pods may name it.
fn is_affected(set: &DaemonSet, change: Change<&Node>, operators: Operators) -> bool {
    let Change::Updated { old, new } = change else { return true };
    let placement = Placement::of(set, operators);
    placement.fit(old) != placement.fit(new)
}

struct DaemonSets {
    sets: Cache<DaemonSet>,
    pods: Cache<Pod>,
    revisions: Cache<ControllerRevision>,
    nodes: Cache<Node>,
    control: PodControl,
    backoff: FailureBackoff,
    operators: Operators,
}

impl Controller for DaemonSets {
    const NAME: &'static str = "daemonset";
    const ACCOUNT: Option<&'static str> = Some("daemon-set-controller");
    const COMPONENT: &'static str = "daemonset-controller";
    const SCOPE: Scope = Scope::Slot(Class::Workload);

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        // The revisions of a terminating set are being deleted, and its status cannot be calculated without them.
        let Some(set) = self.sets.get(key).filter(|set| !set.meta.is_terminating()) else {
            self.control.forget(key);
            self.backoff.forget(key);
            return Ok(());
        };
        let set = &*set;
        if set.spec.selector.is_empty() {
            let message = "This daemon set is selecting all pods. A non-empty selector is required.";
            cx.event(DaemonSet::KIND, &set.meta, EventType::Warning, "SelectingAll", message);
            return Ok(());
        }
        let mut history = History::record(cx, set, &self.revisions).await?;
        let mut pods = claim(cx, set, candidates(&self.pods, &set.meta)).await?;
        self.control.observe(&set.meta);
        revisions::repair(&mut history, &mut pods, cx).await?;

        let (hash, nodes) = (revisions::hash_of(&history.latest), self.nodes.all());
        let pods_by_node = PodsByNode::new(set, hash, &nodes, &pods, self.operators, cx.now());
        if let Some(time) = pods_by_node.next_availability() {
            cx.wake_at(time);
        }
        let plan = plan::plan(&pods_by_node, |node| self.backoff.may_retry(cx, &set.meta, node));

        let acted = self.carry_out(set, hash, &plan, cx).await;
        let reported = report(set, pods_by_node.status(history.collision_count), cx).await;
        let pruned = forget(revisions::surplus(set, &history, &pods), cx).await;
        acted.and(reported).and(pruned)
    }
}

impl DaemonSets {
    async fn carry_out(&self, set: &DaemonSet, hash: &str, plan: &Plan<'_>, cx: &Context) -> Result {
        if plan.is_empty() {
            return Ok(());
        }
        plan.finished.iter().for_each(|pod| announce_finished(set, pod, cx));
        let doomed: Vec<_> = plan.delete.iter().take(BURST).map(|pod| Arc::clone(pod)).collect();
        let (creation, deletion) =
            tokio::join!(self.create(set, hash, &plan.create, cx), delete_pods(cx, set, &doomed));
        creation.and(deletion)
    }

    async fn create(&self, set: &DaemonSet, hash: &str, nodes: &[&Text], cx: &Context) -> Result {
        let mut nodes: Vec<Text> = nodes.iter().copied().cloned().collect();
        nodes.retain(|node| self.control.backing_off(cx, &set.meta, node) == 0);
        // A slow start ends at its first failure, so a node whose pod is always refused must not always come first.
        cx.rng().shuffle(&mut nodes);
        nodes.truncate(BURST);

        let mut pattern = NewPod::from_template(set, &set.spec.template)?;
        pattern.meta.labels.insert(REVISION_LABEL, hash);
        if let Some(generation) = template_generation(set) {
            pattern.meta.labels.insert(GENERATION_LABEL, generation);
        }
        let placement = Placement::of(set, self.operators);
        let pin = |mut pod: NewPod, node: Text| {
            pod.edit_spec(|spec| placement.pin(spec, &node))?;
            pod.node = Some(node);
            Ok(pod)
        };
        self.control.create(cx, set, &pattern, nodes, pin).await
    }
}

fn announce_finished(set: &DaemonSet, pod: &Pod, cx: &Context) {
    let (event_type, reason, state, remedy) = match pod.phase {
        Phase::Failed => (EventType::Warning, "FailedDaemonPod", "failed", "kill"),
        _ => (EventType::Normal, "SucceededDaemonPod", "succeeded", "delete"),
    };
    let (key, node) = (pod.meta.key(), node_of(pod));
    let message = format!("Found {state} daemon pod {key} on node {node}, will try to {remedy} it");
    cx.event(DaemonSet::KIND, &set.meta, event_type, reason, message);
}

async fn report(set: &DaemonSet, status: Status, cx: &Context) -> Result {
    let is_complete = status.number_unavailable == 0 && status.updated_number_scheduled == status.number_available;
    // A new collision count is written at once, since a later reconcile could not derive it.
    let can_wait = !is_complete && status.collision_count == set.status.collision_count;
    if status == set.status || (can_wait && cx.defer()) {
        return Ok(());
    }
    cx.api::<DaemonSet>().update_status(&set.meta, &status).await.map(drop)
}

impl Workload for DaemonSet {
    fn selector(&self) -> &Selector {
        &self.spec.selector
    }

    fn place_of(pod: &Pod) -> Option<Text> {
        Some(node_of(pod).clone())
    }
}

impl HasHistory for DaemonSet {
    const HASH_LABEL: &'static str = REVISION_LABEL;

    fn revision_data(&self) -> Result<RevisionData> {
        Ok(RevisionData::of(self.spec.template.to_value()?)?)
    }

    fn template_meta(&self) -> &Meta {
        &self.spec.template.meta
    }

    fn collision_count(&self) -> i32 {
        self.status.collision_count.unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use shoal_runtime::{Condition, Version};

    use super::*;

    #[test]
    fn only_a_change_of_fit_wakes_a_set() {
        let set = r#"{"spec":{"template":{"spec":{"nodeSelector":{"gpu":"yes"}}}}}"#;
        let (set, old) = (serde_json::from_str(set).unwrap(), &Node::default());
        let mut new = Node { conditions: vec![Condition::default()], ..old.clone() };
        new.meta.resource_version = Version(2);
        assert!(!may_matter(Change::Updated { old, new: &new }));

        for (label, expected) in [("rack", false), ("gpu", true)] {
            new.meta.labels.insert(label, "yes");
            let change = Change::Updated { old, new: &new };
            assert_eq!((may_matter(change), is_affected(&set, change, Operators::Basic)), (true, expected));
        }
    }
}
