//! The cloud vendors' in-tree kinds of volume, as the CSI volumes that have replaced them.
//!
//! A kubelet works out such a volume's CSI handle for itself, and waits until its Node lists that. So the handles here
//! must equal those of upstream's `csi-translation-lib`, quirks included.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use smol_str::{ToSmolStr, format_smolstr};

use super::text;
use crate::{
    Text,
    wire::pb::{self, volume_source::Kind},
};

/// A CSI driver's volume.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Csi {
    /// The driver's name.
    pub driver: Text,
    /// The driver's name for the volume.
    pub volume_handle: Text,
}

impl Csi {
    /// Begins every such disk's name.
    pub const PREFIX: &str = "kubernetes.io/csi/";

    /// The disk's name in a Node's status.
    pub fn name(&self) -> Text {
        format_smolstr!("{}{}^{}", Self::PREFIX, self.driver, self.volume_handle)
    }
}

/// An in-tree plugin, and the CSI driver that has replaced it.
#[derive(Debug, PartialEq, Eq)]
pub struct Migration {
    /// The plugin's name.
    pub plugin: &'static str,
    /// The driver's name.
    pub driver: &'static str,
}

impl Migration {
    /// For `awsElasticBlockStore`.
    pub const AWS: Self = Self { plugin: "kubernetes.io/aws-ebs", driver: "ebs.csi.aws.com" };
    /// For `azureDisk`.
    pub const AZURE_DISK: Self = Self { plugin: "kubernetes.io/azure-disk", driver: "disk.csi.azure.com" };
    /// For `azureFile`.
    pub const AZURE_FILE: Self = Self { plugin: "kubernetes.io/azure-file", driver: "file.csi.azure.com" };
    /// For `cinder`.
    pub const CINDER: Self = Self { plugin: "kubernetes.io/cinder", driver: "cinder.csi.openstack.org" };
    /// For `gcePersistentDisk`.
    pub const GCE: Self = Self { plugin: "kubernetes.io/gce-pd", driver: "pd.csi.storage.gke.io" };
    /// For `portworxVolume`.
    pub const PORTWORX: Self = Self { plugin: "kubernetes.io/portworx-volume", driver: "pxd.portworx.com" };
    /// For `vsphereVolume`.
    pub const VSPHERE: Self = Self { plugin: "kubernetes.io/vsphere-volume", driver: "csi.vsphere.vmware.com" };

    /// The migration of an in-tree plugin, if it has one.
    pub fn of_plugin(plugin: &str) -> Option<Self> {
        let all =
            [Self::AWS, Self::AZURE_DISK, Self::AZURE_FILE, Self::CINDER, Self::GCE, Self::PORTWORX, Self::VSPHERE];
        all.into_iter().find(|migration| migration.plugin == plugin)
    }

    /// The handle of an AWS volume, whose ID is bare or has the form `aws://ZONE/ID`.
    pub fn aws_handle(id: &str) -> Text {
        let path = id.strip_prefix("aws://").and_then(|rest| rest.split_once('/'));
        path.map_or(id, |(_, id)| id.trim_matches('/')).into()
    }

    /// The handle of a GCE disk. `zones` is the value of its zone label, in which `__` joins those of a regional disk.
    pub fn gce_handle(disk: &str, zones: Option<&str>) -> Text {
        let zones = zones.unwrap_or("UNSPECIFIED");
        match zones.split_once("__") {
            None => format_smolstr!("projects/UNSPECIFIED/zones/{zones}/disks/{disk}"),
            Some((zone, _)) => {
                let region = zone.rsplit_once('-').map_or(zone, |(region, _)| region);
                format_smolstr!("projects/UNSPECIFIED/regions/{region}/disks/{disk}")
            }
        }
    }

    /// The handle of an Azure file share. The name of its Secret gives that of the storage account.
    pub fn azure_file_handle(resource_group: &str, secret: &SecretReference, share: &str, volume: &str) -> Text {
        let SecretReference { namespace, name } = secret;
        let account = name.split_once("azure-storage-account-").and_then(|(_, rest)| rest.rsplit_once("-secret"));
        let account = account.map_or(name.as_str(), |(account, _)| account);
        format_smolstr!("{resource_group}#{account}#{share}#{volume}#{namespace}")
    }
}

/// Names a Secret that a driver needs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct SecretReference {
    /// Its namespace.
    pub namespace: Text,
    /// Its name.
    pub name: Text,
}

