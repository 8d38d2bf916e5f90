//! Rolls each Deployment from its old ReplicaSets to the one that has its template.
//!
//! A reconcile takes one step. If that shrinks an old set, it also grows the new one. Its writes queue the key for the
//! next step.

mod annotations;
mod new_set;
mod progress;
mod proportion;
mod rollback;
mod rollout;
mod state;
mod template;

use std::{sync::Arc, time::Duration};

use serde_json::json;
use shoal_runtime::{
    Cache, Change, Class, Context, Controller, Deletion, EventType, Keys, Meta, ObjectKey, Patch, Priority, Query,
    Registration, Resource, Result, Scope, Selector,
    kinds::{Deployment, DeploymentStatus, Pod, ReplicaSet},
};

use self::{
    progress::SyncKind,
    state::{DeploymentState, Resize},
};
use super::{
    Workload,
    controller_ref::{candidates, claim, wake_owners},
    holds::Holds,
};
use crate::{Settings, settings::Gate};

/// How often a Recreate looks again at old pods in another slot, whose changes this worker is not sent.
const REMOTE_POLL: Duration = Duration::from_secs(1);

pub(crate) fn register(settings: &Settings) -> Registration {
    let counts_terminating = settings.features.has(Gate::DeploymentReplicaSetTerminatingReplicas);
    Registration::new(move |setup| {
        let deployments: Cache<Deployment> = setup.watch_primary();
        let sets = setup.watch_with(&deployments, wake_owners);
        let (owners, parents) = (deployments.clone(), sets.clone());
        let pods = setup.watch(move |change, keys| wake_for_recreate(change, keys, &parents, &owners));
        Deployments { deployments, sets, pods, holds: Holds::default(), counts_terminating }
    })
}

/// A Recreate waits for terminating pods too, which a ReplicaSet's status counts late or not at all.
fn wake_for_recreate(change: Change<&Pod>, keys: &Keys, sets: &Cache<ReplicaSet>, deployments: &Cache<Deployment>) {
    let runs = |pod: &&Pod| !pod.is_finished();
    if let Some(pod) = change.before().filter(runs)
        && change.after().filter(runs).is_none_or(|after| after.meta.controller() != pod.meta.controller())
        && let Some(set) = pod.meta.controller_key(ReplicaSet::KIND).and_then(|key| sets.get(&key))
        && let Some(key) = set.meta.controller_key(Deployment::KIND)
        && deployments.get(&key).is_some_and(|deployment| deployment.spec.recreates())
    {
        keys.add(key);
    }
}

struct Deployments {
    deployments: Cache<Deployment>,
    sets: Cache<ReplicaSet>,
    pods: Cache<Pod>,
    holds: Holds,
    counts_terminating: bool,
}

impl Controller for Deployments {
    const NAME: &'static str = "deployment";
    const ACCOUNT: Option<&'static str> = Some("deployment-controller");
    const SCOPE: Scope = Scope::Slot(Class::Workload);
    /// Stock's last wait, before it gives a key up.
    const LONGEST_RETRY: Duration = Duration::from_secs(82);

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let Some(deployment) = self.deployments.get(key) else {
            self.holds.forget(key);
            return Ok(());
        };
        let deployment = &*deployment;
        let sets = claim(cx, deployment, candidates(&self.sets, &deployment.meta)).await?;
        let mut state = DeploymentState::new(deployment, sets);
        if deployment.meta.is_terminating() {
            return self.report(&state, SyncKind::Deleting, cx).await;
        }

        new_set::align(&mut state, cx).await?;
        if let Some(revision) = rollback::requested(deployment).filter(|_| !deployment.spec.paused) {
            self.ensure_new_set(&mut state, cx).await?;
            return Box::pin(rollback::carry_out(&state, revision, cx)).await;
        }

        let rescaled = proportion::rescale(&state);
        let (sync_kind, resizes) = if deployment.spec.paused || !rescaled.is_empty() {
            (SyncKind::Scaling, rescaled)
        } else {
            (SyncKind::Rolling, self.roll(&mut state, cx).await?)
        };
        // `kubectl rollout status --revision` fails unless it finds the new revision at its first look. So that is
        // written before any other step, as in stock's `getNewReplicaSet`. The write queues the key again, and that
        // reconcile writes the status.
        let announced = match state.unrecorded_revision() {
            Some(_) => Some(self.report(&state, sync_kind, cx).await),
            None => None,
        };
        let frees_room =
            sync_kind == SyncKind::Rolling && resizes.iter().any(|step| step.replicas < step.set.spec.replicas);
        for step in resizes {
            state.replace(resize(deployment, &step, cx).await?);
        }
        if frees_room && !deployment.spec.recreates() {
            self.use_room(&mut state, cx).await?;
        }
        match announced {
            Some(outcome) => outcome?,
            None => self.report(&state, sync_kind, cx).await?,
        }

        if deployment.spec.paused || state.is_complete() {
            for set in state.surplus() {
                cx.api::<ReplicaSet>().delete(&set.meta, Deletion::default()).await?;
            }
        }
        Ok(())
    }
}

