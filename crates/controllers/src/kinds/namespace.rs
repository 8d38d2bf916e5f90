//! The Namespace, which every worker keeps for the whole cluster.

use serde::Deserialize;
use shoal_runtime::{Kind, Meta, Object, Resource};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Namespace {
    #[serde(rename = "metadata")]
    pub meta: Meta,
}

impl Object for Namespace {
    fn meta(&self) -> &Meta {
        &self.meta
    }
}

impl Resource for Namespace {
    const KIND: &'static Kind = &Kind::cluster_scoped("", "v1", "Namespace", "namespaces");
}
