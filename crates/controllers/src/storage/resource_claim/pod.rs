//! Gives a pod its claims, and reserves them if it was bound to its node without the scheduler.

use serde_json::json;
use shoal_runtime::{
    Context, Error, ObjectKey, Patch, Priority, Resource, Result, Text,
    kinds::{
        ClaimOrigin, Pod, PodResourceClaim, ResourceClaim,
        pod_group::PodGroup,
        resource_claim::{Consumer, GroupSharing},
    },
};

use super::{
    ResourceClaims, group, is_done,
    template::{ClaimStatuses, Owner},
};
use crate::storage::beside;

/// The most that the API server accepts in `status.reservedFor`.
const MAX_CONSUMERS: usize = 256;

impl ResourceClaims {
    pub(super) async fn equip_pod(&self, key: &ObjectKey, cx: &Context) -> Result {
        let Some(pod) = self.pods.get(key).filter(|pod| !pod.meta.is_terminating() && !is_done(pod)) else {
            return Ok(());
        };
        let group = if pod.pod_group.is_empty() || !group::is_heeded(self.features) {
            None
        } else {
            // Only the group can say which claims are shared. Its arrival queues the pod again.
            let Some(group) = self.group(&beside(&pod.meta, &pod.pod_group)) else { return Ok(()) };
            Some(group)
        };
        let entries = pod.resource_claims.iter().filter(|entry| !entry.is_for_extended_resources());
        let entries: Vec<_> =
            entries.map(|it| (it, group.as_deref().filter(|group| group::shares(group, it)))).collect();

        let (owner, mut statuses) = (Owner { kind: Pod::KIND, meta: &pod.meta }, ClaimStatuses::default());
        for &(entry, shared_by) in &entries {
            let new = match shared_by {
                Some(group) => self.share(&pod, entry, group),
                None => self.provide(owner, entry, cx).await,
            };
            statuses.push(entry, new.inspect_err(|error| owner.warn(entry, error, cx))?);
        }
        if let Some(patch) = statuses.into_patch() {
            // The scheduler is waiting for this. The change queues the pod again.
            return cx.api::<Pod>().with_priority(Priority::Normal).patch_status(&pod.meta, patch).await.map(drop);
        }
        for (entry, shared_by) in entries {
            self.reserve(&pod, entry, shared_by, cx).await?;
        }
        Ok(())
    }

    /// The name of the claim that was made for the group, if the pod's status has yet to give it.
    fn share(&self, pod: &Pod, entry: &PodResourceClaim, group: &PodGroup) -> Result<Option<Text>> {
        let ClaimOrigin::Template { made, .. } = &entry.origin else { return Ok(None) };
        let sharing = GroupSharing::from(self.features);
        let claim = made.as_ref().and_then(|name| self.claims.get(&beside(&pod.meta, name)));
        if claim.is_some_and(|claim| claim.was_made_for(pod, sharing)) {
            return Ok(None);
        }
        if sharing == GroupSharing::Off {
            let name = &entry.name;
            return Err(Error::failed(format!(
                "claim {name} is a PodGroup claim but the DRAWorkloadResourceClaims feature is disabled"
            )));
        }
        let shared = group::entries(group).find(|shared| shared.name == entry.name);
        Ok(shared.and_then(|shared| shared.made().cloned()).filter(|name| Some(name) != made.as_ref()))
    }

    async fn reserve(&self, pod: &Pod, entry: &PodResourceClaim, shared_by: Option<&PodGroup>, cx: &Context) -> Result {
        let sharing = GroupSharing::from(self.features);
        let consumer = match (shared_by, sharing) {
            (None, _) => Consumer::new(Pod::KIND, &pod.meta),
            (Some(group), GroupSharing::On) => Consumer::new(PodGroup::KIND, &group.meta),
            (Some(_), GroupSharing::Off) => return Ok(()),
        };
        let Some(claim) = entry.claim().and_then(|name| self.claims.get(&beside(&pod.meta, name))) else {
            return Ok(());
        };
        if needs_reserving(&claim, pod, sharing) && (entry.made().is_none() || claim.was_made_for(pod, sharing)) {
            let consumers = [&claim.status.reserved_for[..], &[consumer]].concat();
            let patch = Patch::Merge(json!({"status": {"reservedFor": consumers}}));
            cx.api::<ResourceClaim>().patch_status(&claim.meta, patch).await?;
        }
        Ok(())
    }
}

fn needs_reserving(claim: &ResourceClaim, pod: &Pod, sharing: GroupSharing) -> bool {
    !pod.node_name.is_empty()
        && claim.status.allocation.is_some()
        && claim.status.reserved_for.len() < MAX_CONSUMERS
        && !claim.is_reserved_for(pod, sharing)
}
