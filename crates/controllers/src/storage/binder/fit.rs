//! Which volume suits a claim.

use std::sync::Arc;

use shoal_runtime::kinds::{PersistentVolume, PersistentVolumeClaim};

/// Why a volume cannot serve a claim, in stock's words.
pub(super) fn mismatch(volume: &PersistentVolume, claim: &PersistentVolumeClaim) -> Option<String> {
    let (offer, request) = (&volume.spec, &claim.spec);
    if volume.meta.is_terminating() {
        return Some(format!("the volume is marked for deletion \"{}\"", volume.meta.name));
    }
    let faults = [
        (offer.capacity.storage < request.resources.requests.storage, "requested PV is too small"),
        // Whoever reserves a volume for a claim overrules their classes.
        (
            volume.storage_class() != claim.storage_class() && !volume.is_meant_for(&claim.meta),
            "storageClassName does not match",
        ),
        (
            offer.volume_attributes_class_name != request.volume_attributes_class_name,
            "volumeAttributesClassName does not match",
        ),
        (offer.volume_mode != request.volume_mode, "incompatible volumeMode"),
        (request.access_modes.iter().any(|mode| !offer.access_modes.contains(mode)), "incompatible accessMode"),
    ];
    faults.into_iter().find(|(applies, _)| *applies).map(|(_, fault)| fault.to_owned())
}

/// The volume that a claim gets. As in stock, the fewest access modes come first, so that versatile volumes are
/// spared; then one that is meant for the claim; then the smallest.
pub(super) fn best<'a>(
    volumes: &'a [Arc<PersistentVolume>],
    claim: &PersistentVolumeClaim,
    may_choose: bool,
) -> Option<&'a Arc<PersistentVolume>> {
    let is_selected = |volume: &PersistentVolume| claim.spec.selector.iter().all(|it| it.matches(&volume.meta.labels));
    (volumes.iter())
        .filter(|volume| volume.is_meant_for(&claim.meta) || (may_choose && volume.is_free() && is_selected(volume)))
        .filter(|volume| mismatch(volume, claim).is_none())
        .min_by_key(|&volume| {
            (volume.spec.access_modes.len(), volume.is_free(), volume.spec.capacity.storage, &volume.meta.name)
        })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::storage::testing::{claim, reference, volume};

    fn chosen<const N: usize>(specs: [(&str, Value); N], may_choose: bool) -> Option<String> {
        let volumes = specs.map(|(name, spec)| Arc::new(volume(name, json!({"spec": spec}))));
        best(&volumes, &claim(json!({})), may_choose).map(|volume| volume.meta.name.to_string())
    }

    fn sized(size: &str) -> Value {
        json!({"capacity": {"storage": size}})
    }

    #[test]
    fn sizes_are_compared_as_amounts() {
        let volumes = [("short", sized("1G")), ("huge", sized("1Ti")), ("snug", sized("1100M"))];
        assert_eq!(chosen(volumes, true).unwrap(), "snug");
    }

    #[test]
    fn a_versatile_volume_is_spared_even_for_a_bigger_one() {
        let versatile = json!({"accessModes": ["ReadWriteOnce", "ReadOnlyMany"]});
        assert_eq!(chosen([("versatile", versatile), ("big", sized("9Gi"))], true).unwrap(), "big");
    }

    #[test]
    fn only_a_reserved_volume_is_taken_when_the_scheduler_is_to_choose() {
        let reserved = json!({"claimRef": reference(""), "storageClassName": "other"});
        assert_eq!(chosen([("free", json!({})), ("reserved", reserved)], false).unwrap(), "reserved");
        assert_eq!(chosen([("free", json!({}))], false), None);
    }

    #[test]
    fn the_volume_of_an_earlier_namesake_is_never_taken() {
        assert_eq!(chosen([("released", json!({"claimRef": reference("earlier")}))], true), None);
    }
}
