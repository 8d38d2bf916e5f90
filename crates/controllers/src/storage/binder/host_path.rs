//! Provisions hostPath volumes, which suit only a test cluster of one node, such as kind's.
//!
//! As in stock, a volume's directory is made and removed in this process's own file system. In a pod that is not the
//! node's, and may be read-only, so a failure there stops nothing: the container runtime makes a missing directory.
//! Each such step follows a write to the API server, so neither a shadow nor a fenced worker reaches it.

use std::{fs, io, os::unix::fs::DirBuilderExt, path::PathBuf, sync::Arc};

use serde_json::json;
use shoal_runtime::{
    Context, EventType, Meta, Resource, Result,
    kinds::{
        PersistentVolume, PersistentVolumeClaim, StorageClass,
        persistent_volume::{Backend, ReclaimPolicy},
        persistent_volume_claim::VolumeMode,
    },
};
use smol_str::format_smolstr;

use super::{BOUND_BY_CONTROLLER, PROVISIONED_BY, migration::IN_TREE_FINALIZER, writes};
use crate::requests::WithSpec;

/// The provisioner's name in a StorageClass.
pub(super) const PLUGIN: &str = "kubernetes.io/host-path";

/// Each volume is a directory in this one, named by a UUID.
const ROOT: &str = "/tmp/hostpath_pv/";

/// Makes a claim's volume, as `provisionClaimOperation` does, or returns why it cannot. It is then bound as usual.
pub(super) async fn provision(
    claim: Arc<PersistentVolumeClaim>,
    class: &StorageClass,
    is_enabled: bool,
    cx: &Context,
) -> Result<Option<String>> {
    let wanted = claim.spec.to_value()?;
    if !wanted["dataSource"].is_null() {
        return Ok(Some(format!(
            "plugin \"{PLUGIN}\" is not a CSI plugin. Only CSI plugin can provision a claim with a datasource"
        )));
    }
    let claim = writes::hand_over(claim, PLUGIN, cx).await?;
    if let Some(refusal) = refusal(class, is_enabled) {
        return Ok(Some(refusal));
    }
    if claim.spec.volume_mode == VolumeMode::Block {
        writes::unselect_node(&claim, cx).await?;
        return Ok(Some(format!(
            "Failed to provision volume with StorageClass \"{}\": {PLUGIN} does not support block volume provisioning",
            class.meta.name
        )));
    }

    // Both names come from the claim, so a second attempt cannot make a second volume.
    let (name, path) = (format_smolstr!("pvc-{}", claim.meta.uid), format!("{ROOT}{}", claim.meta.uid));
    let annotations = [
        ("kubernetes.io/createdby", "hostpath-dynamic-provisioner"),
        (BOUND_BY_CONTROLLER, "yes"),
        (PROVISIONED_BY, PLUGIN),
    ];
    let mut meta = Meta { name: name.clone(), annotations: annotations.into(), ..Meta::default() };
    if class.reclaim_policy == ReclaimPolicy::Delete {
        meta.finalizers.push(IN_TREE_FINALIZER.into());
    }
    let spec = json!({
        "accessModes": wanted["accessModes"],
        "capacity": claim.spec.resources.requests,
        "claimRef": writes::reference_to(&claim.meta),
        "hostPath": {"path": path},
        "persistentVolumeReclaimPolicy": class.reclaim_policy,
        "storageClassName": class.meta.name,
    });
    cx.api::<PersistentVolume>().create(meta, &WithSpec { spec }).await?;
    on_disk(path.into(), |path| fs::DirBuilder::new().recursive(true).mode(0o750).create(path)).await;
    let message = format!("Successfully provisioned volume {name} using {PLUGIN}");
    cx.event(PersistentVolumeClaim::KIND, &claim.meta, EventType::Normal, "ProvisioningSucceeded", message);
    Ok(None)
}

fn refusal(class: &StorageClass, is_enabled: bool) -> Option<String> {
    if !class.mount_options.is_empty() {
        return Some(format!(
            "Mount options are not supported by the provisioner but StorageClass \"{}\" has mount options [{}]",
            class.meta.name,
            class.mount_options.join(" ")
        ));
    }
    (!is_enabled)
        .then(|| format!("Failed to create provisioner: provisioning in volume plugin \"{PLUGIN}\" is disabled"))
}

/// Deletes a released volume, and then its directory if a provisioner made that.
pub(super) async fn delete(mut volume: Arc<PersistentVolume>, cx: &Context) -> Result {
    let is_held = volume.meta.has_finalizer(IN_TREE_FINALIZER);
    if is_held {
        let mut meta = volume.meta.clone();
        meta.finalizers.retain(|finalizer| finalizer != IN_TREE_FINALIZER);
        volume = writes::save(&meta, &volume.spec, cx).await?;
    }
    if !volume.meta.is_terminating() {
        writes::delete(&volume, cx).await?;
    } else if !is_held {
        return Ok(());
    }
    if let Backend::HostPath(path) = &volume.backend
        && is_provisioned(path)
    {
        on_disk(path.as_str().into(), fs::remove_dir_all).await;
    }
    Ok(())
}

/// Whoever may create a volume chooses its path. Stock removes any that has `/tmp/` in it, and we only our own kind.
fn is_provisioned(path: &str) -> bool {
    let is_uuid = |name: &str| name.len() == 36 && name.chars().all(|c| c.is_ascii_hexdigit() || c == '-');
    path.strip_prefix(ROOT).is_some_and(is_uuid)
}

async fn on_disk(path: PathBuf, step: fn(PathBuf) -> io::Result<()>) {
    let (target, _wait) = (path.clone(), shoal_runtime::ExternalWait::begin());
    if let Ok(Err(error)) = tokio::task::spawn_blocking(move || step(target)).await {
        tracing::debug!(path = %path.display(), %error, "leaving a volume's directory to the node");
    }
}

#[test]
fn only_a_provisioned_directory_is_removed() {
    let uuid = "0b0f6a4e-52c1-4d0e-9d55-7a3c1e2f4b68";
    assert!(is_provisioned(&format!("{ROOT}{uuid}")));
    for path in [ROOT.to_owned(), format!("{ROOT}{uuid}/.."), format!("/srv{ROOT}{uuid}"), format!("/tmp/{uuid}")] {
        assert!(!is_provisioned(&path), "{path}");
    }
}
