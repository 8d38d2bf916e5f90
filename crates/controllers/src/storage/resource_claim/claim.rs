//! Removes finished pods and groups from a claim's `reservedFor`, and deallocates its devices after the last.

use serde_json::{Value, json};
use shoal_runtime::{
    Cache, Context, Deletion, Meta, ObjectKey, Patch, Resource, Result,
    kinds::{Pod, ResourceClaim, pod_group::PodGroup, resource_claim::Consumer},
};

use super::{ResourceClaims, is_done};
use crate::storage::{RECHECK, beside};

/// The scheduler's mark on a claim that it has allocated.
const FINALIZER: &str = "resource.kubernetes.io/delete-protection";

/// What to change in a claim.
#[derive(Debug, Default, PartialEq)]
struct ClaimCleanup {
    status: Option<Value>,
    removes_finalizer: bool,
}

/// `remaining` are the consumers that may still run.
fn cleanup(claim: &ResourceClaim, remaining: &[&Consumer]) -> ClaimCleanup {
    let has_shrunk = remaining.len() < claim.status.reserved_for.len();
    // The scheduler sets the finalizer before it allocates, so a claim that was never reserved may be on its way there.
    let is_over = remaining.is_empty() && (has_shrunk || claim.meta.is_terminating());
    let frees = is_over && claim.meta.has_finalizer(FINALIZER);
    let status = match frees && claim.status.allocation.is_some() {
        true => Some(json!({"reservedFor": null, "allocation": null})),
        false => has_shrunk.then(|| json!({"reservedFor": remaining})),
    };
    ClaimCleanup { status, removes_finalizer: frees }
}

impl ResourceClaims {
    pub(super) async fn tidy(&self, key: &ObjectKey, cx: &Context) -> Result {
        let Some(claim) = self.claims.get(key) else { return Ok(()) };
        let mut remaining = Vec::new();
        for consumer in &claim.status.reserved_for {
            if self.may_run(consumer, &claim.meta, cx).await? {
                remaining.push(consumer);
            }
        }
        let ClaimCleanup { status, removes_finalizer } = cleanup(&claim, &remaining);
        let (api, mut latest) = (cx.api::<ResourceClaim>(), claim.clone());
        if let Some(status) = status {
            latest = api.patch_status(&latest.meta, Patch::Merge(json!({"status": status}))).await?;
        }
        if removes_finalizer {
            latest = api.remove_finalizer(&latest.meta, FINALIZER).await?;
        }
        if remaining.is_empty() && !latest.meta.is_terminating() && self.has_outlived_its_pod(&latest.meta) {
            api.delete(&latest.meta, Deletion::default()).await?;
        }
        Ok(())
    }

    /// A consumer of a kind that we know nothing of is kept.
    async fn may_run(&self, consumer: &Consumer, claim: &Meta, cx: &Context) -> Result<bool> {
        match self.sharing_groups() {
            _ if consumer.is(Pod::KIND) => is_there(&self.pods, consumer, claim, |pod| !is_done(pod), cx).await,
            Some(groups) if consumer.is(PodGroup::KIND) => is_there(groups, consumer, claim, |_| true, cx).await,
            _ => Ok(true),
        }
    }

    /// The garbage collector sees to the claims of a pod that is gone, but a finished one may stay for long.
    fn has_outlived_its_pod(&self, claim: &Meta) -> bool {
        let owner = claim.controller_key(Pod::KIND).and_then(|key| self.pods.get(&key));
        owner.is_some_and(|pod| claim.is_controlled_by(&pod.meta.uid) && is_done(&pod))
    }
}

/// Whether the consumer exists, and `is_live`. The scheduler may have seen one that our cache has not.
async fn is_there<K: Resource>(
    cache: &Cache<K>,
    consumer: &Consumer,
    claim: &Meta,
    is_live: fn(&K) -> bool,
    cx: &Context,
) -> Result<bool> {
    let key = beside(claim, &consumer.name);
    if let Some(cached) = cache.get(&key).filter(|it| it.meta().uid == consumer.uid) {
        return Ok(is_live(&cached));
    }
    cx.wake_after(RECHECK);
    Ok(cx.api::<K>().find(&key).await?.is_some_and(|it| it.meta().uid == consumer.uid && is_live(&it)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allocated(finalizer: &str, consumers: usize) -> ResourceClaim {
        let status = json!({"allocation": {}, "reservedFor": vec![Consumer::default(); consumers]});
        serde_json::from_value(json!({"metadata": {"finalizers": [finalizer]}, "status": status})).unwrap()
    }

    #[test]
    fn a_claim_that_nobody_has_used_yet_stays_allocated() {
        assert_eq!(cleanup(&allocated(FINALIZER, 0), &[]), ClaimCleanup::default());
    }

    #[test]
    fn only_what_the_scheduler_allocated_is_freed() {
        let freed =
            ClaimCleanup { status: Some(json!({"reservedFor": null, "allocation": null})), removes_finalizer: true };
        assert_eq!(cleanup(&allocated(FINALIZER, 1), &[]), freed);
        let kept = ClaimCleanup { status: Some(json!({"reservedFor": []})), removes_finalizer: false };
        assert_eq!(cleanup(&allocated("example.com/other", 1), &[]), kept);
    }
}
