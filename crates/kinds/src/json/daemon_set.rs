//! The DaemonSet.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{IntOrPercent, PodTemplate, scheduling::Constraints};
use crate::{Meta, Object, Resource, Selector, api_struct};

#[api_struct(derive(Clone, Debug, Object, Resource))]
#[resource(namespaced("apps", "v1", "DaemonSet", "daemonsets"))]
pub struct DaemonSet {
    pub meta: Meta,
    pub spec: Spec,
    pub status: Status,
}

#[api_struct(derive(Clone, Debug))]
pub struct Spec {
    pub selector: Selector,
    pub template: PodTemplate<Constraints>,
    pub update_strategy: Strategy,
    pub min_ready_seconds: u32,
    pub revision_history_limit: usize,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(tag = "type", rename_all_fields = "camelCase")]
pub enum Strategy {
    RollingUpdate {
        #[serde(default)]
        rolling_update: Limits,
    },
    /// A strategy from a later release is safest taken as this one.
    #[default]
    #[serde(other)]
    OnDelete,
}

/// Each is a number of nodes, or a share of those that should run a pod.
#[api_struct(derive(Clone, Debug))]
pub struct Limits {
    pub max_unavailable: IntOrPercent,
    pub max_surge: IntOrPercent,
}

#[api_struct(derive(Clone, Debug, PartialEq, Eq, Serialize), omit_none)]
pub struct Status {
    pub observed_generation: i64,
    pub desired_number_scheduled: i32,
    pub current_number_scheduled: i32,
    pub updated_number_scheduled: i32,
    pub number_misscheduled: i32,
    pub number_ready: i32,
    pub number_available: i32,
    pub number_unavailable: i32,
    pub collision_count: Option<i32>,
    /// Only other controllers set any.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Value>,
}
