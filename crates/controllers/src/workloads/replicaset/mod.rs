//! Keeps the right number of pods for each ReplicaSet, and for each ReplicationController.

mod status;
mod victims;

use std::sync::Arc;

use shoal_runtime::{
    Cache, Class, Context, Controller, Meta, ObjectKey, Query, Registration, Result, Scope, Selector, Text,
    kinds::{Pod, ReplicaSet, ReplicaSetStatus, ReplicationController},
};

use self::status::Scaling;
use super::{
    Workload,
    controller_ref::{candidates, claim, wake_for_pod},
    new_pod::NewPod,
    pod_control::{PodControl, delete_pods},
};
use crate::{Settings, settings::Gate};

/// The most pods that one reconcile creates or deletes, so that an edit of a huge set is noticed. It is stock's figure.
const BURST: usize = 500;

/// The place of every pod, as any can replace any other.
const ANYWHERE: &str = "";

pub(crate) fn register(settings: &Settings) -> Registration {
    let counts_terminating = settings.features.has(Gate::DeploymentReplicaSetTerminatingReplicas);
    ReplicaSetController::<ReplicaSet>::registration(counts_terminating)
}

pub(crate) fn register_replication_controllers() -> Registration {
    let counts_terminating = false;
    ReplicaSetController::<ReplicationController>::registration(counts_terminating)
}

/// A kind that can be read as a ReplicaSet.
trait ReplicaSetLike: Workload {
    const CONTROLLER: &'static str;
    const ACCOUNT: &'static str;
    const CLASS: Class;

    fn as_set(&self) -> &ReplicaSet;
}

struct ReplicaSetController<W> {
    sets: Cache<W>,
    pods: Cache<Pod>,
    control: PodControl,
    counts_terminating: bool,
}

impl<W: ReplicaSetLike> Controller for ReplicaSetController<W> {
    const NAME: &'static str = W::CONTROLLER;
    const ACCOUNT: Option<&'static str> = Some(W::ACCOUNT);
    const SCOPE: Scope = Scope::Slot(W::CLASS);

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let Some(owner) = self.sets.get(key) else {
            self.control.forget(key);
            return Ok(());
        };
        let set = owner.as_set();
        let (pods, mut inactive) = by_activity(candidates(&self.pods, &set.meta));
        let mut pods = claim(cx, &*owner, pods).await?;
        self.control.observe(&set.meta);

        let (scaling, scaled) = self.scale(&owner, &pods, cx).await;
        if scaling != Scaling::None {
            (pods, inactive) = by_activity(self.pods.controlled_by(&set.meta));
        }

        let now = cx.now();
        let (status, next_availability) = status::of(set, &pods, scaling, &scaled, now);
        let terminating_replicas = self.counts_terminating.then(|| status::terminating(set, &inactive));
        let status = ReplicaSetStatus { terminating_replicas, ..status };
        if let Some(time) = next_availability {
            cx.wake_at(time);
        }
        if status != set.status && !(status::may_wait(set, &status) && cx.defer()) {
            return scaled.and(cx.api::<W>().update_status(&set.meta, &status).await.map(drop));
        }
        scaled
    }
}

impl<W: ReplicaSetLike> ReplicaSetController<W> {
    fn registration(counts_terminating: bool) -> Registration {
        Registration::new(move |setup| {
            let sets: Cache<W> = setup.watch_primary();
            let pods = setup.watch_with(&sets, wake_for_pod);
            Self { sets, control: PodControl::new(pods.clone()), pods, counts_terminating }
        })
    }

    async fn scale(&self, owner: &W, pods: &[Arc<Pod>], cx: &Context) -> (Scaling, Result) {
        let set = owner.as_set();
        let wanted = set.spec.replicas as usize;
        let difference = match wanted.checked_sub(pods.len()) {
            Some(missing) => missing.saturating_sub(self.control.backing_off(cx, &set.meta, ANYWHERE)),
            None => pods.len() - wanted,
        };
        let difference = difference.min(BURST);
        if difference == 0 || set.meta.is_terminating() {
            (Scaling::None, Ok(()))
        } else if pods.len() < wanted {
            let created = match NewPod::from_template(owner, &set.spec.template) {
                Ok(pod) => self.control.create(cx, owner, &pod, vec![(); difference], |pod, ()| Ok(pod)).await,
                Err(error) => Err(error),
            };
            (Scaling::Up, created)
        } else {
            let thin_out = async {
                let victims = victims::choose(pods, &self.relatives(&set.meta, cx).await?, difference, cx.now());
                delete_pods(cx, owner, &victims).await
            };
            (Scaling::Down, thin_out.await)
        }
    }

    /// The active pods of all the sets that have the same controller, such as a Deployment.
    async fn relatives(&self, set: &Meta, cx: &Context) -> Result<Vec<Arc<Pod>>> {
        let Some(reference) = set.controller() else { return Ok(Vec::new()) };
        let layout = cx.layout();
        // A workload's sets stay together. Those of any other controller may be anywhere in a split namespace.
        if layout.is_split(&set.namespace) && Class::of(reference.group(), &reference.kind) == Class::Other {
            let everything = Query::in_namespace(set.namespace.clone());
            let mut siblings = cx.api_for(W::KIND).list(&everything).await?;
            siblings.retain(|sibling| sibling.meta.is_controlled_by(&reference.uid));
            if siblings.iter().any(|sibling| cx.shard() != sibling.meta.locate(W::KIND, &layout).slot.into()) {
                let is_kin = |pod: &Pod| siblings.iter().any(|sibling| pod.meta.is_controlled_by(&sibling.meta.uid));
                let pods = cx.api::<Pod>().list(&everything).await?;
                return Ok(active(pods.into_iter().filter(is_kin).map(Arc::new).collect()));
            }
        }
        let controller = Meta { uid: reference.uid.clone(), namespace: set.namespace.clone(), ..Meta::default() };
        let siblings = self.sets.controlled_by(&controller);
        Ok(active(siblings.iter().flat_map(|sibling| self.pods.controlled_by(sibling.meta())).collect()))
    }
}

fn active(mut pods: Vec<Arc<Pod>>) -> Vec<Arc<Pod>> {
    pods.retain(|pod| pod.is_active());
    pods
}

/// The active pods, and the rest.
fn by_activity(mut pods: Vec<Arc<Pod>>) -> (Vec<Arc<Pod>>, Vec<Arc<Pod>>) {
    let inactive = pods.extract_if(.., |pod| !pod.is_active()).collect();
    (pods, inactive)
}

impl Workload for ReplicaSet {
    fn selector(&self) -> &Selector {
        &self.spec.selector
    }

    fn place_of(_: &Pod) -> Option<Text> {
        Some(ANYWHERE.into())
    }
}

impl ReplicaSetLike for ReplicaSet {
    const CONTROLLER: &'static str = "replicaset";
    const ACCOUNT: &'static str = "replicaset-controller";
    const CLASS: Class = Class::ReplicaSet;

    fn as_set(&self) -> &ReplicaSet {
        self
    }
}

impl Workload for ReplicationController {
    fn selector(&self) -> &Selector {
        &self.0.spec.selector
    }

    fn place_of(_: &Pod) -> Option<Text> {
        Some(ANYWHERE.into())
    }
}

impl ReplicaSetLike for ReplicationController {
    const CONTROLLER: &'static str = "replicationcontroller";
    const ACCOUNT: &'static str = "replication-controller";
    const CLASS: Class = Class::Workload;

    fn as_set(&self) -> &ReplicaSet {
        &self.0
    }
}
