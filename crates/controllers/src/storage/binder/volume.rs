//! Decides what becomes of a volume. Binding it is the business of its claim.

use shoal_runtime::kinds::{
    PersistentVolume, PersistentVolumeClaim,
    persistent_volume::{Backend, Disk, ReclaimPolicy},
};

use super::{PROVISIONED_BY, host_path, migration::MIGRATED_TO};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum VolumeState {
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
pub(super) fn volume_state(volume: &PersistentVolume, claim: Option<&PersistentVolumeClaim>) -> VolumeState {
    let Some(reference) = volume.spec.claim_ref.as_ref().filter(|it| !it.is_reservation()) else {
        return VolumeState::Available;
    };
    let Some(claim) = claim.filter(|claim| claim.meta.uid == reference.uid) else { return VolumeState::Release };
    let is_disposable =
        volume.meta.annotations.contains(PROVISIONED_BY) && volume.spec.reclaim_policy == ReclaimPolicy::Delete;
    match claim.spec.volume_name.as_str() {
        "" if claim.spec.volume_mode != volume.spec.volume_mode => VolumeState::WrongMode,
        chosen if chosen.is_empty() || chosen == volume.meta.name => VolumeState::Taken,
        _ if is_disposable => VolumeState::Release,
        _ => VolumeState::Unbind,
    }
}

/// What is done with a released volume.
#[derive(Debug, PartialEq)]
pub(super) enum Reclaim {
    /// It is retained, or its provisioner's business.
    Leave,
    Recycle,
    Delete,
    /// Nobody will carry out its policy. These are the Event's reason and message.
    Fail(&'static str, String),
}

pub(super) fn reclaim(volume: &PersistentVolume) -> Reclaim {
    match (volume.spec.reclaim_policy, &volume.backend) {
        _ if volume.meta.annotations.get(MIGRATED_TO).is_some_and(|driver| !driver.is_empty()) => Reclaim::Leave,
        (ReclaimPolicy::Retain, _) => Reclaim::Leave,
        (ReclaimPolicy::Delete, _) => deletion(volume),
        (ReclaimPolicy::Recycle, Backend::HostPath(_) | Backend::Nfs) => Reclaim::Recycle,
        (ReclaimPolicy::Recycle, _) => {
            Reclaim::Fail("VolumeFailedRecycle", "No recycler plugin found for the volume!".to_owned())
        }
    }
}

fn deletion(volume: &PersistentVolume) -> Reclaim {
    let provisioner = volume.meta.annotations.get(PROVISIONED_BY).unwrap_or_default();
    let no_deleter = |why| format!("error getting deleter volume plugin for volume \"{}\": {why}", volume.meta.name);
    let message = match (provisioner, &volume.backend) {
        ("" | host_path::PLUGIN, Backend::HostPath(path)) => match path.split_once("/tmp/") {
            Some((_, rest)) if !rest.is_empty() => return Reclaim::Delete,
            _ => format!("host_path deleter only supports /tmp/.+ but received provided {path}"),
        },
        ("", Backend::Disk(Disk { name, migration: None, .. })) if Disk::csi_parts(name).is_some() => {
            return Reclaim::Leave;
        }
        ("", Backend::Nfs) => no_deleter("no deletable volume plugin matched"),
        ("", _) => no_deleter("no volume plugin matched"),
        _ if provisioner.starts_with("kubernetes.io/") => format!("no volume plugin matched name: {provisioner}"),
        _ => return Reclaim::Leave,
    };
    Reclaim::Fail("VolumeFailedDelete", message)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::storage::testing::{claim, reference, volume};

    #[test]
    fn a_namesake_does_not_inherit_a_volume() {
        let fate_for =
            |uid| volume_state(&volume("v", json!({"spec": {"claimRef": reference(uid)}})), Some(&claim(json!({}))));
        assert_eq!(
            ["", "mine", "earlier"].map(fate_for),
            [VolumeState::Available, VolumeState::Taken, VolumeState::Release]
        );
    }

    #[test]
    fn a_spare_volume_is_released_only_if_it_was_made_to_be_deleted() {
        let elsewhere = claim(json!({"spec": {"volumeName": "other"}}));
        let fate_for = |(annotation, policy): (&str, &str)| {
            let spec = json!({"claimRef": reference("mine"), "persistentVolumeReclaimPolicy": policy});
            volume_state(
                &volume("v", json!({"metadata": {"annotations": {annotation: "x"}}, "spec": spec})),
                Some(&elsewhere),
            )
        };
        let cases = [(PROVISIONED_BY, "Delete"), (PROVISIONED_BY, "Retain"), ("note", "Delete")];
        assert_eq!(cases.map(fate_for), [VolumeState::Release, VolumeState::Unbind, VolumeState::Unbind]);
    }
}
