//! The VolumeAttributesClass, kept whole to be written back.

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{Meta, Object, Resource};

#[derive(Debug, Deserialize, Object, Resource)]
#[resource(cluster_scoped("storage.k8s.io", "v1", "VolumeAttributesClass", "volumeattributesclasses"), optional)]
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
