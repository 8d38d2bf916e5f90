//! The leader's hold on the stored plan: every write is a compare-and-swap, and a plan that was lost is rebuilt.
//!
//! A plan that the former release left in its ConfigMap is migrated. That ConfigMap is only read: the two releases hold
//! the manager Lease under different names, so their workers exclude each other as the fleet and stock do.

use shoal_api::{ClusterError, StoredPlan};
use shoal_sharding::{DecodePlanError, Layout, ManagerLeaseKeeper, Orders, Plan};
use tokio::time::timeout;

use crate::{
    config::{Coordinator, LEADING, STOCK_LEASE},
    error::Error,
    metrics,
};

pub(crate) struct PlanStore<'a> {
    coordinator: &'a Coordinator,
    /// The resourceVersion at which the Lease was last seen, if it existed.
    version: Option<String>,
    /// The last that could be read. If the Lease is lost, they go into the next.
    orders: Orders,
}

/// What a look at the stored plan found.
pub(crate) enum Verification {
    /// It is what the leader last stored.
    Unchanged,
    /// It is that too, but something beside it was written, such as the orders.
    Touched,
    /// It is the proposal whose write seemed to fail.
    Proposal,
    /// It was something else, and this has replaced it. Whatever the leader knew is void.
    Replaced(Box<Plan>),
    /// The API server did not say.
    Unknown,
}

