//! The VolumeAttachment, which asks a CSI driver to attach a volume to a node for as long as it exists.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use shoal_runtime::{Kind, Meta, Object, ObjectKey, Resource, Term, Text};
use smol_str::format_smolstr;

#[derive(Debug, Deserialize)]
pub(crate) struct VolumeAttachment {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    pub spec: AttachmentSpec,
    #[serde(default)]
    pub status: AttachmentStatus,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct AttachmentSpec {
    pub attacher: Text,
    pub node_name: Text,
    pub source: AttachmentSource,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct AttachmentSource {
    /// Empty for a volume that is described in its pod.
    #[serde(default)]
    pub persistent_volume_name: Text,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct AttachmentStatus {
    pub attached: bool,
    pub attach_error: Option<AttachmentError>,
    pub detach_error: Option<AttachmentError>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(crate) struct AttachmentError {
    pub message: Text,
}

impl VolumeAttachment {
    /// The key under which a kubelet looks for a volume's attachment.
    pub fn key(driver: &str, handle: &str, node: &str) -> ObjectKey {
        let digest = Sha256::new().chain_update(handle).chain_update(driver).chain_update(node).finalize();
        ObjectKey::cluster_scoped(format_smolstr!("csi-{digest:x}"))
    }

    /// The term that finds the attachments of a PersistentVolume.
    pub fn of_volume(volume: &str) -> Term {
        Term::new("volume", &[volume])
    }
}

impl Object for VolumeAttachment {
    fn meta(&self) -> &Meta {
        &self.meta
    }

    fn index(&self, terms: &mut Vec<Term>) {
        terms.push(Self::of_volume(&self.spec.source.persistent_volume_name));
    }
}

impl Resource for VolumeAttachment {
    const KIND: &'static Kind = &Kind::cluster_scoped("storage.k8s.io", "v1", "VolumeAttachment", "volumeattachments");
    const WRITTEN_BY_SLOTS: bool = true;
}
