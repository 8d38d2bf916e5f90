//! What stands behind a volume, and the name by which kubelets know it.

use serde::{Deserialize, de::IgnoredAny};

use super::VolumeSpec;
use crate::{Csi, FibreChannel, Iscsi, Meta, Migration, Opaque, SecretReference, Text};

/// The CSI driver that has replaced an in-tree plugin.
pub fn driver_replacing(plugin: &str) -> Option<&'static str> {
    Migration::of_plugin(plugin).map(|migration| migration.driver)
}

#[derive(Debug, PartialEq)]
pub enum Backend {
    Disk(Disk),
    /// A directory, by its path.
    HostPath(Text),
    Nfs,
    /// Its driver is a program on the manager's own machine.
    Flex,
    /// Needs nothing of a manager, as a local volume does.
    Other,
}

/// Storage that a kubelet mounts only once its Node lists it as attached, unless a CSIDriver says otherwise.
#[derive(Debug, PartialEq)]
pub struct Disk {
    /// As in a Node's status.
    pub name: Text,
    /// Whether it may be attached to only one node at a time.
    pub exclusive: bool,
    /// Set if the volume is of an in-tree kind that CSI has replaced.
    pub migration: Option<&'static Migration>,
}

impl Disk {
    /// The CSI driver and the volume's handle, if this is the name of a CSI volume.
    pub fn csi_parts(name: &str) -> Option<(&str, &str)> {
        name.strip_prefix(Csi::PREFIX)?.split_once('^')
    }

    /// Whether this is the name of a kind of disk that shoal attaches.
    pub fn is_name(name: &str) -> bool {
        Self::csi_parts(name).is_some() || name.starts_with(Iscsi::PREFIX) || name.starts_with(FibreChannel::PREFIX)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Sources {
    csi: Option<Csi>,
    iscsi: Option<Iscsi>,
    fc: Option<FibreChannel>,
    aws_elastic_block_store: Option<VendorDisk>,
    azure_disk: Option<VendorDisk>,
    azure_file: Option<AzureFile>,
    cinder: Option<VendorDisk>,
    gce_persistent_disk: Option<VendorDisk>,
    portworx_volume: Option<VendorDisk>,
    vsphere_volume: Option<VendorDisk>,
    host_path: Option<HostPath>,
    nfs: Option<IgnoredAny>,
    flex_volume: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct HostPath {
    path: Text,
}

#[derive(Deserialize)]
struct VendorDisk {
    #[serde(default, alias = "volumeID", alias = "diskURI", alias = "pdName", alias = "volumePath")]
    id: Text,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct AzureFile {
    secret_name: Text,
    secret_namespace: Option<Text>,
    share_name: Text,
}

impl Backend {
    pub(super) fn of(meta: &Meta, spec: &Opaque<VolumeSpec>) -> serde_json::Result<Self> {
        let sources: Sources = serde_json::from_str(spec.raw().get())?;
        let allows = |mode: &str| spec.access_modes.iter().any(|allowed| allowed == mode);
        let (name, migration) = match (sources.migrated(meta, spec), sources) {
            (Some((migration, volume_handle)), _) => {
                (Csi { driver: migration.driver.into(), volume_handle }.name(), Some(migration))
            }
            (_, Sources { csi: Some(csi), .. }) => (csi.name(), None),
            (_, Sources { iscsi: Some(disk), .. }) => (disk.name(), None),
            (_, Sources { fc: Some(disk), .. }) => (disk.name(), None),
            (_, Sources { host_path: Some(directory), .. }) => return Ok(Self::HostPath(directory.path)),
            (_, Sources { nfs: Some(_), .. }) => return Ok(Self::Nfs),
            (_, Sources { flex_volume: Some(_), .. }) => return Ok(Self::Flex),
            _ => return Ok(Self::Other),
        };
        // Several nodes can share a GCE disk only if none may write to it.
        let shared = match migration == Some(&Migration::GCE) {
            true => allows("ReadOnlyMany") && !allows("ReadWriteOnce") && !allows("ReadWriteMany"),
            false => allows("ReadOnlyMany") || allows("ReadWriteMany"),
        };
        Ok(Self::Disk(Disk { name, exclusive: !shared, migration }))
    }
}

impl Sources {
    fn migrated(&self, meta: &Meta, spec: &VolumeSpec) -> Option<(&'static Migration, Text)> {
        let id = |disk: &Option<VendorDisk>| disk.as_ref().map(|disk| disk.id.clone());
        let zone_labels = ["failure-domain.beta.kubernetes.io/zone", "topology.kubernetes.io/zone"];
        let zones = zone_labels.into_iter().find_map(|label| meta.labels.get(label).filter(|zones| !zones.is_empty()));
        let handles = [
            (&Migration::AWS, id(&self.aws_elastic_block_store).map(|id| Migration::aws_handle(&id))),
            (&Migration::AZURE_DISK, id(&self.azure_disk)),
            (&Migration::AZURE_FILE, self.azure_file.as_ref().map(|share| share.handle(meta, spec))),
            (&Migration::CINDER, id(&self.cinder)),
            (&Migration::GCE, id(&self.gce_persistent_disk).map(|name| Migration::gce_handle(&name, zones))),
            (&Migration::PORTWORX, id(&self.portworx_volume)),
            (&Migration::VSPHERE, id(&self.vsphere_volume)),
        ];
        handles.into_iter().find_map(|(migration, handle)| Some((migration, handle?)))
    }
}

impl AzureFile {
    fn handle(&self, meta: &Meta, spec: &VolumeSpec) -> Text {
        let group = meta.annotations.get("kubernetes.io/azure-file-resource-group").unwrap_or_default();
        let claim_namespace = spec.claim_ref.as_ref().map(|claim| &claim.namespace);
        let namespace = self.secret_namespace.as_ref().or(claim_namespace).cloned().unwrap_or_default();
        let secret = SecretReference { namespace, name: self.secret_name.clone() };
        Migration::azure_file_handle(group, &secret, &self.share_name, &meta.name)
    }
}
