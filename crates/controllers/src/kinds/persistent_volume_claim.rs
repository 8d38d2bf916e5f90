//! The PersistentVolumeClaim.

use serde::Deserialize;
use shoal_runtime::{Kind, Meta, Object, Opaque, Resource, Text};

use crate::quantity::Quantity;

/// The older way to name a storage class, which wins over the field.
const CLASS_ANNOTATION: &str = "volume.beta.kubernetes.io/storage-class";

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct PersistentVolumeClaim {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    pub spec: Opaque<ClaimSpec>,
    pub status: ClaimStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ClaimSpec {
    pub storage_class_name: Text,
    pub volume_attributes_class_name: Text,
    pub resources: ClaimResources,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ClaimResources {
    pub requests: Size,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Size {
    pub storage: Quantity,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ClaimStatus {
    pub allocated_resources: Size,
    pub current_volume_attributes_class_name: Text,
    pub modify_volume_status: Modification,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Modification {
    pub target_volume_attributes_class_name: Text,
}

impl PersistentVolumeClaim {
    /// Empty if it has none.
    pub fn storage_class(&self) -> &str {
        self.meta.annotations.get(CLASS_ANNOTATION).unwrap_or(&self.spec.storage_class_name)
    }

    /// The classes of attributes that it asks for, has, or is on its way to.
    pub fn attributes_classes(&self) -> impl Iterator<Item = &str> {
        let (current, target) = (
            &self.status.current_volume_attributes_class_name,
            &self.status.modify_volume_status.target_volume_attributes_class_name,
        );
        [&self.spec.volume_attributes_class_name, current, target]
            .into_iter()
            .map(Text::as_str)
            .filter(|it| !it.is_empty())
    }
}

impl Object for PersistentVolumeClaim {
    fn meta(&self) -> &Meta {
        &self.meta
    }
}

impl Resource for PersistentVolumeClaim {
    const KIND: &'static Kind = &Kind::namespaced("", "v1", "PersistentVolumeClaim", "persistentvolumeclaims");
}
