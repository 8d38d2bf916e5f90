//! Keeps each claim's `Unused` condition, from which clean-up tools learn how long no pod has needed it.
//!
//! Those tools delete data, so a claim is called unused only after a live list of pods. A key is a namespace, so that
//! its claims share that list.

use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use serde_json::{Map, Value, json};
use shoal_runtime::{
    Cache, Change, Context, Controller, Keys, Meta, ObjectKey, Query, Registration, Result, Scope, Truth,
    kinds::{
        PersistentVolumeClaim, Pod, WorkloadCondition,
        persistent_volume_claim::{ClaimPhase, UNUSED},
    },
};

use super::{BATCH, CLAIMS_ACCOUNT};
use crate::{
    settings::Features,
    storage::{RECHECK, has_stopped, uses_claim},
};

/// Changes within this time share a pass. So a claim that comes with its pod is written once, and one whose pod is
/// replaced at once is not written at all.
const BATCH_PERIOD: Duration = Duration::from_millis(500);

/// Whether a claim's condition is kept up to date.
type IsTracked = fn(&PersistentVolumeClaim) -> bool;

pub(super) fn register(features: Features) -> Registration {
    let is_tracked = tracking(features);
    let wake = |about: &Meta, keys: &Keys| {
        keys.add_after(ObjectKey::cluster_scoped(about.namespace.clone()), BATCH_PERIOD);
    };
    Registration::new(move |setup| {
        setup.widen_for(is_tracked);
        let claims = setup.watch(move |change: Change<&PersistentVolumeClaim>, keys| {
            // An ephemeral volume's claim is in use only while its pod controls it.
            let differs = |old: &PersistentVolumeClaim, new: &PersistentVolumeClaim| {
                old.status.unused != new.status.unused || old.meta.owner_references != new.meta.owner_references
            };
            if let Some(new) = change.after().filter(|new| is_tracked(new))
                && change.before().is_none_or(|old| !is_tracked(old) || differs(old, new))
            {
                wake(&new.meta, keys);
            }
        });
        let pods = setup.watch(move |change: Change<&Pod>, keys| {
            let needs_claims = |pod: &Pod| pod.volume_claims().next().is_some() && !has_stopped(pod);
            if change.before().is_some_and(needs_claims) != change.after().is_some_and(needs_claims) {
                wake(&change.latest().meta, keys);
            }
        });
        ClaimUse { claims, pods, is_tracked }
    })
}

/// From 1.37 a claim is left alone until it is bound, as the binder's writes would conflict with ours.
fn tracking(features: Features) -> IsTracked {
    match features.since(37) {
        true => |claim| !claim.meta.is_terminating() && claim.status.phase == ClaimPhase::Bound,
        false => |claim| !claim.meta.is_terminating(),
    }
}

/// Unlike with the finalizer, an unscheduled pod counts and a finished one does not.
fn needs(pod: &Pod, claim: &Meta) -> bool {
    !has_stopped(pod) && uses_claim(pod, claim)
}

struct ClaimUse {
    claims: Cache<PersistentVolumeClaim>,
    pods: Cache<Pod>,
    is_tracked: IsTracked,
}

impl ClaimUse {
    fn seems_unused(&self, claim: &Meta) -> bool {
        !self.pods.indexed(Pod::using_volume_claim(&claim.namespace, &claim.name)).iter().any(|pod| needs(pod, claim))
    }
}

impl Controller for ClaimUse {
    const NAME: &'static str = "persistentvolumeclaim-protection-unused";
    const ACCOUNT: Option<&'static str> = Some(CLAIMS_ACCOUNT);
    const SCOPE: Scope = Scope::Home;

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let mut due = Vec::new();
        for claim in self.claims.in_namespace(&key.name).into_iter().filter(|claim| (self.is_tracked)(claim)) {
            let seems_unused = self.seems_unused(&claim.meta);
            due.extend((claim.status.unused != seems_unused.into()).then_some((claim, seems_unused)));
        }
        // A claim that cannot be written must not keep the others out of every batch.
        cx.rng().shuffle(&mut due);
        due.truncate(BATCH);

        let live_pods = match due.iter().any(|&(_, seems_unused)| seems_unused) {
            true => cx.api::<Pod>().list(&Query::in_namespace(key.name.clone())).await?,
            false => Vec::new(),
        };
        let writes = due.iter().map(|(claim, seems_unused)| {
            let is_unused = *seems_unused && !live_pods.iter().any(|pod| needs(pod, &claim.meta));
            if is_unused != *seems_unused {
                cx.wake_after(RECHECK);
            }
            record(claim, is_unused, cx)
        });
        join_all(writes.collect::<Vec<_>>()).await.into_iter().collect()
    }
}

async fn record(claim: &PersistentVolumeClaim, is_unused: bool, cx: &Context) -> Result {
    if claim.status.unused == is_unused.into() {
        return Ok(());
    }
    // The account may not patch the status.
    let status = with_condition(claim.status_fields()?, is_unused, cx.now());
    cx.api::<PersistentVolumeClaim>().update_status(&claim.meta, &status).await.map(drop)
}

fn with_condition(mut status: Map<String, Value>, is_unused: bool, now: Timestamp) -> Map<String, Value> {
    let (reason, message) = match is_unused {
        true => ("NoPodsUsingPVC", "No pods are currently referencing this PVC"),
        false => ("PodUsingPVC", "A pod is currently referencing this PVC"),
    };
    let condition = json!(WorkloadCondition::new(UNUSED, Truth::from(is_unused), reason, message, now));
    let mut conditions = status.get("conditions").and_then(Value::as_array).cloned().unwrap_or_default();
    match conditions.iter_mut().find(|earlier| earlier["type"] == UNUSED) {
        Some(earlier) => *earlier = condition,
        None => conditions.push(condition),
    }
    status.insert("conditions".into(), conditions.into());
    status
}

#[cfg(test)]
mod tests {
    use shoal_sharding::KubeVersion;

    use super::*;
    use crate::storage::testing::claim;

    #[test]
    fn from_1_37_only_a_bound_claim_is_tracked() {
        let claims = [
            json!({"status": {"phase": "Pending"}}),
            json!({"status": {"phase": "Bound"}}),
            json!({"status": {"phase": "Bound"}, "metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}),
        ]
        .map(claim);
        let tracked = |minor| claims.each_ref().map(tracking(Features::of(KubeVersion::v1(minor))));
        assert_eq!([36, 37].map(tracked), [[true, true, false], [false, true, false]]);
    }

    #[test]
    fn the_condition_keeps_its_place_and_all_that_others_wrote() {
        let resizing = json!({"type": "Resizing", "status": "True", "fromTheFuture": 1});
        let used = claim(json!({"status": {"conditions": [{"type": UNUSED, "status": "False"}, resizing], "new": 2}}));
        let status = with_condition(used.status_fields().unwrap(), true, Timestamp::UNIX_EPOCH);
        assert_eq!([&status["conditions"][1], &status["new"]], [&resizing, &json!(2)]);
        let unused = claim(json!({"status": status}));
        assert_eq!([used.status.unused, unused.status.unused], [Truth::False, Truth::True]);
    }
}
