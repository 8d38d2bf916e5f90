//! What the slim Pod and Node keep of volumes. One that has none pays for no allocation and no index entry.

use serde::Serialize;
use smol_str::format_smolstr;

use super::{InlineVolumeSpec, text};
use crate::{Text, api_struct, wire::pb};

/// A volume that is described in its pod, and needs something of a controller.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InlineVolume {
    /// The volume's name within the pod.
    pub name: Text,
    /// What it is.
    pub source: InlineSource,
}

/// What an [`InlineVolume`] is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum InlineSource {
    /// A template, from which a claim is made for the pod.
    Ephemeral,
    /// Storage that has to be attached to the pod's node.
    Disk(InlineDisk),
    /// A volume whose driver is a program on each machine.
    Flex,
}

/// A disk on a storage network or in a cloud, with no PersistentVolume between it and the pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InlineDisk {
    /// As in a Node's status.
    pub name: Text,
    /// What a CSI driver needs to attach it. A disk on a storage network has no driver.
    pub spec: Option<Box<InlineVolumeSpec>>,
}

/// An iSCSI disk.
#[api_struct(derive(Clone, Debug))]
pub struct Iscsi {
    target_portal: Text,
    iqn: Text,
    lun: i32,
}

/// A Fibre Channel disk.
#[api_struct(derive(Clone, Debug))]
pub struct FibreChannel {
    #[serde(rename = "targetWWNs")]
    target_wwns: Vec<Text>,
    lun: i32,
    wwids: Vec<Text>,
}

/// An entry of a Node's `status.volumesAttached`. It can be written back without loss.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AttachedVolume {
    /// The name that the kubelet knows the volume by.
    pub name: Text,
    /// Empty for CSI, iSCSI and Fibre Channel.
    pub device_path: Text,
}

impl Iscsi {
    /// Begins every such disk's name.
    pub const PREFIX: &str = "kubernetes.io/iscsi/";

    /// The disk's name in a Node's status.
    pub fn name(&self) -> Text {
        format_smolstr!("{}{}:{}:{}", Self::PREFIX, self.target_portal, self.iqn, self.lun)
    }
}

impl FibreChannel {
    /// Begins every such disk's name.
    pub const PREFIX: &str = "kubernetes.io/fc/";

    /// The disk's name in a Node's status, where lists are spelt as Go prints them.
    pub fn name(&self) -> Text {
        match self.target_wwns.is_empty() {
            true => format_smolstr!("{}[{}]", Self::PREFIX, self.wwids.join(" ")),
            false => format_smolstr!("{}[{}]:{}", Self::PREFIX, self.target_wwns.join(" "), self.lun),
        }
    }
}

impl InlineVolume {
    pub(super) fn decode(volume: &pb::Volume, namespace: &str) -> Option<Self> {
        use pb::volume_source::Kind;
        let source = match volume.source.as_ref()?.kind.as_ref()? {
            Kind::PersistentVolumeClaim(_) => return None,
            Kind::Ephemeral(_) => InlineSource::Ephemeral,
            Kind::Iscsi(disk) => {
                let disk = Iscsi { target_portal: text(&disk.target_portal), iqn: text(&disk.iqn), lun: disk.lun };
                InlineSource::Disk(InlineDisk { name: disk.name(), spec: None })
            }
            Kind::Fc(disk) => {
                let [target_wwns, wwids] = [&disk.target_wwns, &disk.wwids].map(|ids| ids.iter().map(text).collect());
                let disk = FibreChannel { target_wwns, lun: disk.lun, wwids };
                InlineSource::Disk(InlineDisk { name: disk.name(), spec: None })
            }
            Kind::FlexVolume(_) => InlineSource::Flex,
            _ => {
                let spec = InlineVolumeSpec::translate(volume, namespace)?;
                InlineSource::Disk(InlineDisk { name: spec.disk_name(), spec: Some(Box::new(spec)) })
            }
        };
        Some(Self { name: text(&volume.name), source })
    }
}

impl AttachedVolume {
    pub(super) fn decode(volume: &pb::AttachedVolume) -> Self {
        Self { name: text(&volume.name), device_path: text(&volume.device_path) }
    }
}
