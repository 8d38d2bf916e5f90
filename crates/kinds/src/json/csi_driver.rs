//! The CSIDriver, which a driver need not have.

use serde::Deserialize;

use crate::{Meta, Object, Resource};

#[derive(Debug, Deserialize, Object, Resource)]
#[resource(cluster_scoped("storage.k8s.io", "v1", "CSIDriver", "csidrivers"))]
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
