//! The Namespace, which every worker keeps for the whole cluster.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Meta, Object, Resource, Text};

#[derive(Clone, Debug, Default, Deserialize, Object, Resource)]
#[serde(default)]
#[resource(cluster_scoped("", "v1", "Namespace", "namespaces"))]
pub struct Namespace {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    pub spec: NamespaceSpec,
    pub status: NamespaceStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NamespaceSpec {
    pub finalizers: Vec<Text>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NamespaceStatus {
    pub conditions: Vec<NamespaceCondition>,
}

/// It can be written back without loss.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NamespaceCondition {
    #[serde(rename = "type")]
    pub name: Text,
    pub status: Text,
    pub reason: Text,
    pub message: String,
    #[serde(with = "crate::time")]
    pub last_transition_time: Option<Timestamp>,
}
