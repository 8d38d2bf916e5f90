//! The HorizontalPodAutoscaler.

use jiff::Timestamp;
use serde::{Deserialize, Serialize, de::IgnoredAny};

use crate::{Meta, Object, Opaque, Quantity, Resource, Text, Truth, api_struct};

#[api_struct(derive(Clone, Debug, Object, Resource))]
#[resource(namespaced("autoscaling", "v2", "HorizontalPodAutoscaler", "horizontalpodautoscalers"))]
pub struct Autoscaler {
    pub meta: Meta,
    pub spec: AutoscalerSpec,
    pub status: AutoscalerStatus,
}

#[api_struct(derive(Clone, Debug, PartialEq))]
pub struct AutoscalerSpec {
    pub scale_target_ref: Reference,
    pub min_replicas: Option<u32>,
    pub max_replicas: u32,
    pub metrics: Vec<Metric>,
    pub behavior: Option<Behavior>,
}

#[api_struct(derive(Clone, Debug, PartialEq, Eq, Serialize))]
pub struct Reference {
    pub api_version: Text,
    pub kind: Text,
    pub name: Text,
}

/// A metric in the spec, or its reading in the status. The field that `source_type` names is set.
#[api_struct(derive(Clone, Debug, PartialEq, Serialize))]
pub struct Metric {
    #[serde(rename = "type")]
    pub source_type: Text,
    pub resource: Option<MetricSource>,
    pub container_resource: Option<MetricSource>,
    pub pods: Option<MetricSource>,
    pub object: Option<MetricSource>,
    pub external: Option<MetricSource>,
}

/// The fields of all five types of source. Each type has only some.
#[api_struct(derive(Clone, Debug, PartialEq, Serialize))]
pub struct MetricSource {
    /// The resource.
    #[serde(skip_serializing_if = "str::is_empty")]
    pub name: Text,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub container: Text,
    #[serde(skip_serializing_if = "is_default")]
    pub metric: MetricName,
    #[serde(skip_serializing_if = "is_default")]
    pub described_object: Reference,
    #[serde(skip_serializing)]
    pub target: MetricValue,
    pub current: MetricValue,
}

#[api_struct(derive(Clone, Debug, PartialEq, Serialize))]
pub struct MetricName {
    pub name: Text,
    /// The API server does not check it, so it is decoded when it is used.
    pub selector: Option<Opaque<IgnoredAny>>,
}

#[api_struct(derive(Clone, Debug, PartialEq, Eq, Serialize))]
pub struct MetricValue {
    /// Only a target has one.
    #[serde(rename = "type", skip_serializing)]
    pub target_type: Text,
    pub value: Option<Quantity>,
    pub average_value: Option<Quantity>,
    pub average_utilization: Option<i32>,
}

/// The API server fills in both directions.
#[api_struct(derive(Clone, Debug, PartialEq, Eq))]
pub struct Behavior {
    pub scale_up: ScalingRules,
    pub scale_down: ScalingRules,
}

#[api_struct(derive(Clone, Debug, PartialEq, Eq))]
pub struct ScalingRules {
    pub stabilization_window_seconds: Option<u32>,
    pub select_policy: PolicyChoice,
    pub policies: Vec<ScalingPolicy>,
    pub tolerance: Option<Quantity>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum PolicyChoice {
    /// The policy that allows the greatest change.
    #[default]
    Max,
    Min,
    Disabled,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ScalingPolicy {
    #[serde(rename = "type")]
    pub unit: PolicyUnit,
    pub value: u32,
    pub period_seconds: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum PolicyUnit {
    Pods,
    Percent,
}

#[api_struct(derive(Clone, Debug, PartialEq, Serialize))]
pub struct AutoscalerStatus {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    pub last_scale_time: Option<Timestamp>,
    pub current_replicas: u32,
    pub desired_replicas: u32,
    #[serde(deserialize_with = "super::list_or_null")]
    pub current_metrics: Vec<Metric>,
    pub conditions: Vec<AutoscalerCondition>,
}

#[api_struct(derive(Clone, Debug, PartialEq, Eq, Serialize))]
pub struct AutoscalerCondition {
    #[serde(rename = "type")]
    pub name: Text,
    pub status: Truth,
    pub last_transition_time: Option<Timestamp>,
    pub reason: Text,
    pub message: String,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