/// Why a term has no first plan.
#[derive(Debug, thiserror::Error)]
enum Obstacle {
    #[error(transparent)]
    Cluster(#[from] ClusterError),
    #[error("there is no plan, and the former release's may be waiting to be migrated: {0}")]
    FormerUnreadable(ClusterError),
    #[error("the orders in {0} are damaged: replace them with the former release's `shoal resume`")]
    FormerOrders(String),
    #[error(transparent)]
    Fatal(#[from] Error),
}

impl<'a> PlanStore<'a> {
    pub fn new(coordinator: &'a Coordinator) -> Self {
        Self { coordinator, version: None, orders: Orders::default() }
    }

    pub fn orders(&self) -> &Orders {
        &self.orders
    }

    /// Stores the first plan of a term. `first_ever` says that no coordinator is known to have led before.
    pub async fn take_up(&mut self, first_ever: bool) -> Result<Plan, Error> {
        loop {
            match self.store_first(first_ever).await {
                Ok(plan) => return Ok(plan),
                Err(Obstacle::Fatal(error)) => return Err(error),
                Err(Obstacle::Cluster(ClusterError::Conflict(_))) => {}
                Err(error) => {
                    tracing::warn!(%error, "cannot take up the plan");
                    self.coordinator.health.set(LEADING, Err(error.to_string()));
                }
            }
            tokio::time::sleep(self.coordinator.timers.period()).await;
        }
    }

    async fn store_first(&mut self, first_ever: bool) -> Result<Plan, Obstacle> {
        let Coordinator { directory, timers, .. } = self.coordinator;
        // ConfigMaps that hang must not hold up a failover.
        let glance = timeout(timers.heartbeat(), directory.read_former_plan());
        let (stored, glance) = tokio::join!(directory.read_plan(), glance);
        let (stored, usual) =
            (stored?, if directory.is_shadow() { directory.private_lease() } else { STOCK_LEASE.into() });
        let former = match glance {
            Ok(Ok(former)) => former,
            // After a rollback, the former release has been at work since the stored plan was migrated.
            _ if stored.is_some() && !self.holds(&usual).await.unwrap_or(true) => {
                directory.read_former_plan().await.ok().flatten()
            }
            _ if stored.is_some() || first_ever || self.holds(&usual).await? => None,
            _ => directory.read_former_plan().await.map_err(Obstacle::FormerUnreadable)?,
        };
        self.version = stored.as_ref().map(|stored| stored.version.clone());
        self.take_orders(stored.as_ref());

        let (empty, mut orders) = (Plan::new(Layout::default()), None);
        let plan = match former.filter(|former| is_unmigrated(former, stored.as_ref())) {
            Some(former) => {
                let theirs = former.orders.ok_or_else(|| Obstacle::FormerOrders(self.describe("ConfigMap")))?;
                // Serials are resourceVersions, so those of two objects can be compared.
                orders = Some(theirs).filter(|theirs| theirs.serial > self.orders.serial);
                let mut is_in_control = false;
                for key in former.plan.iter().flat_map(Plan::manager_leases).chain([usual.as_str()]) {
                    is_in_control |= self.holds(key).await?;
                }
                // This release has lost its plan, and the handback for the upgrade is long over.
                orders.take_if(|_| is_in_control && stored.is_none());
                self.migrate(former.plan, stored, is_in_control)?
            }
            // Only a fleet that has never acted can skip the wait that follows a lost plan.
            None if first_ever && stored.is_none() && !self.holds(&usual).await? => empty.in_next_term(),
            None => self.successor(stored, &empty)?,
        };
        self.try_write(&plan, orders.as_ref()).await?;
        self.orders = orders.unwrap_or_else(|| self.orders.clone());
        Ok(plan)
    }

    /// The plan that takes the place of the `stored` one, made from the `former` release's.
    fn migrate(
        &mut self,
        former: Result<Plan, DecodePlanError>,
        stored: Option<StoredPlan>,
        is_in_control: bool,
    ) -> Result<Plan, Error> {
        let (source, permit) = (self.describe("ConfigMap"), self.coordinator.timers.permit());
        let former = match former {
            Ok(former) => former,
            Err(DecodePlanError::Damaged(_)) => return self.successor(stored, &Plan::new(Layout::default())),
            Err(newer @ DecodePlanError::Newer(_)) => return Err(Error::Plan(source, newer)),
        };
        former.fits().map_err(|full| Error::Migration(source.clone(), full))?;
        tracing::info!(source, "migrating the plan and the orders");
        // The former workers stay members, and so unfenced, until one of this release can take their place. But if this
        // release has been here before, its workers may hold anything.
        let may_have_acted = stored.is_some() || is_in_control;
        let present = stored.and_then(|stored| stored.plan.ok());
        let timer = present.as_ref().and_then(Plan::longest_timer).unwrap_or_default().max(permit);
        let plan = former.migrated(present.as_ref());
        Ok(if may_have_acted { plan.rebuilt(timer) } else { plan }.in_next_term())
    }

    /// Whether a manager Lease bears one of the fleet's names.
    async fn holds(&self, key: &str) -> Result<bool, ClusterError> {
        let directory = &self.coordinator.directory;
        let lease = directory.manager_lease(key).read().await?;
        Ok(lease.is_some_and(|lease| ManagerLeaseKeeper::is_fleet(&directory.identity(), &lease.record.holder)))
    }

    fn describe(&self, kind: &str) -> String {
        let directory = &self.coordinator.directory;
        format!("{kind} {}/{}", directory.namespace(), directory.plan_name())
    }

    /// Returns whether `plan` is known to be stored. If not, it may still be.
    pub async fn write(&mut self, plan: &Plan) -> bool {
        noting_failure(self.try_write(plan, None).await).is_some()
    }

    async fn try_write(&mut self, plan: &Plan, orders: Option<&Orders>) -> Result<(), ClusterError> {
        let orders = orders.or(Some(&self.orders).filter(|orders| self.version.is_none() && orders.serial > 0));
        self.version = Some(self.coordinator.directory.write_parts(Some(plan), orders, self.version.as_deref()).await?);
        metrics::PLAN_WRITES.inc();
        Ok(())
    }

    /// Compares the stored plan with the `known` one, and with a `proposal` that may have replaced that.
    pub async fn verify(&mut self, known: &Plan, proposal: Option<&Plan>) -> Result<Verification, Error> {
        let Some(stored) = noting_failure(self.coordinator.directory.read_plan().await) else {
            return Ok(Verification::Unknown);
        };
        self.take_orders(stored.as_ref());
        if let Some(StoredPlan { plan: Ok(plan), version, .. }) = &stored
            && (plan == known || Some(plan) == proposal)
        {
            let touched = self.version.replace(version.clone()).as_ref() != Some(version);
            let same = if touched { Verification::Touched } else { Verification::Unchanged };
            return Ok(if plan == known { same } else { Verification::Proposal });
        }
        // Until the replacement is stored, no proposal built on `known` may be.
        let trusted = self.version.clone();
        let plan = self.successor(stored, known)?;
        if self.write(&plan).await {
            return Ok(Verification::Replaced(plan.into()));
        }
        self.version = trusted;
        Ok(Verification::Unknown)
    }

    fn take_orders(&mut self, stored: Option<&StoredPlan>) {
        if let Some(orders) = stored.and_then(|stored| stored.orders.as_ref()) {
            self.orders.clone_from(orders);
        }
    }

    /// The plan with which to take over from `stored`, given the newest one `known` to have existed.
    fn successor(&mut self, stored: Option<StoredPlan>, known: &Plan) -> Result<Plan, Error> {
        self.version = stored.as_ref().map(|stored| stored.version.clone());
        let fault = match stored.map(|stored| stored.plan) {
            Some(Ok(plan)) if known.revision() == 0 || plan.revision() > known.revision() => {
                return Ok(plan.in_next_term());
            }
            Some(Ok(_)) => "it was edited, or an old copy was put back".into(),
            Some(Err(damage @ DecodePlanError::Damaged(_))) => damage.to_string(),
            Some(Err(newer @ DecodePlanError::Newer(_))) => {
                return Err(Error::Plan(self.describe("Lease"), newer));
            }
            None => "it is missing".into(),
        };
        tracing::warn!(?fault, "rebuilding the plan: every shard waits out the timer");
        metrics::PLAN_REBUILDS.inc();
        Ok(known.rebuilt(self.coordinator.timers.permit()).in_next_term())
    }
}

/// Whether the `former` release's ConfigMap has something that the `stored` plan lacks.
fn is_unmigrated(former: &StoredPlan, stored: Option<&StoredPlan>) -> bool {
    match (stored.map(|stored| &stored.plan), &former.plan) {
        (Some(Ok(present)), Ok(plan)) => !present.is_migrated_from(plan) && former.orders.is_some(),
        (Some(Ok(_)), Err(_)) | (Some(Err(DecodePlanError::Newer(_))), _) => false,
        (Some(Err(DecodePlanError::Damaged(_))) | None, _) => true,
    }
}

fn noting_failure<T>(result: Result<T, ClusterError>) -> Option<T> {
    match &result {
        Ok(_) | Err(ClusterError::Conflict(_)) => {}
        Err(error) => tracing::warn!(%error, "cannot keep the plan"),
    }
    result.ok()
}

#[cfg(test)]
mod tests {
    use http::Method;
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::{CALL_TIMEOUT, Cluster, Fault};

    const CONFIG_MAP: &str = "/api/v1/namespaces/kube-system/configmaps/shoal-plan";

    /// Has the former release lead for its `term`th time, and hand back with `serial`.
    fn lead_formerly(cluster: &Cluster, term: usize, serial: u64) {
        let plan = (0..term).fold(Plan::new(Layout::default()), |plan, _| plan.in_next_term());
        let orders = json!({"serial": serial, "lease": "handback"});
        let data = json!({"plan.json": plan.encode(), "orders.json": orders.to_string()});
        cluster.server.send(Method::DELETE, CONFIG_MAP, Value::Null).ok();
        let object = json!({"metadata": {"name": "shoal-plan"}, "data": data});
        cluster.server.send(Method::POST, CONFIG_MAP.trim_end_matches("/shoal-plan"), object).unwrap();
    }

    /// The orders that are stored once a new leader has taken up the plan.
    async fn orders_after_take_up(coordinator: &Coordinator) -> Orders {
        let mut store = PlanStore::new(coordinator);
        store.take_up(false).await.unwrap();
        let stored = coordinator.directory.read_plan().await.unwrap().unwrap().orders.unwrap();
        assert_eq!(*store.orders(), stored);
        stored
    }

    #[tokio::test(start_paused = true)]
    async fn a_lost_plan_brings_back_the_upgrades_handback_only_if_the_fleet_is_not_in_control() {
        for is_in_control in [false, true] {
            let cluster = Cluster::default();
            let coordinator @ Coordinator { directory, timers, .. } = &cluster.coordinator("leader");
            lead_formerly(&cluster, 1, 7);
            let holder = if is_in_control { directory.identity() } else { directory.former_identity() };
            directory.manager_lease(STOCK_LEASE).hold(None, &holder, timers.lease()).await.unwrap();
            assert_eq!(orders_after_take_up(coordinator).await.hand_back(), !is_in_control);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_second_upgrade_waits_for_a_slow_config_map_and_takes_only_newer_orders() {
        for (serial, expected) in [(5, 7), (9, 9)] {
            let cluster = Cluster::default();
            let coordinator = cluster.coordinator("leader");
            lead_formerly(&cluster, 1, 7);
            assert_eq!(orders_after_take_up(&coordinator).await.serial, 7);
            lead_formerly(&cluster, 2, serial);
            cluster.inject("/configmaps/", Fault::Delay(CALL_TIMEOUT / 2));
            assert_eq!(orders_after_take_up(&coordinator).await.serial, expected);
        }
    }
}
