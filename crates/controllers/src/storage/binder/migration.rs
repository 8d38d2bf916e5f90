//! The marks that pass the volumes of an in-tree plugin to the CSI driver that has replaced it.

use shoal_runtime::{
    Meta,
    kinds::{
        PersistentVolume,
        persistent_volume::{ReclaimPolicy, driver_replacing},
    },
};

use super::{PROVISIONED_BY, PROVISIONER};

pub(super) const MIGRATED_TO: &str = "pv.kubernetes.io/migrated-to";

/// These keep a volume until its storage is deleted: by stock itself, and by an external provisioner.
pub(super) const IN_TREE_FINALIZER: &str = "kubernetes.io/pv-controller";
const EXTERNAL_FINALIZER: &str = "external-provisioner.volume.kubernetes.io/finalizer";

/// A claim's metadata as it should be, if that differs.
pub(super) fn corrected_claim(claim: &Meta) -> Option<Meta> {
    marked(claim, PROVISIONER.iter().find_map(|key| claim.annotations.get(key))?)
}

/// A volume's metadata as it should be, if that differs. It gains the in-tree finalizer only as it is provisioned.
pub(super) fn corrected_volume(volume: &PersistentVolume) -> Option<Meta> {
    let provisioner = volume.meta.annotations.get(PROVISIONED_BY)?;
    let is_migrated = driver_replacing(provisioner).is_some();
    let is_in_tree = !is_migrated && provisioner.starts_with("kubernetes.io/");
    let is_obsolete = |finalizer: &str| match finalizer {
        IN_TREE_FINALIZER => is_migrated || (is_in_tree && volume.spec.reclaim_policy != ReclaimPolicy::Delete),
        EXTERNAL_FINALIZER => is_in_tree,
        _ => false,
    };
    let has_obsolete = volume.meta.finalizers.iter().any(|finalizer| is_obsolete(finalizer));
    let mut meta = marked(&volume.meta, provisioner).or_else(|| has_obsolete.then(|| volume.meta.clone()))?;
    meta.finalizers.retain(|finalizer| !is_obsolete(finalizer));
    Some(meta)
}

fn marked(meta: &Meta, provisioner: &str) -> Option<Meta> {
    let driver = driver_replacing(provisioner);
    (meta.annotations.get(MIGRATED_TO).filter(|marked| !marked.is_empty()) != driver).then(|| {
        let mut meta = meta.clone();
        meta.annotations.remove(MIGRATED_TO);
        if let Some(driver) = driver {
            meta.annotations.insert(MIGRATED_TO, driver);
        }
        meta
    })
}
