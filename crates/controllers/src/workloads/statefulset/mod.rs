//! Runs the numbered pods of each StatefulSet, and makes their claims.

mod members;
mod plan;
mod pod_control;
mod retention;

use std::sync::Arc;

use shoal_runtime::{
    Cache, Change, Class, Context, Controller, EventType, Keys, Meta, ObjectKey, Registration, Resource, Result, Scope,
    Selector, Text,
    kinds::{ControllerRevision, PersistentVolumeClaim, Pod, RevisionData, StatefulSet, stateful_set::Strategy},
};
use shoal_seams::HashSet;

use self::{
    members::{Members, Revisions, ordinal_in, revision_of, split_ordinal},
    pod_control::StatefulPodControl,
};
use super::{
    Workload,
    controller_ref::{candidates, claim_if, wake_for_pod, wake_owners},
    history::{HasHistory, History, forget},
    pod_control::PodControl,
};
use crate::{
    Settings,
    settings::{Features, Gate},
};

pub(crate) fn register(settings: &Settings) -> Registration {
    let features = settings.features;
    Registration::new(move |setup| {
        let sets: Cache<StatefulSet> = setup.watch_primary();
        StatefulSets {
            features,
            pods: setup.watch_with(&sets, |sets, change, keys| {
                wake_for_pod(sets, change, keys);
                wake_for_free_name(sets, change, keys);
            }),
            revisions: setup.watch_with(&sets, wake_owners),
            claims: setup.watch_with(&sets, wake_for_claim),
            sets,
            control: PodControl::new(setup.cache()),
        }
    })
}

/// A set may be waiting for the name of a pod that is not its own.
fn wake_for_free_name(sets: &Cache<StatefulSet>, change: Change<&Pod>, keys: &Keys) {
    if let Change::Deleted(pod) | Change::Vanished(pod) = change
        && let Some((stem, _)) = split_ordinal(&pod.meta.name)
    {
        keys.add_all(sets.get(&ObjectKey::new(pod.meta.namespace.clone(), stem)).map(|set| set.meta.key()));
    }
}

/// A set cares only whether its claims exist, and who owns them.
fn wake_for_claim(sets: &Cache<StatefulSet>, change: Change<&PersistentVolumeClaim>, keys: &Keys) {
    let claim = match change {
        Change::Existing(_) => return,
        Change::Updated { old, new } if old.meta.owner_references == new.meta.owner_references => return,
        _ => &change.latest().meta,
    };
    if let Some((stem, _)) = split_ordinal(&claim.name) {
        let sets = sets.indexed(StatefulSet::with_claim_stem(&claim.namespace, stem));
        keys.add_all(sets.iter().map(|set| set.meta.key()));
    }
}

struct StatefulSets {
    features: Features,
    sets: Cache<StatefulSet>,
    pods: Cache<Pod>,
    revisions: Cache<ControllerRevision>,
    claims: Cache<PersistentVolumeClaim>,
    control: PodControl,
}

impl Controller for StatefulSets {
    const NAME: &'static str = "statefulset";
    const ACCOUNT: Option<&'static str> = Some("statefulset-controller");
    const SCOPE: Scope = Scope::Slot(Class::Workload);

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let Some(set) = self.sets.get(key) else {
            self.control.forget(key);
            return Ok(());
        };
        let set = &*set;
        if self.refuses(set) {
            let message = format!(
                "statefulset {}/{} uses Recreate strategy but feature gate StatefulSetRecreateStrategy is disabled",
                key.namespace, key.name
            );
            cx.event(StatefulSet::KIND, &set.meta, EventType::Warning, "UnknownStrategy", message);
            return Ok(());
        }
        let is_member = |pod: &Pod| ordinal_in(set, &pod.meta.name).is_some();
        let pods = claim_if(cx, set, candidates(&self.pods, &set.meta), is_member).await?;
        self.control.observe(&set.meta);
        if set.meta.is_terminating() {
            let revisions = Revisions { current: &set.status.current_revision, update: &set.status.update_revision };
            let members = Members::new(set, pods, revisions, self.features, cx.now());
            return self.report(&members, set.status.collision_count, cx).await;
        }

        let history = History::record(cx, set, &self.revisions).await?;
        let update = &history.latest;
        let current = history.named(&set.status.current_revision).unwrap_or(update);
        let revisions = Revisions { current: &current.meta.name, update: &update.meta.name };
        let members = Members::new(set, pods, revisions, self.features, cx.now());

        let acted =
            StatefulPodControl { controller: self, set, current, update, cx }.carry_out(plan::plan(&members)).await;
        let reported = self.report(&members, history.collision_count, cx).await;
        let pruned = forget(surplus(&members, &history), cx).await;
        acted.and(reported).and(pruned)
    }
}

impl StatefulSets {
    /// Whether the set asks for a Recreate, and the version knows that strategy but has it turned off.
    fn refuses(&self, set: &StatefulSet) -> bool {
        matches!(set.spec.update_strategy, Strategy::Recreate)
            && self.features.since(37)
            && !self.features.has(Gate::StatefulSetRecreateStrategy)
    }

    async fn report(&self, members: &Members<'_>, collision_count: i32, cx: &Context) -> Result {
        if let Some(time) = members.next_availability() {
            cx.wake_at(time);
        }
        let (set, mut status) = (members.set, members.status(collision_count));
        // A change of revisions is written at once: only the status records them, and the template may change again.
        let is_recorded = status.current_revision == set.status.current_revision
            && collision_count == set.status.collision_count
            && status.conditions == set.status.conditions;
        if status == set.status || (is_recorded && !members.is_rolled_out(&status) && cx.defer()) {
            return Ok(());
        }
        // Until it had a condition of its own, stock dropped those of others with each write.
        if !self.features.since(37) && !self.features.has(Gate::StatefulSetRecreateStrategy) {
            status.conditions.clear();
        }
        cx.api::<StatefulSet>().update_status(&set.meta, &status).await.map(drop)
    }
}

/// The oldest revisions beyond the set's limit. Those in use do not count.
fn surplus<'a>(members: &Members, history: &'a History) -> Vec<&'a Arc<ControllerRevision>> {
    let limit = usize::try_from(members.set.spec.revision_history_limit).unwrap_or(usize::MAX);
    if history.earlier.len() <= limit {
        return Vec::new();
    }
    let used: HashSet<_> =
        members.pods.values().map(|pod| revision_of(pod)).chain([members.revisions.current]).collect();
    let mut unused: Vec<_> = history.earlier.iter().filter(|it| !used.contains(it.meta.name.as_str())).collect();
    unused.truncate(unused.len().saturating_sub(limit));
    unused
}

impl Workload for StatefulSet {
    fn selector(&self) -> &Selector {
        &self.spec.selector
    }

    fn place_of(pod: &Pod) -> Option<Text> {
        Some(pod.meta.name.clone())
    }
}

impl HasHistory for StatefulSet {
    const HASH_LABEL: &'static str = "controller.kubernetes.io/hash";

    fn revision_data(&self) -> Result<RevisionData> {
        Ok(RevisionData::through_floats(self.spec.template.to_value()?)?)
    }

    fn template_meta(&self) -> &Meta {
        &self.spec.template.meta
    }

    fn collision_count(&self) -> i32 {
        self.status.collision_count
    }
}
