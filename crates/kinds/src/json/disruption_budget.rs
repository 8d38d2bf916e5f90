//! The PodDisruptionBudget.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{IntOrPercent, StandardCondition};
use crate::{Meta, Object, Opaque, Resource, Selector, Text, api_struct};

#[api_struct(derive(Clone, Debug, Object, Resource))]
#[resource(namespaced("policy", "v1", "PodDisruptionBudget", "poddisruptionbudgets"))]
pub struct DisruptionBudget {
    pub meta: Meta,
    pub spec: BudgetSpec,
    pub status: BudgetStatus,
}

#[api_struct(derive(Clone, Debug))]
pub struct BudgetSpec {
    /// An empty one selects every pod, and a missing one none.
    pub selector: Option<Opaque<Selector>>,
    pub min_available: Option<IntOrPercent>,
    pub max_unavailable: Option<IntOrPercent>,
}

#[api_struct(derive(Clone, Debug, PartialEq, Eq, Serialize))]
pub struct BudgetStatus {
    pub observed_generation: i64,
    /// The pods whose eviction the API server has granted, and when.
    #[serde(with = "eviction_times")]
    pub disrupted_pods: BTreeMap<Text, Timestamp>,
    pub disruptions_allowed: u32,
    pub current_healthy: u32,
    pub desired_healthy: u32,
    pub expected_pods: u32,
    pub conditions: Vec<StandardCondition>,
}

/// [`crate::time`] for the values of a map. Go's zero time counts as long ago.
mod eviction_times {
    use super::*;

    #[derive(Serialize, Deserialize)]
    struct Time(#[serde(with = "crate::time")] Option<Timestamp>);

    pub fn serialize<S: serde::Serializer>(pods: &BTreeMap<Text, Timestamp>, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(pods.iter().map(|(pod, &time)| (pod, Time(Some(time)))))
    }

    pub fn deserialize<'de, D: serde::Deserializer<'de>>(
        deserializer: D,
    ) -> Result<BTreeMap<Text, Timestamp>, D::Error> {
        let pods = BTreeMap::<Text, Time>::deserialize(deserializer)?;
        Ok(pods.into_iter().map(|(pod, Time(time))| (pod, time.unwrap_or_default())).collect())
    }
}

impl DisruptionBudget {
    pub fn selects(&self, pod: &Meta) -> bool {
        self.spec.selector.as_ref().is_some_and(|selector| selector.matches(&pod.labels))
    }
}
