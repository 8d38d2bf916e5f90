//! Volumes and devices: binding claims to them, attaching them, and keeping them while they are in use.

pub(crate) mod attach_detach;
pub(crate) mod binder;
pub(crate) mod ephemeral;
pub(crate) mod expander;
pub(crate) mod pool_status;
pub(crate) mod protection;
pub(crate) mod resource_claim;
pub(crate) mod selinux;
#[cfg(test)]
mod testing;

use shoal_runtime::{
    Cache, Meta, ObjectKey, Text,
    kinds::{PersistentVolume, PersistentVolumeClaim, Pod, persistent_volume_claim::ClaimPhase},
};
use std::{sync::Arc, time::Duration};

/// A pod that only a live read showed may come and go with no trigger, if a watch is lost meanwhile.
const RECHECK: Duration = Duration::from_secs(10);

/// The key of an object in the same namespace as another.
fn beside(other: &Meta, name: &Text) -> ObjectKey {
    ObjectKey::new(other.namespace.clone(), name.clone())
}

/// The volume of a claim, once each names the other.
fn volume_of(claim: &PersistentVolumeClaim, volumes: &Cache<PersistentVolume>) -> Option<Arc<PersistentVolume>> {
    let volume = volumes.get(&ObjectKey::cluster_scoped(claim.spec.volume_name.clone()))?;
    is_pair(claim, &volume).then_some(volume)
}

/// The claim of a volume, once each names the other.
fn claim_of(volume: &PersistentVolume, claims: &Cache<PersistentVolumeClaim>) -> Option<Arc<PersistentVolumeClaim>> {
    claims.get(&volume.spec.claim_ref.as_ref()?.key()).filter(|claim| is_pair(claim, volume))
}

fn is_pair(claim: &PersistentVolumeClaim, volume: &PersistentVolume) -> bool {
    claim.status.phase == ClaimPhase::Bound
        && claim.spec.volume_name == volume.meta.name
        && volume.is_bound_to(&claim.meta)
}

/// Whether a pod names a claim outright.
fn names_claim(pod: &Pod, claim: &Meta) -> bool {
    pod.claim_volumes.iter().any(|volume| volume.claim == claim.name)
}

/// Whether a claim was made for one of a pod's ephemeral volumes. A namesake that is not the pod's own does not count.
fn owns_claim(pod: &Pod, claim: &Meta) -> bool {
    claim.is_controlled_by(&pod.meta.uid) && pod.ephemeral_volumes().any(|(_, name)| name == claim.name)
}

fn uses_claim(pod: &Pod, claim: &Meta) -> bool {
    names_claim(pod, claim) || owns_claim(pod, claim)
}

/// Whether a pod's containers have stopped for good, or will never start.
fn has_stopped(pod: &Pod) -> bool {
    pod.is_finished() || (pod.meta.is_terminating() && !pod.has_running_container)
}
