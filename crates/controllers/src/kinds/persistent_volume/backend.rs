//! What stands behind a volume, and the name by which kubelets know it.
//!
//! The cloud vendors' in-tree kinds are served by CSI drivers. A kubelet works out such a volume's CSI handle for
//! itself, and waits until its Node lists that. So the handles here must equal the kubelet's, quirks included.

use serde::{Deserialize, de::IgnoredAny};
use shoal_runtime::{
    Meta, Opaque, Text,
    kinds::{FibreChannel, Iscsi},
};
use smol_str::format_smolstr;

use super::VolumeSpec;

const CSI_PREFIX: &str = "kubernetes.io/csi/";

/// An in-tree plugin, and the CSI driver that has replaced it.
#[derive(Debug, PartialEq)]
pub(crate) struct Migration {
    pub plugin: &'static str,
    pub driver: &'static str,
}

const AWS: Migration = Migration { plugin: "kubernetes.io/aws-ebs", driver: "ebs.csi.aws.com" };
const AZURE_DISK: Migration = Migration { plugin: "kubernetes.io/azure-disk", driver: "disk.csi.azure.com" };
const AZURE_FILE: Migration = Migration { plugin: "kubernetes.io/azure-file", driver: "file.csi.azure.com" };
const CINDER: Migration = Migration { plugin: "kubernetes.io/cinder", driver: "cinder.csi.openstack.org" };
const GCE: Migration = Migration { plugin: "kubernetes.io/gce-pd", driver: "pd.csi.storage.gke.io" };
const PORTWORX: Migration = Migration { plugin: "kubernetes.io/portworx-volume", driver: "pxd.portworx.com" };
const VSPHERE: Migration = Migration { plugin: "kubernetes.io/vsphere-volume", driver: "csi.vsphere.vmware.com" };

/// The CSI driver that has replaced an in-tree plugin.
pub(crate) fn driver_replacing(plugin: &str) -> Option<&'static str> {
    let migrations = [AWS, AZURE_DISK, AZURE_FILE, CINDER, GCE, PORTWORX, VSPHERE];
    migrations.into_iter().find(|migration| migration.plugin == plugin).map(|migration| migration.driver)
}

#[derive(Debug, PartialEq)]
pub(crate) enum Backend {
    Disk(Disk),
    HostPath,
    Nfs,
    /// Its driver is a program on the manager's own machine.
    Flex,
    /// Needs nothing of a manager, as a local volume does.
    Other,
}

/// Storage that a kubelet mounts only once its Node lists it as attached, unless a CSIDriver says otherwise.
#[derive(Debug, PartialEq)]
pub(crate) struct Disk {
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
        name.strip_prefix(CSI_PREFIX)?.split_once('^')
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
    host_path: Option<IgnoredAny>,
    nfs: Option<IgnoredAny>,
    flex_volume: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Csi {
    driver: Text,
    volume_handle: Text,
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
        let csi_name = |driver: &str, handle: &str| format_smolstr!("{CSI_PREFIX}{driver}^{handle}");
        let (name, migration) = match (sources.migrated(meta, spec), sources) {
            (Some((migration, handle)), _) => (csi_name(migration.driver, &handle), Some(migration)),
            (_, Sources { csi: Some(csi), .. }) => (csi_name(&csi.driver, &csi.volume_handle), None),
            (_, Sources { iscsi: Some(disk), .. }) => (disk.name(), None),
            (_, Sources { fc: Some(disk), .. }) => (disk.name(), None),
            (_, Sources { host_path: Some(_), .. }) => return Ok(Self::HostPath),
            (_, Sources { nfs: Some(_), .. }) => return Ok(Self::Nfs),
            (_, Sources { flex_volume: Some(_), .. }) => return Ok(Self::Flex),
            _ => return Ok(Self::Other),
        };
        // Several nodes can share a GCE disk only if none may write to it.
        let shared = match migration == Some(&GCE) {
            true => allows("ReadOnlyMany") && !allows("ReadWriteOnce") && !allows("ReadWriteMany"),
            false => allows("ReadOnlyMany") || allows("ReadWriteMany"),
        };
        Ok(Self::Disk(Disk { name, exclusive: !shared, migration }))
    }
}

impl Sources {
    fn migrated(&self, meta: &Meta, spec: &VolumeSpec) -> Option<(&'static Migration, Text)> {
        let id = |disk: &Option<VendorDisk>| disk.as_ref().map(|disk| disk.id.clone());
        let handles = [
            (&AWS, id(&self.aws_elastic_block_store).map(|id| aws_handle(&id))),
            (&AZURE_DISK, id(&self.azure_disk)),
            (&AZURE_FILE, self.azure_file.as_ref().map(|share| share.handle(meta, spec))),
            (&CINDER, id(&self.cinder)),
            (&GCE, id(&self.gce_persistent_disk).map(|name| gce_handle(&name, meta))),
            (&PORTWORX, id(&self.portworx_volume)),
            (&VSPHERE, id(&self.vsphere_volume)),
        ];
        handles.into_iter().find_map(|(migration, handle)| Some((migration, handle?)))
    }
}

/// An ID is bare, or has the form `aws://ZONE/ID`.
fn aws_handle(id: &str) -> Text {
    id.strip_prefix("aws://").and_then(|rest| rest.split_once('/')).map_or(id, |(_, id)| id.trim_matches('/')).into()
}

fn gce_handle(disk: &str, meta: &Meta) -> Text {
    let labels = ["failure-domain.beta.kubernetes.io/zone", "topology.kubernetes.io/zone"];
    let zones = labels.into_iter().find_map(|label| meta.labels.get(label).filter(|zones| !zones.is_empty()));
    let zones = zones.unwrap_or("UNSPECIFIED");
    match zones.split_once("__") {
        None => format_smolstr!("projects/UNSPECIFIED/zones/{zones}/disks/{disk}"),
        Some((zone, _)) => {
            let region = zone.rsplit_once('-').map_or(zone, |(region, _)| region);
            format_smolstr!("projects/UNSPECIFIED/regions/{region}/disks/{disk}")
        }
    }
}

impl AzureFile {
    fn handle(&self, meta: &Meta, spec: &VolumeSpec) -> Text {
        let group = meta.annotations.get("kubernetes.io/azure-file-resource-group").unwrap_or_default();
        let account = self.secret_name.split_once("azure-storage-account-").and_then(|it| it.1.rsplit_once("-secret"));
        let account = account.map_or(self.secret_name.as_str(), |(account, _)| account);
        let claim_namespace = spec.claim_ref.as_ref().map(|claim| claim.namespace.as_str());
        let namespace = self.secret_namespace.as_deref().or(claim_namespace).unwrap_or_default();
        format_smolstr!("{group}#{account}#{}#{}#{namespace}", self.share_name, meta.name)
    }
}
