//! The Namespace, which every worker keeps for the whole cluster.

use jiff::Timestamp;
use serde::Serialize;

use crate::{Meta, Object, Resource, Text, api_struct};

#[api_struct(derive(Clone, Debug, Object, Resource))]
#[resource(cluster_scoped("", "v1", "Namespace", "namespaces"))]
pub struct Namespace {
    pub meta: Meta,
    pub spec: NamespaceSpec,
    pub status: NamespaceStatus,
}

#[api_struct(derive(Clone, Debug))]
pub struct NamespaceSpec {
    pub finalizers: Vec<Text>,
}

#[api_struct(derive(Clone, Debug))]
pub struct NamespaceStatus {
    pub conditions: Vec<NamespaceCondition>,
}

/// It can be written back without loss.
#[api_struct(derive(Clone, Debug, PartialEq, Serialize))]
pub struct NamespaceCondition {
    #[serde(rename = "type")]
    pub name: Text,
    pub status: Text,
    pub reason: Text,
    pub message: String,
    pub last_transition_time: Option<Timestamp>,
}
