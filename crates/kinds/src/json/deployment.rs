//! The Deployment.

use std::time::Duration;

use serde::Serialize;

use super::{IntOrPercent, PodTemplate, WorkloadCondition};
use crate::{Meta, Object, Opaque, Resource, Selector, api_struct};

#[api_struct(derive(Clone, Debug, Object, Resource))]
#[resource(namespaced("apps", "v1", "Deployment", "deployments"))]
pub struct Deployment {
    pub meta: Meta,
    pub spec: DeploymentSpec,
    pub status: DeploymentStatus,
}

#[api_struct(derive(Clone, Debug))]
pub struct DeploymentSpec {
    pub replicas: u32,
    pub selector: Opaque<Selector>,
    pub template: PodTemplate,
    strategy: Strategy,
    pub min_ready_seconds: u32,
    pub revision_history_limit: Option<usize>,
    pub paused: bool,
    progress_deadline_seconds: Option<i32>,
}

/// Validation ties `rollingUpdate` to the type of that name, so its absence means Recreate.
#[api_struct(derive(Clone, Copy, Debug))]
struct Strategy {
    rolling_update: Option<RollingUpdate>,
}

#[api_struct(derive(Clone, Copy, Debug))]
struct RollingUpdate {
    max_surge: IntOrPercent,
    max_unavailable: IntOrPercent,
}

#[api_struct(derive(Clone, Debug, PartialEq, Eq, Serialize), omit_none)]
pub struct DeploymentStatus {
    pub observed_generation: i64,
    pub replicas: u32,
    pub updated_replicas: u32,
    pub ready_replicas: u32,
    pub available_replicas: u32,
    pub unavailable_replicas: u32,
    pub terminating_replicas: Option<u32>,
    pub conditions: Vec<WorkloadCondition>,
    pub collision_count: Option<i32>,
}

impl DeploymentSpec {
    /// Whether all old pods must go before a new one comes.
    pub fn recreates(&self) -> bool {
        self.strategy.rolling_update.is_none()
    }

    /// The most pods that its ReplicaSets may ask for together. It is no more than the server can store.
    pub fn max_pods(&self) -> u32 {
        let surge = self.strategy.rolling_update.map_or(0, |it| it.max_surge.ceil(self.replicas as usize));
        self.replicas.saturating_add(surge.try_into().unwrap_or(u32::MAX)).min(i32::MAX.unsigned_abs())
    }

    /// The fewest pods that must stay available.
    pub fn min_available(&self) -> u32 {
        let Some(rolling) = self.strategy.rolling_update else { return self.replicas };
        let unavailable = rolling.max_unavailable.floor(self.replicas as usize).try_into().unwrap_or(u32::MAX);
        // Rounding may leave no room on either side, and a rollout needs some.
        let least = u32::from(self.max_pods() == self.replicas);
        self.replicas.saturating_sub(unavailable.max(least))
    }

    /// How long a rollout may make no progress. The largest number stands for no limit.
    pub fn progress_deadline(&self) -> Option<Duration> {
        let seconds = self.progress_deadline_seconds.filter(|&seconds| seconds != i32::MAX)?;
        Some(Duration::from_secs(seconds.try_into().ok()?))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn bounds(replicas: u32, surge: Value, unavailable: Value) -> (u32, u32) {
        let strategy = json!({"rollingUpdate": {"maxSurge": surge, "maxUnavailable": unavailable}});
        let spec = json!({"replicas": replicas, "strategy": strategy}).to_string();
        let spec: DeploymentSpec = serde_json::from_str(&spec).unwrap();
        (spec.min_available(), spec.max_pods())
    }

    #[test]
    fn surge_rounds_up_and_unavailability_down_but_not_both_to_zero() {
        assert_eq!(bounds(10, json!("25%"), json!("25%")), (8, 13));
        assert_eq!(bounds(2, json!(0), json!("1%")), (1, 2));
        assert_eq!(bounds(2, json!(1), json!(5)), (0, 3));
        assert_eq!(bounds(0, json!("25%"), json!("25%")), (0, 0));
        assert_eq!(bounds(200, json!("99999999999999999999%"), json!(0)), (200, i32::MAX.unsigned_abs()));
    }
}