/// A pod's own cloud volume as the spec of a PersistentVolume, which a VolumeAttachment takes as `inlineVolumeSpec`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct InlineVolumeSpec {
    access_modes: [AccessMode; 1],
    volume_mode: &'static str,
    csi: CsiSource,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
enum AccessMode {
    #[serde(rename = "ReadWriteOnce")]
    OneWriter,
    #[serde(rename = "ReadOnlyMany")]
    ManyReaders,
    #[serde(rename = "ReadWriteMany")]
    ManyWriters,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
struct CsiSource {
    driver: &'static str,
    volume_handle: Text,
    read_only: bool,
    fs_type: Text,
    volume_attributes: BTreeMap<&'static str, Text>,
    node_stage_secret_ref: Option<SecretReference>,
}

impl CsiSource {
    fn new(migration: &Migration, volume_handle: Text, fs_type: &Bytes, read_only: bool) -> Self {
        Self { driver: migration.driver, volume_handle, fs_type: text(fs_type), read_only, ..Self::default() }
    }

    fn with(mut self, attribute: &'static str, value: Option<Text>) -> Self {
        self.volume_attributes.extend(value.map(|value| (attribute, value)));
        self
    }
}

impl InlineVolumeSpec {
    /// Upstream's `TranslateInTreeInlineVolumeToCSI`. `None` for a volume that no CSI driver serves.
    pub(super) fn translate(volume: &pb::Volume, namespace: &str) -> Option<Self> {
        use AccessMode::*;
        let unless_empty = |value: &Bytes| (!value.is_empty()).then(|| text(value));
        let shared_if = |read_only| if read_only { ManyReaders } else { OneWriter };
        let (mode, csi) = match volume.source.as_ref()?.kind.as_ref()? {
            Kind::AwsElasticBlockStore(disk) => {
                let handle = Migration::aws_handle(&text(&disk.id));
                let csi = CsiSource::new(&Migration::AWS, handle, &disk.fs_type, disk.read_only);
                (OneWriter, csi.with("partition", Some(disk.partition.to_smolstr())))
            }
            Kind::AzureDisk(disk) if disk.kind.eq_ignore_ascii_case(b"managed") => {
                let csi = CsiSource::new(&Migration::AZURE_DISK, text(&disk.uri), &disk.fs_type, disk.read_only)
                    .with("kind", Some("Managed".into()))
                    .with("cachingmode", unless_empty(&disk.caching_mode))
                    .with("fstype", Some(text(&disk.fs_type)));
                (OneWriter, csi)
            }
            Kind::AzureFile(file) => {
                let secret = SecretReference { namespace: namespace.into(), name: text(&file.secret_name) };
                let share = text(&file.share_name);
                let handle = Migration::azure_file_handle("", &secret, &share, &text(&volume.name));
                let csi = CsiSource::new(&Migration::AZURE_FILE, handle, &Bytes::new(), file.read_only);
                (ManyWriters, CsiSource { node_stage_secret_ref: Some(secret), ..csi.with("sharename", Some(share)) })
            }
            Kind::Cinder(disk) => {
                (OneWriter, CsiSource::new(&Migration::CINDER, text(&disk.id), &disk.fs_type, disk.read_only))
            }
            Kind::GcePersistentDisk(disk) => {
                let handle = Migration::gce_handle(&text(&disk.id), None);
                let partition = if disk.partition == 0 { Text::default() } else { disk.partition.to_smolstr() };
                let csi = CsiSource::new(&Migration::GCE, handle, &disk.fs_type, disk.read_only);
                (shared_if(disk.read_only), csi.with("partition", Some(partition)))
            }
            Kind::PortworxVolume(disk) => {
                (shared_if(disk.read_only), CsiSource::new(&Migration::PORTWORX, text(&disk.id), &disk.fs_type, false))
            }
            Kind::VsphereVolume(disk) => {
                let csi = CsiSource::new(&Migration::VSPHERE, text(&disk.path), &disk.fs_type, false);
                (OneWriter, csi.with("storagepolicyname", unless_empty(&disk.storage_policy_name)))
            }
            _ => return None,
        };
        Some(Self { access_modes: [mode], volume_mode: "Filesystem", csi })
    }

    pub(super) fn disk_name(&self) -> Text {
        Csi { driver: self.csi.driver.into(), volume_handle: self.csi.volume_handle.clone() }.name()
    }

    /// Whether the volume may be attached to only one node at a time.
    pub fn is_exclusive(&self) -> bool {
        self.access_modes == [AccessMode::OneWriter]
    }
}