impl Deployments {
    /// Creates the new ReplicaSet when its time has come, and returns the rollout's next step.
    async fn roll(&self, state: &mut DeploymentState<'_>, cx: &Context) -> Result<Vec<Resize>> {
        if state.deployment.spec.recreates() {
            let stops = rollout::stop_old(state);
            if !stops.is_empty() || self.old_pods_run(state, cx).await? {
                return Ok(stops);
            }
        }
        self.ensure_new_set(state, cx).await?;
        Ok(rollout::advance(state))
    }

    /// Grows the new set right after old ones have shrunk. With a backlog, the next reconcile of this key would come
    /// only after all the pod and status writes that this one causes.
    async fn use_room(&self, state: &mut DeploymentState<'_>, cx: &Context) -> Result {
        let Some(new) = &state.new else { return Ok(()) };
        // Only statuses may have changed while the old sets were written.
        let is_as_it_was = |was: &Meta, now: &Meta| {
            (&was.uid, was.generation, was.controller()) == (&now.uid, now.generation, now.controller())
        };
        let meta = &state.deployment.meta;
        if self.deployments.get(&meta.key()).is_some_and(|latest| is_as_it_was(meta, &latest.meta))
            && let Some(new) = self.sets.get(&new.meta.key()).filter(|latest| is_as_it_was(&new.meta, &latest.meta))
        {
            state.replace(new);
            if let Some(growth) = rollout::grow_new(state) {
                state.replace(resize(state.deployment, &growth, cx).await?);
            }
        }
        Ok(())
    }

    async fn ensure_new_set(&self, state: &mut DeploymentState<'_>, cx: &Context) -> Result {
        match state.new {
            Some(_) => Ok(()),
            // Boxed, so that this rare path does not add to the size of every reconcile.
            None => Box::pin(new_set::create(state, &self.sets, &self.holds, cx)).await,
        }
    }

    /// Whether a pod of an old ReplicaSet may still run, or be about to.
    async fn old_pods_run(&self, state: &DeploymentState<'_>, cx: &Context) -> Result<bool> {
        let spec = &state.deployment.spec;
        if state.new.as_ref().is_some_and(|new| new.spec.replicas == spec.replicas) {
            // Nothing waits for the answer.
            return Ok(false);
        }
        for set in &state.old {
            if !state::is_drained(set) || self.pods.controlled_by(&set.meta).iter().any(|pod| !pod.is_finished()) {
                return Ok(true);
            }
        }
        let layout = cx.layout();
        for set in state.old.iter().filter(|set| cx.shard() != set.meta.locate(ReplicaSet::KIND, &layout).slot.into()) {
            let query = Query::in_namespace(set.meta.namespace.clone()).matching(&set.spec.selector);
            let pods = cx.api::<Pod>().list(&query).await?;
            if pods.iter().any(|pod| pod.meta.is_controlled_by(&set.meta.uid) && !pod.is_finished()) {
                cx.wake_after(REMOTE_POLL);
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Writes the status, and with it the annotation that names the present revision.
    async fn report(&self, state: &DeploymentState<'_>, sync_kind: SyncKind, cx: &Context) -> Result {
        let deployment = state.deployment;
        let mut status = progress::status(state, sync_kind, cx.now());
        if self.counts_terminating {
            status.terminating_replicas = state.terminating();
        }
        if let Some(time) = progress::deadline(deployment, &status).filter(|_| sync_kind == SyncKind::Rolling) {
            cx.wake_at(time);
        }
        let revision = state.unrecorded_revision();
        if status == deployment.status && revision.is_none() {
            return Ok(());
        }
        // A pause and a collision leave no trace but in the status, so a later reconcile could not tell of them.
        let is_derivable = !deployment.spec.paused && status.collision_count == deployment.status.collision_count;
        // No rollout waits for the count of terminating pods.
        let terminating_replicas = deployment.status.terminating_replicas;
        let is_news = DeploymentStatus { terminating_replicas, ..status.clone() } != deployment.status;
        let may_wait = !is_news || (is_derivable && !state.is_complete());
        if may_wait && revision.is_none() && cx.defer() {
            return Ok(());
        }
        let (mut meta, mut api) = (deployment.meta.clone(), cx.api::<Deployment>());
        if let Some(revision) = revision {
            meta.annotations.insert(annotations::REVISION, revision);
            api = api.with_priority(Priority::Normal);
        }
        api.update_status(&meta, &status).await.map(drop)
    }
}

async fn resize(deployment: &Deployment, Resize { set, replicas }: &Resize, cx: &Context) -> Result<Arc<ReplicaSet>> {
    let patch = json!({"metadata": {"annotations": annotations::sizes(deployment)}, "spec": {"replicas": replicas}});
    let resized = cx.api::<ReplicaSet>().patch(&set.meta, Patch::Merge(patch)).await?;
    record_scaling(deployment, &set.meta.name, set.spec.replicas, *replicas, cx);
    Ok(resized)
}

fn record_scaling(deployment: &Deployment, set: &str, from: u32, to: u32, cx: &Context) {
    if from != to {
        let message = format!("Scaled {} replica set {set} from {from} to {to}", if to > from { "up" } else { "down" });
        cx.event(Deployment::KIND, &deployment.meta, EventType::Normal, "ScalingReplicaSet", message);
    }
}

impl Workload for Deployment {
    fn selector(&self) -> &Selector {
        &self.spec.selector
    }
}
