//! A ConfigMap's content, for the controllers that each watch one by name.

use serde::Serialize;
use shoal_runtime::{Kind, TextMap, api_struct};

pub(super) const CONFIG_MAP: &Kind = &Kind::namespaced("", "v1", "ConfigMap", "configmaps");

/// All of a ConfigMap beside its metadata.
#[api_struct(derive(Clone, Debug, PartialEq, Serialize))]
pub(super) struct Content {
    pub data: TextMap,
    binary_data: TextMap,
    immutable: Option<bool>,
}

impl Content {
    pub(super) fn with_data(&self, data: TextMap) -> Self {
        Self { data, ..self.clone() }
    }
}
