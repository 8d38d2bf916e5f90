//! The leader's hold on the stored plan: every write is a compare-and-swap, and a plan that was lost is rebuilt.

use shoal_api::{ClusterError, StoredPlan};
use shoal_sharding::{DecodePlanError, Layout, Orders, Plan};

use crate::{
    config::{Coordinator, STOCK_LEASE},
    error::Error,
    metrics,
};

pub(crate) struct PlanStore<'a> {
    coordinator: &'a Coordinator,
    /// The resourceVersion at which the ConfigMap was last seen, if it existed.
    version: Option<String>,
    /// The last that could be read. If the ConfigMap is lost, they go into the next.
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

impl<'a> PlanStore<'a> {
    pub fn new(coordinator: &'a Coordinator) -> Self {
        Self { coordinator, version: None, orders: Orders::default() }
    }

    pub fn orders(&self) -> &Orders {
        &self.orders
    }

    /// Stores the first plan of a term. `first_ever` says that no coordinator is known to have led before.
    pub async fn take_up(&mut self, first_ever: bool) -> Result<Plan, Error> {
        let directory = &self.coordinator.directory;
        loop {
            let attempt = async {
                let stored = directory.read_plan().await?;
                // Only a fleet that has never acted can skip the wait that follows a lost plan.
                let pristine = first_ever && stored.is_none() && {
                    let key = if directory.is_shadow() { directory.private_lease() } else { STOCK_LEASE.into() };
                    let lease = directory.manager_lease(&key).read().await?;
                    lease.is_none_or(|lease| lease.record.holder != directory.identity())
                };
                Ok((stored, pristine))
            };
            if let Some((stored, pristine)) = noting_failure(attempt.await) {
                self.take_orders(stored.as_ref());
                let empty = Plan::new(Layout::default());
                let plan = if pristine { empty.in_next_term() } else { self.successor(stored, &empty)? };
                if self.write(&plan).await {
                    return Ok(plan);
                }
            }
            tokio::time::sleep(self.coordinator.timers.period()).await;
        }
    }

    /// Returns whether `plan` is known to be stored. If not, it may still be.
    pub async fn write(&mut self, plan: &Plan) -> bool {
        let orders = Some(&self.orders).filter(|orders| self.version.is_none() && orders.serial > 0);
        let written = self.coordinator.directory.write_parts(Some(plan), orders, self.version.as_deref()).await;
        let Some(version) = noting_failure(written) else { return false };
        self.version = Some(version);
        metrics::PLAN_WRITES.inc();
        true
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
        let directory = &self.coordinator.directory;
        self.version = stored.as_ref().map(|stored| stored.version.clone());
        let fault = match stored.map(|stored| stored.plan) {
            Some(Ok(plan)) if known.revision() == 0 || plan.revision() > known.revision() => {
                return Ok(plan.in_next_term());
            }
            Some(Ok(_)) => "it was edited, or an old copy was put back".into(),
            Some(Err(damage @ DecodePlanError::Damaged(_))) => damage.to_string(),
            Some(Err(newer @ DecodePlanError::Newer(_))) => {
                return Err(Error::Plan(format!("{}/{}", directory.namespace(), directory.plan_name()), newer));
            }
            None => "it is missing".into(),
        };
        tracing::warn!(?fault, "rebuilding the plan: every shard waits out the timer");
        metrics::PLAN_REBUILDS.inc();
        Ok(known.rebuilt(self.coordinator.timers.permit()).in_next_term())
    }
}

fn noting_failure<T>(result: Result<T, ClusterError>) -> Option<T> {
    match &result {
        Ok(_) | Err(ClusterError::Conflict(_)) => {}
        Err(error) => tracing::warn!(%error, "cannot keep the plan"),
    }
    result.ok()
}
