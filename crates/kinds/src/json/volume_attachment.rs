//! The VolumeAttachment, which asks a CSI driver to attach a volume to a node for as long as it exists.

use serde::Deserialize;
use sha2::{Digest, Sha256};
use smol_str::format_smolstr;

use crate::{Csi, Meta, Object, ObjectKey, Resource, Term, Text, api_struct};

#[derive(Debug, Deserialize, Object, Resource)]
#[resource(cluster_scoped("storage.k8s.io", "v1", "VolumeAttachment", "volumeattachments"), written_by_slots)]
#[object(index = Self::terms)]
pub struct VolumeAttachment {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    pub spec: AttachmentSpec,
    #[serde(default)]
    pub status: AttachmentStatus,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AttachmentSpec {
    pub attacher: Text,
    pub node_name: Text,
    pub source: AttachmentSource,
}

#[api_struct(derive(Debug))]
pub struct AttachmentSource {
    /// Empty for a volume that is described in its pod.
    pub persistent_volume_name: Text,
    inline_volume_spec: Option<Box<InlineSource>>,
}

#[derive(Debug, Deserialize)]
struct InlineSource {
    csi: Csi,
}

#[api_struct(derive(Debug, PartialEq))]
pub struct AttachmentStatus {
    pub attached: bool,
    pub attach_error: Option<AttachmentError>,
    pub detach_error: Option<AttachmentError>,
}

#[api_struct(derive(Debug, PartialEq))]
pub struct AttachmentError {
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

    /// The term that finds the attachments with this [inline disk](Self::inline_disk).
    pub fn of_inline_disk(disk: &str) -> Term {
        Term::new("disk", &[disk])
    }

    /// The term that finds a driver's attachments that have been deleted, and wait for it to detach.
    pub fn leaving(driver: &str) -> Term {
        Term::new("leaving", &[driver])
    }

    /// The name of its disk, if a pod describes that itself.
    pub fn inline_disk(&self) -> Option<Text> {
        self.spec.source.inline_volume_spec.as_ref().map(|spec| spec.csi.name())
    }

    fn terms(&self, terms: &mut Vec<Term>) {
        terms.push(match self.inline_disk() {
            Some(disk) => Self::of_inline_disk(&disk),
            None => Self::of_volume(&self.spec.source.persistent_volume_name),
        });
        terms.extend(self.meta.is_terminating().then(|| Self::leaving(&self.spec.attacher)));
    }
}
