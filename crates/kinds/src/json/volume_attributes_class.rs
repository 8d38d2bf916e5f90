//! The VolumeAttributesClass, kept whole to be written back.

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{Kind, Meta, Object, Resource};

#[derive(Debug, Deserialize)]
pub struct VolumeAttributesClass {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

impl VolumeAttributesClass {
    /// Everything beside the type and the metadata.
    pub fn fields(&self) -> Map<String, Value> {
        let mut fields = self.rest.clone();
        fields.retain(|field, _| field != "apiVersion" && field != "kind");
        fields
    }
}

impl Object for VolumeAttributesClass {
    fn meta(&self) -> &Meta {
        &self.meta
    }
}

impl Resource for VolumeAttributesClass {
    const KIND: &'static Kind =
        &Kind::cluster_scoped("storage.k8s.io", "v1", "VolumeAttributesClass", "volumeattributesclasses");
    const OPTIONAL: bool = true;
}
