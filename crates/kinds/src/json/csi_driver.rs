//! The CSIDriver, which a driver need not have.

use serde::Deserialize;

use crate::{Kind, Meta, Object, Resource};

#[derive(Debug, Deserialize)]
pub struct CsiDriver {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    pub spec: CsiDriverSpec,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CsiDriverSpec {
    pub attach_required: bool,
    #[serde(default)]
    pub se_linux_mount: bool,
}

impl Object for CsiDriver {
    fn meta(&self) -> &Meta {
        &self.meta
    }
}

impl Resource for CsiDriver {
    const KIND: &'static Kind = &Kind::cluster_scoped("storage.k8s.io", "v1", "CSIDriver", "csidrivers");
}
