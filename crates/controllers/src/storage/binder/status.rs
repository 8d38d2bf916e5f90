//! The binder's part of a claim's status. The rest is the resizer's and the kubelet's, and is written back unread.

use serde_json::{Map, Value, json};
use shoal_runtime::kinds::{
    PersistentVolume, PersistentVolumeClaim, Quantity,
    persistent_volume_claim::{ClaimPhase, Size},
};

/// The size of a volume's file system, while that has yet to grow with the volume.
const PRE_RESIZE_CAPACITY: &str = "volume.alpha.kubernetes.io/pre-resize-capacity";

const ATTRIBUTES_CLASS: &str = "currentVolumeAttributesClassName";

type Status = Map<String, Value>;

/// The status of a claim that is bound to `volume`, if that differs.
pub(super) fn bound(claim: &PersistentVolumeClaim, volume: &PersistentVolume) -> serde_json::Result<Option<Status>> {
    let phase = claim.status.phase;
    if phase == ClaimPhase::Bound && claim.status.access_modes == volume.spec.access_modes {
        return Ok(None);
    }
    let mut status = in_phase(claim, ClaimPhase::Bound)?;
    status.insert("accessModes".into(), json!(volume.spec.access_modes));
    // From then on, the capacity and the class are the resizer's to change.
    if phase != ClaimPhase::Bound {
        let usable = volume.meta.annotations.get(PRE_RESIZE_CAPACITY).and_then(|size| size.parse::<Quantity>().ok());
        status.insert("capacity".into(), json!(usable.map_or(volume.spec.capacity, |storage| Size { storage })));
    }
    if phase == ClaimPhase::Pending {
        let class = Some(&volume.spec.volume_attributes_class_name).filter(|class| !class.is_empty());
        status.insert(ATTRIBUTES_CLASS.into(), json!(class));
    }
    Ok(Some(status))
}

/// The status of a claim that has no volume, if its phase differs.
pub(super) fn unbound(claim: &PersistentVolumeClaim, phase: ClaimPhase) -> serde_json::Result<Option<Status>> {
    if claim.status.phase == phase {
        return Ok(None);
    }
    let mut status = in_phase(claim, phase)?;
    status.retain(|field, _| !["accessModes", "capacity", ATTRIBUTES_CLASS].contains(&field.as_str()));
    Ok(Some(status))
}

fn in_phase(claim: &PersistentVolumeClaim, phase: ClaimPhase) -> serde_json::Result<Status> {
    let mut status = claim.status_fields()?;
    status.insert("phase".into(), json!(phase));
    Ok(status)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::storage::testing::{claim, volume};

    #[test]
    fn a_file_system_that_has_yet_to_grow_sets_the_capacity() {
        let capacity = |size: &str| {
            let grown = volume("v", json!({"metadata": {"annotations": {PRE_RESIZE_CAPACITY: size}}}));
            bound(&claim(json!({})), &grown).unwrap().unwrap()["capacity"]["storage"].clone()
        };
        assert_eq!(["512Mi", "nonsense"].map(capacity), ["512Mi", "1Gi"]);
    }

    #[test]
    fn a_bound_claim_keeps_what_others_wrote() {
        let status = json!({"phase": "Bound", "capacity": {"storage": "5Gi"}, "fromTheFuture": 1});
        let mut written = bound(&claim(json!({"status": status})), &volume("v", json!({}))).unwrap().unwrap();
        assert_eq!(bound(&claim(json!({"status": written})), &volume("v", json!({}))).unwrap(), None);
        assert_eq!(written.remove("accessModes").unwrap(), json!(["ReadWriteOnce"]));
        assert_eq!(json!(written), status);
    }
}
