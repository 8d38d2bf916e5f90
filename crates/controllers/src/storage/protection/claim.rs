//! Keeps a PersistentVolumeClaim while a pod on a node uses it.
//!
//! A key is a namespace, so that one live list of its pods clears all the claims that are waiting.

use futures::future::join_all;
use serde::Serialize;
use shoal_runtime::{
    Cache, Change, Context, Controller, Meta, ObjectKey, Query, Registration, Result, Scope,
    kinds::{PersistentVolumeClaim, Pod},
};

use super::{BATCH, CLAIMS_ACCOUNT, FinalizerAction, Protected, settle, unused};
use crate::{
    Settings,
    requests::WithSpec,
    settings::Gate,
    storage::{RECHECK, beside, names_claim, owns_claim},
};

pub(crate) fn register(settings: &Settings) -> Registration {
    let protection = Registration::new(|setup| {
        setup.widen_for(|claim: &PersistentVolumeClaim| claim.meta.is_terminating());
        let claims = setup.watch(|change: Change<&PersistentVolumeClaim>, keys| {
            if change.versions().any(|claim| claim.duty().is_some()) {
                keys.add(ObjectKey::cluster_scoped(change.latest().meta.namespace.clone()));
            }
        });
        let pods = setup.watch_with(&claims, |known, change: Change<&Pod>, keys| {
            let Some(old) = change.before() else { return };
            let mut claims = old.volume_claims().filter_map(|name| known.get(&beside(&old.meta, &name)));
            if claims.any(|claim| claim.duty().is_some() && change.after().is_none_or(|new| !holds(new, &claim.meta))) {
                keys.add(ObjectKey::cluster_scoped(old.meta.namespace.clone()));
            }
        });
        ClaimProtection { claims, pods }
    });
    match settings.features.has(Gate::PersistentVolumeClaimUnusedSinceTime) {
        true => protection.and(unused::register(settings.features)),
        false => protection,
    }
}

struct ClaimProtection {
    claims: Cache<PersistentVolumeClaim>,
    pods: Cache<Pod>,
}

impl Protected for PersistentVolumeClaim {
    const FINALIZER: &'static str = "kubernetes.io/pvc-protection";

    fn contents(&self) -> impl Serialize + Send + Sync {
        WithSpec { spec: &self.spec }
    }
}

/// An unscheduled pod does not protect the claim, as no kubelet starts a pod whose claim is terminating. A pod lets go
/// of its own claim once its kubelet has: if it is deleted in the foreground, it waits for that claim.
fn holds(pod: &Pod, claim: &Meta) -> bool {
    let is_shut_down = pod.meta.is_terminating() && pod.meta.deletion_grace_period_seconds == Some(0);
    !pod.node_name.is_empty() && (names_claim(pod, claim) || (owns_claim(pod, claim) && !is_shut_down))
}

impl ClaimProtection {
    fn is_known_to_be_held(&self, claim: &Meta) -> bool {
        self.pods.indexed(Pod::using_volume_claim(&claim.namespace, &claim.name)).iter().any(|pod| holds(pod, claim))
    }
}

impl Controller for ClaimProtection {
    const NAME: &'static str = "persistentvolumeclaim-protection";
    const ACCOUNT: Option<&'static str> = Some(CLAIMS_ACCOUNT);
    const SCOPE: Scope = Scope::Home;

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let mut due = self.claims.in_namespace(&key.name);
        due.retain(|claim| {
            claim.duty().is_some_and(|duty| duty == FinalizerAction::Add || !self.is_known_to_be_held(&claim.meta))
        });
        // A claim that cannot be written must not keep the others out of every batch.
        cx.rng().shuffle(&mut due);
        due.truncate(BATCH);

        let live_pods = match due.iter().any(|claim| claim.meta.is_terminating()) {
            true => cx.api::<Pod>().list(&Query::in_namespace(key.name.clone())).await?,
            false => Vec::new(),
        };
        let writes = due.iter().map(|claim| {
            let in_use = live_pods.iter().any(|pod| holds(pod, &claim.meta));
            if in_use {
                cx.wake_after(RECHECK);
            }
            settle(&**claim, in_use, cx)
        });
        join_all(writes.collect::<Vec<_>>()).await.into_iter().collect()
    }
}
