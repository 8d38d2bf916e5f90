//! The VolumeAttributesClass, kept whole to be written back.

use serde_json::{Map, Value};

use crate::{Meta, Object, Resource, api_struct};

#[api_struct(derive(Debug, Object, Resource))]
#[resource(cluster_scoped("storage.k8s.io", "v1", "VolumeAttributesClass", "volumeattributesclasses"), optional)]
pub struct VolumeAttributesClass {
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
