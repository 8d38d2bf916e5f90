//! The binder's writes. Its role may not patch, so each sends a whole spec or status, and only if that differs.

use std::sync::Arc;

use serde::Serialize;
use serde_json::{Value, json};
use shoal_runtime::{
    Context, Deletion, EventType, Meta, Opaque, Priority, Resource, Result,
    kinds::{
        PersistentVolume, PersistentVolumeClaim,
        persistent_volume::VolumePhase,
        persistent_volume_claim::{BIND_COMPLETED, ClaimPhase},
    },
};

use super::{BOUND_BY_CONTROLLER, PROVISIONER, SELECTED_NODE, migration, status};
use crate::requests::WithSpec;

pub(super) async fn save<K: Resource>(meta: &Meta, spec: &(impl Serialize + Sync), cx: &Context) -> Result<Arc<K>> {
    cx.api().update(meta, &WithSpec { spec }).await
}

/// A spec with one field changed.
fn with<T>(spec: &Opaque<T>, field: &str, value: Value) -> Result<serde_json::Map<String, Value>> {
    let mut spec: serde_json::Map<_, _> = serde_json::from_str(spec.raw().get())?;
    spec.insert(field.to_owned(), value);
    Ok(spec)
}

/// The first half of a binding: the volume names the claim.
pub(super) async fn take(volume: Arc<PersistentVolume>, claim: &Meta, cx: &Context) -> Result<Arc<PersistentVolume>> {
    if volume.is_bound_to(claim) {
        return Ok(volume);
    }
    let mut meta = volume.meta.clone();
    if !volume.is_meant_for(claim) {
        meta.annotations.insert(BOUND_BY_CONTROLLER, "yes");
    }
    save(&meta, &with(&volume.spec, "claimRef", reference_to(claim))?, cx).await
}

/// The `claimRef` of a volume that is bound to a claim.
pub(super) fn reference_to(claim: &Meta) -> Value {
    json!({
        "apiVersion": PersistentVolumeClaim::KIND.api_version(),
        "kind": PersistentVolumeClaim::KIND.name,
        "namespace": claim.namespace,
        "name": claim.name,
        "uid": claim.uid,
        "resourceVersion": claim.resource_version,
    })
}

/// The second half: the claim names the volume, and both are `Bound`.
pub(super) async fn complete_binding(
    volume: Arc<PersistentVolume>,
    mut claim: Arc<PersistentVolumeClaim>,
    cx: &Context,
) -> Result {
    let volume = set_phase(volume, VolumePhase::Bound, "", cx).await?;
    if !claim.was_bound() {
        let mut meta = claim.meta.clone();
        meta.annotations.insert(BIND_COMPLETED, "yes");
        if claim.is_looking() {
            meta.annotations.insert(BOUND_BY_CONTROLLER, "yes");
        }
        claim = save(&meta, &with(&claim.spec, "volumeName", json!(volume.meta.name))?, cx).await?;
    }
    if let Some(status) = status::bound(&claim, &volume)? {
        // A pod is waiting for this.
        cx.api::<PersistentVolumeClaim>().with_priority(Priority::Normal).update_status(&claim.meta, &status).await?;
    }
    Ok(())
}

/// Undoes [`take`]. A volume that its author reserved stays so.
pub(super) async fn unbind(volume: &PersistentVolume, cx: &Context) -> Result {
    let (mut meta, mut reference) = (volume.meta.clone(), Value::Null);
    if meta.annotations.remove(BOUND_BY_CONTROLLER).is_none() {
        reference = volume.spec.to_value()?["claimRef"].take();
        reference["uid"] = Value::Null;
    }
    save::<PersistentVolume>(&meta, &with(&volume.spec, "claimRef", reference)?, cx).await.map(drop)
}

pub(super) async fn set_phase(
    volume: Arc<PersistentVolume>,
    phase: VolumePhase,
    message: &str,
    cx: &Context,
) -> Result<Arc<PersistentVolume>> {
    if volume.status.phase == phase {
        return Ok(volume);
    }
    // The server sets the time of the transition.
    let status = json!({"phase": phase, "message": message, "reason": volume.status.reason});
    cx.api().with_priority(Priority::Normal).update_status(&volume.meta, &status).await
}

/// Says why a released volume cannot be reclaimed, once.
pub(super) async fn fail(volume: Arc<PersistentVolume>, reason: &'static str, message: String, cx: &Context) -> Result {
    if volume.status.phase != VolumePhase::Failed {
        let volume = set_phase(volume, VolumePhase::Failed, &message, cx).await?;
        cx.event(PersistentVolume::KIND, &volume.meta, EventType::Warning, reason, message);
    }
    Ok(())
}

pub(super) async fn delete(volume: &PersistentVolume, cx: &Context) -> Result {
    cx.api::<PersistentVolume>().delete(&volume.meta, Deletion { only_if_unchanged: true, ..Deletion::default() }).await
}

pub(super) async fn set_unbound_phase(claim: &PersistentVolumeClaim, phase: ClaimPhase, cx: &Context) -> Result {
    match status::unbound(claim, phase)? {
        Some(status) => cx.api::<PersistentVolumeClaim>().update_status(&claim.meta, &status).await.map(drop),
        None => Ok(()),
    }
}

pub(super) async fn set_class(claim: &PersistentVolumeClaim, class: &str, cx: &Context) -> Result {
    save::<PersistentVolumeClaim>(&claim.meta, &with(&claim.spec, "storageClassName", json!(class))?, cx)
        .await
        .map(drop)
}

/// Marks a claim with the provisioner that is to make its volume.
pub(super) async fn hand_over(
    claim: Arc<PersistentVolumeClaim>,
    provisioner: &str,
    cx: &Context,
) -> Result<Arc<PersistentVolumeClaim>> {
    if claim.meta.annotations.get(PROVISIONER[0]) == Some(provisioner) {
        return Ok(claim);
    }
    let mut meta = claim.meta.clone();
    for key in PROVISIONER {
        meta.annotations.insert(key, provisioner);
    }
    save(&migration::corrected_claim(&meta).unwrap_or(meta), &claim.spec, cx).await
}

/// Has the scheduler choose again for a claim whose volume could not be made.
pub(super) async fn unselect_node(claim: &PersistentVolumeClaim, cx: &Context) -> Result {
    let mut meta = claim.meta.clone();
    if meta.annotations.remove(SELECTED_NODE).is_some() {
        save::<PersistentVolumeClaim>(&meta, &claim.spec, cx).await?;
    }
    Ok(())
}
