//! The plan and the orders, in the annotations of a Lease that nobody holds.
//!
//! Stock needs only a Lease in order to run, so clusters keep their webhooks away from that kind.

use std::collections::BTreeMap;

use k8s_openapi::api::{coordination::v1::Lease, core::v1::ConfigMap};
use serde_json::{Value, json};
use shoal_sharding::{DecodePlanError, Orders, Plan};

use super::{ClusterError, Directory};

/// The annotation that holds the plan.
pub const PLAN_KEY: &str = "shoal.dev/plan";

/// The annotation that holds the orders.
pub const ORDERS_KEY: &str = "shoal.dev/orders";

/// The plan's object, as it was read.
#[derive(Clone, Debug)]
pub struct StoredPlan {
    /// What it holds.
    pub plan: Result<Plan, DecodePlanError>,
    /// The orders beside it, unless they are damaged.
    pub orders: Option<Orders>,
    /// Its resourceVersion.
    pub version: String,
}

impl StoredPlan {
    fn decode(texts: Option<BTreeMap<String, String>>, [plan, orders]: [&str; 2], version: Option<String>) -> Self {
        let texts = texts.unwrap_or_default();
        let missing = || DecodePlanError::Damaged(format!("it has no {plan}"));
        Self {
            plan: texts.get(plan).ok_or_else(missing).and_then(|text| Plan::decode(text)),
            orders: texts.get(orders).map_or(Some(Orders::default()), |text| serde_json::from_str(text).ok()),
            version: version.unwrap_or_default(),
        }
    }
}

impl Directory {
    /// Reads the plan, if there is one.
    pub async fn read_plan(&self) -> Result<Option<StoredPlan>, ClusterError> {
        let stored = self.read::<Lease>(&self.plan_name()).await?.map(|lease| lease.metadata);
        Ok(stored.map(|meta| StoredPlan::decode(meta.annotations, [PLAN_KEY, ORDERS_KEY], meta.resource_version)))
    }

    /// Reads the ConfigMap in which an earlier release kept the plan, if there is one.
    pub async fn read_former_plan(&self) -> Result<Option<StoredPlan>, ClusterError> {
        let stored = self.read::<ConfigMap>(&self.plan_name()).await?;
        Ok(stored.map(|map| StoredPlan::decode(map.data, ["plan.json", "orders.json"], map.metadata.resource_version)))
    }

    /// Stores the plan if the stored one is still at `version`, or is still missing. Returns the new version.
    pub async fn write_plan(&self, plan: &Plan, version: Option<&str>) -> Result<String, ClusterError> {
        self.write_parts(Some(plan), None, version).await
    }

    /// The same for the plan, the orders or both.
    pub async fn write_parts(
        &self,
        plan: Option<&Plan>,
        orders: Option<&Orders>,
        version: Option<&str>,
    ) -> Result<String, ClusterError> {
        let parts = [(PLAN_KEY, plan.map(Plan::encode)), (ORDERS_KEY, orders.map(|orders| json!(orders).to_string()))];
        let annotations: Value = parts.into_iter().filter_map(|(key, text)| Some((key, text?))).collect();
        let content = json!({"metadata": {"annotations": annotations}});
        Ok(self
            .write::<Lease>(&self.plan_name(), version, content)
            .await?
            .metadata
            .resource_version
            .unwrap_or_default())
    }
}
