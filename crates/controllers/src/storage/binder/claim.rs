//! Decides what a claim needs next.

use std::{cmp::Reverse, sync::Arc};

use shoal_runtime::{
    EventType, Text,
    kinds::{
        PersistentVolume, PersistentVolumeClaim, StorageClass, persistent_volume::driver_replacing,
        persistent_volume_claim::CLASS_ANNOTATION,
    },
};

use super::{SELECTED_NODE, fit, host_path};

/// What a claim may be matched with.
#[derive(Default)]
pub(super) struct Candidates {
    /// The volume that it names. If it names none, those that name it, and the free ones of its class.
    pub volumes: Vec<Arc<PersistentVolume>>,
    pub classes: Vec<Arc<StorageClass>>,
}

#[derive(Debug)]
pub(super) enum Decision {
    /// Bind it to this volume, or check that it is.
    Bind(Arc<PersistentVolume>),
    /// Give it the default class.
    JoinClass(Text),
    /// Hand it to this external provisioner.
    Provision(Text),
    /// Make it a hostPath volume of this class.
    MakeHostPath(Arc<StorageClass>),
    CannotProvision(String),
    /// Wait for the scheduler to select a node.
    AwaitConsumer,
    /// The volume that it names does not exist yet.
    AwaitVolume,
    /// It stays pending, with this Event.
    Wait(EventType, &'static str, String),
    Lost {
        reason: &'static str,
        message: &'static str,
    },
}

pub(super) fn judge(claim: &PersistentVolumeClaim, candidates: &Candidates) -> Decision {
    match candidates.volumes.first() {
        _ if claim.is_looking() => find_volume(claim, candidates),
        named if claim.was_bound() => check_binding(claim, named),
        Some(named) => request_volume(claim, named),
        None => Decision::AwaitVolume,
    }
}

fn find_volume(claim: &PersistentVolumeClaim, Candidates { volumes, classes }: &Candidates) -> Decision {
    let class_name = claim.storage_class();
    let class = classes.iter().find(|class| class.meta.name == class_name);
    let is_delayed = class.is_some_and(|class| class.delays_binding());
    if let Some(volume) = fit::best(volumes, claim, !is_delayed) {
        return Decision::Bind(volume.clone());
    }
    let wants_default = claim.spec.storage_class_name.is_none() && !claim.meta.annotations.contains(CLASS_ANNOTATION);
    if wants_default && let Some(default) = default_class(classes) {
        return Decision::JoinClass(default.meta.name.clone());
    }
    match class {
        Some(_) if is_delayed && !claim.meta.annotations.contains(SELECTED_NODE) => Decision::AwaitConsumer,
        Some(class) if class.provisioner == host_path::PLUGIN => Decision::MakeHostPath(class.clone()),
        Some(class) => provision(&class.provisioner),
        None if class_name.is_empty() => {
            let message = "no persistent volumes available for this claim and no storage class is set";
            Decision::Wait(EventType::Normal, "FailedBinding", message.to_owned())
        }
        None => Decision::CannotProvision(format!("storageclass.storage.k8s.io \"{class_name}\" not found")),
    }
}

/// Of several, the newest.
fn default_class(classes: &[Arc<StorageClass>]) -> Option<&Arc<StorageClass>> {
    let defaults = classes.iter().filter(|class| class.is_default());
    defaults.max_by_key(|&class| (class.meta.creation_timestamp, Reverse(&class.meta.name)))
}

fn provision(provisioner: &Text) -> Decision {
    match (driver_replacing(provisioner), provisioner.strip_prefix("kubernetes.io/")) {
        (Some(driver), _) => Decision::Provision(driver.into()),
        (None, None) => Decision::Provision(provisioner.clone()),
        (None, Some(_)) => Decision::CannotProvision(format!("no volume plugin matched name: {provisioner}")),
    }
}

fn request_volume(claim: &PersistentVolumeClaim, volume: &Arc<PersistentVolume>) -> Decision {
    let name = &volume.meta.name;
    let warn = |reason, message| Decision::Wait(EventType::Warning, reason, message);
    match (&volume.spec.claim_ref, fit::mismatch(volume, claim)) {
        (None, Some(fault)) => warn("VolumeMismatch", format!("Cannot bind to requested volume \"{name}\": {fault}")),
        (Some(_), _) if !volume.is_meant_for(&claim.meta) => {
            warn("FailedBinding", format!("volume \"{name}\" already bound to a different claim."))
        }
        _ => Decision::Bind(volume.clone()),
    }
}

fn check_binding(claim: &PersistentVolumeClaim, volume: Option<&Arc<PersistentVolume>>) -> Decision {
    let (reason, message) = match volume {
        Some(volume) if is_still_its_own(volume, claim) => return Decision::Bind(volume.clone()),
        Some(_) => ("ClaimMisbound", "Two claims are bound to the same volume, this one is bound incorrectly"),
        None if claim.spec.volume_name.is_empty() => {
            ("ClaimLost", "Bound claim has lost reference to PersistentVolume. Data on the volume is lost!")
        }
        None => ("ClaimLost", "Bound claim has lost its PersistentVolume. Data on the volume is lost!"),
    };
    Decision::Lost { reason, message }
}

/// Whether a claim that was bound to a volume still has it, or can take it back.
pub(super) fn is_still_its_own(volume: &PersistentVolume, claim: &PersistentVolumeClaim) -> bool {
    volume.spec.claim_ref.as_ref().is_none_or(|it| it.uid == claim.meta.uid)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use shoal_runtime::kinds::persistent_volume_claim::BIND_COMPLETED;

    use super::*;
    use crate::storage::testing::{claim, reference, volume};

    fn default_since(name: &str, day: u8) -> Arc<StorageClass> {
        let annotations = json!({"storageclass.kubernetes.io/is-default-class": "true"});
        let created = format!("2025-01-{day:02}T00:00:00Z");
        let metadata = json!({"name": name, "annotations": annotations, "creationTimestamp": created});
        Arc::new(serde_json::from_value(json!({"metadata": metadata})).unwrap())
    }

    #[test]
    fn the_newest_default_class_wins_and_then_the_first_by_name() {
        let classes = vec![default_since("a", 1), default_since("c", 2), default_since("b", 2)];
        let candidates = Candidates { classes, ..Candidates::default() };
        assert!(matches!(judge(&claim(json!({})), &candidates), Decision::JoinClass(class) if class == "b"));
        let classless = claim(json!({"spec": {"storageClassName": ""}}));
        assert!(matches!(judge(&classless, &candidates), Decision::Wait(_, "FailedBinding", _)));
    }

    #[test]
    fn a_bound_claim_takes_back_a_volume_that_nobody_has() {
        let bound = claim(json!({"metadata": {"annotations": {BIND_COMPLETED: "yes"}}, "spec": {"volumeName": "v"}}));
        let verdict = |claim_ref: Value| {
            let volumes = vec![Arc::new(volume("v", json!({"spec": {"claimRef": claim_ref}})))];
            judge(&bound, &Candidates { volumes, ..Candidates::default() })
        };
        assert!(matches!([verdict(Value::Null), verdict(reference("mine"))], [Decision::Bind(_), Decision::Bind(_)]));
        assert!(matches!(verdict(reference("other")), Decision::Lost { reason: "ClaimMisbound", .. }));
    }
}
