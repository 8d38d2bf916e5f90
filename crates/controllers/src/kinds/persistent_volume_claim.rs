//! The PersistentVolumeClaim.

use serde::Deserialize;
use shoal_runtime::{Kind, Meta, Object, Opaque, Resource};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct PersistentVolumeClaim {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    pub spec: Opaque<ClaimSpec>,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub(crate) struct ClaimSpec {}

impl Object for PersistentVolumeClaim {
    fn meta(&self) -> &Meta {
        &self.meta
    }
}

impl Resource for PersistentVolumeClaim {
    const KIND: &'static Kind = &Kind::namespaced("", "v1", "PersistentVolumeClaim", "persistentvolumeclaims");
}
