//! Decides what becomes of a volume. Binding it is the business of its claim.

use super::{PROVISIONED_BY, migration::MIGRATED_TO};
use crate::kinds::{
    PersistentVolume, PersistentVolumeClaim,
    persistent_volume::{Backend, Disk, ReclaimPolicy},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fate {
    /// It is free, or only reserved.
    Available,
    /// Its claim has it, or is about to.
    Taken,
    /// Its claim cannot take it, as only one of the two is a raw block device.
    WrongMode,
    /// Its claim took another volume, so it holds no data.
    Unbind,
    /// Its reclaim policy applies.
    Release,
}

/// `claim` is whichever has the name that the volume gives.
pub(super) fn fate(volume: &PersistentVolume, claim: Option<&PersistentVolumeClaim>) -> Fate {
    let Some(reference) = volume.spec.claim_ref.as_ref().filter(|it| !it.is_reservation()) else {
        return Fate::Available;
    };
    let Some(claim) = claim.filter(|claim| claim.meta.uid == reference.uid) else { return Fate::Release };
    let is_disposable =
        volume.meta.annotations.contains(PROVISIONED_BY) && volume.spec.reclaim_policy == ReclaimPolicy::Delete;
    match claim.spec.volume_name.as_str() {
        "" if claim.spec.volume_mode != volume.spec.volume_mode => Fate::WrongMode,
        chosen if chosen.is_empty() || chosen == volume.meta.name => Fate::Taken,
        _ if is_disposable => Fate::Release,
        _ => Fate::Unbind,
    }
}

/// The reason and message of the Event for a released volume whose policy nobody will carry out.
pub(super) fn obstacle_to_reclaiming(volume: &PersistentVolume) -> Option<(&'static str, String)> {
    match volume.spec.reclaim_policy {
        _ if volume.meta.annotations.get(MIGRATED_TO).is_some_and(|driver| !driver.is_empty()) => None,
        ReclaimPolicy::Retain => None,
        ReclaimPolicy::Delete => Some(("VolumeFailedDelete", obstacle_to_deleting(volume)?)),
        ReclaimPolicy::Recycle => {
            let message = match volume.backend {
                Backend::HostPath | Backend::Nfs => {
                    "shoal does not run the deprecated recycler; empty the volume and remove its claimRef to reuse it"
                }
                _ => "No recycler plugin found for the volume!",
            };
            Some(("VolumeFailedRecycle", message.to_owned()))
        }
    }
}

fn obstacle_to_deleting(volume: &PersistentVolume) -> Option<String> {
    let provisioner = volume.meta.annotations.get(PROVISIONED_BY).unwrap_or_default();
    let no_deleter = |why| format!("error getting deleter volume plugin for volume \"{}\": {why}", volume.meta.name);
    Some(match (provisioner, &volume.backend) {
        ("kubernetes.io/host-path", _) | ("", Backend::HostPath) => {
            "shoal does not delete hostPath volumes; remove the directory and the volume yourself".to_owned()
        }
        ("", Backend::Disk(Disk { name, migration: None, .. })) if Disk::csi_parts(name).is_some() => return None,
        ("", Backend::Nfs) => no_deleter("no deletable volume plugin matched"),
        ("", _) => no_deleter("no volume plugin matched"),
        _ if provisioner.starts_with("kubernetes.io/") => format!("no volume plugin matched name: {provisioner}"),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::storage::testing::{claim, reference, volume};

    #[test]
    fn a_namesake_does_not_inherit_a_volume() {
        let fate_for = |uid| fate(&volume("v", json!({"spec": {"claimRef": reference(uid)}})), Some(&claim(json!({}))));
        assert_eq!(["", "mine", "earlier"].map(fate_for), [Fate::Available, Fate::Taken, Fate::Release]);
    }

    #[test]
    fn a_spare_volume_is_released_only_if_it_was_made_to_be_deleted() {
        let elsewhere = claim(json!({"spec": {"volumeName": "other"}}));
        let fate_for = |(annotation, policy): (&str, &str)| {
            let spec = json!({"claimRef": reference("mine"), "persistentVolumeReclaimPolicy": policy});
            fate(&volume("v", json!({"metadata": {"annotations": {annotation: "x"}}, "spec": spec})), Some(&elsewhere))
        };
        let cases = [(PROVISIONED_BY, "Delete"), (PROVISIONED_BY, "Retain"), ("note", "Delete")];
        assert_eq!(cases.map(fate_for), [Fate::Release, Fate::Unbind, Fate::Unbind]);
    }
}
