//! How many pods a budget should have: the sum of the scales of its pods' controllers.

use std::sync::Arc;

use shoal_runtime::{
    Cache, Change, Context, Discovery, Meta, ObjectKey, OwnerReference, Resource, Result, Setup, Uid,
    kinds::{Deployment, Pod, ReplicaSet, ReplicationController, StatefulSet, disruption_budget::DisruptionBudget},
};
use shoal_seams::{HashMap, HashSet};

use super::status::needs_scale;
use crate::policy::resolve;

pub(super) enum Expected {
    Pods(u32),
    /// A controller is missing or has no scale. This is stock's way of saying which.
    Unknowable(String),
}

pub(super) struct Owners {
    deployments: Scales<Deployment>,
    replica_sets: Scales<ReplicaSet>,
    replication_controllers: Scales<ReplicationController>,
    stateful_sets: Scales<StatefulSet>,
    discovery: Discovery,
}

/// A cached kind whose objects have a number of replicas.
struct Scales<R> {
    cache: Cache<R>,
    replicas: fn(&R) -> u32,
}

impl<R: Resource> Scales<R> {
    fn watch(setup: &mut Setup, budgets: &Cache<DisruptionBudget>, replicas: fn(&R) -> u32) -> Self {
        let cache = setup.watch_with(budgets, move |budgets, change: Change<&R>, keys| {
            let [before, after] = [change.before(), change.after()]
                .map(|it| it.map(|it| (replicas(it), it.meta().controller().map(|controller| &controller.uid))));
            if before != after && !matches!(change, Change::Existing(_)) {
                let budgets = budgets.in_namespace(&change.latest().meta().namespace);
                keys.add_all(budgets.iter().filter(|it| needs_scale(&it.spec)).map(|it| it.meta.key()));
            }
        });
        Self { cache, replicas }
    }

    fn controller_of(&self, child: &Meta) -> Option<Arc<R>> {
        self.cache.get(&child.controller_key(R::KIND)?).filter(|owner| child.is_controlled_by(&owner.meta().uid))
    }

    fn scale_above(&self, child: &Meta) -> Option<(Uid, u32)> {
        self.controller_of(child).map(|owner| (owner.meta().uid.clone(), (self.replicas)(&owner)))
    }
}

impl Owners {
    pub(super) fn watch(setup: &mut Setup, budgets: &Cache<DisruptionBudget>) -> Self {
        Self {
            deployments: Scales::watch(setup, budgets, |it| it.spec.replicas),
            replica_sets: Scales::watch(setup, budgets, |it| it.spec.replicas),
            replication_controllers: Scales::watch(setup, budgets, |it| it.0.spec.replicas),
            stateful_sets: Scales::watch(setup, budgets, |it| it.spec.replicas),
            discovery: setup.discovery(),
        }
    }

    /// Pods without a controller add nothing.
    pub(super) async fn expected(&self, cx: &Context, pods: &[Arc<Pod>]) -> Result<Expected> {
        let mut pods: Vec<_> = pods.iter().filter_map(|pod| Some((&pod.meta, pod.meta.controller()?))).collect();
        // A failure must name the same pod each time, or each reconcile would write a new status.
        pods.sort_unstable_by_key(|(pod, _)| &pod.name);
        let (mut seen, mut scales) = (HashSet::default(), HashMap::default());
        for (pod, controller) in pods.into_iter().filter(|(_, controller)| seen.insert(&controller.uid)) {
            let (owner, replicas) = match self.cached(pod) {
                Some(found) => found,
                None => match self.live(cx, pod, controller).await? {
                    Expected::Pods(replicas) => (controller.uid.clone(), replicas),
                    unknowable => return Ok(unknowable),
                },
            };
            scales.insert(owner, replicas);
        }
        Ok(Expected::Pods(scales.into_values().fold(0, u32::saturating_add)))
    }

    /// A Deployment stands for all its ReplicaSets, so that a rollout's surge does not raise the count.
    fn cached(&self, pod: &Meta) -> Option<(Uid, u32)> {
        (self.replica_sets.controller_of(pod).and_then(|set| self.deployments.scale_above(&set.meta)))
            .or_else(|| self.replica_sets.scale_above(pod))
            .or_else(|| self.stateful_sets.scale_above(pod))
            .or_else(|| self.replication_controllers.scale_above(pod))
    }

    async fn live(&self, cx: &Context, pod: &Meta, controller: &OwnerReference) -> Result<Expected> {
        let OwnerReference { api_version, kind, name, uid, .. } = controller;
        let Some(kind) = resolve(&self.discovery, api_version, kind).await? else {
            return Ok(Expected::Unknowable(format!("no matches for kind {kind:?} in version {api_version:?}")));
        };
        let (api, key) = (cx.api_for(&kind), ObjectKey::new(pod.namespace.clone(), name.clone()));
        Ok(match api.scale(&key).await {
            Ok(scale) if scale.meta.uid == *uid => Expected::Pods(scale.wanted),
            Err(error) if !error.is_not_found() => return Err(error),
            Err(_) if api.get(&key).await?.is_some() => {
                Expected::Unknowable(format!("{kind} does not implement the scale subresource"))
            }
            _ => Expected::Unknowable(format!("found no controllers for pod {:?}", pod.name)),
        })
    }
}
