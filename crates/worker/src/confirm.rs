//! The reads that keep the timer running, and the renewal of the manager Lease when no coordinator does it.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use shoal_api::{LeaseHandle, StoredLease};
use shoal_seams::Instant;
use shoal_sharding::{DecodePlanError, Plan};
use tokio::time::timeout_at;

use crate::{Worker, driver::Driver, metrics};

pub(crate) struct Confirmer<'a> {
    worker: &'a Worker,
    driver: &'a Arc<Driver>,
    lease: LeaseHandle,
    /// Whether orders were ever read, to go on with if the stored ones are damaged.
    has_orders: AtomicBool,
}

impl<'a> Confirmer<'a> {
    pub fn new(worker: &'a Worker, driver: &'a Arc<Driver>) -> Self {
        Self {
            worker,
            driver,
            lease: worker.directory.manager_lease(&worker.manager_lease),
            has_orders: AtomicBool::new(false),
        }
    }

    /// Checks once a period, and whenever it is prompted.
    pub async fn run(&self, mut last: Instant) -> Infallible {
        loop {
            timeout_at(last + self.worker.timers.period(), self.driver.recheck.notified()).await.ok();
            last = self.check().await;
        }
    }

    /// One round of reads. Returns when it began.
    pub async fn check(&self) -> Instant {
        let started = Instant::now();
        let check = self.driver.ask(|follower| follower.begin_check(started));
        let (plan, lease) = tokio::join!(self.worker.directory.read_plan(), self.lease.read());

        let mut trouble = plan.as_ref().err().or(lease.as_ref().err()).map(ToString::to_string);
        let stored = plan.ok().flatten();
        let seen = lease.as_ref().ok().and_then(Option::as_ref);
        let versions = [
            stored.as_ref().and_then(|stored| stored.version.parse().ok()),
            seen.and_then(|lease| lease.version().parse().ok()),
            seen.and_then(StoredLease::writes),
        ];
        let orders = stored.as_ref().and_then(|stored| stored.orders.clone());
        if stored.is_some() && orders.is_none() {
            trouble = Some("the orders are damaged: `shoal resume` replaces them".into());
        }
        let has_orders = self.has_orders.fetch_or(orders.is_some(), Ordering::Relaxed) || orders.is_some();
        let plan = match stored.filter(|_| has_orders).map(|stored| stored.plan) {
            Some(Ok(plan)) => Some(plan),
            Some(Err(newer @ DecodePlanError::Newer(_))) => {
                trouble = Some(format!("cannot use the plan, because {newer}"));
                None
            }
            // The coordinator is about to write one.
            Some(Err(DecodePlanError::Damaged(_))) | None => None,
        };
        if let Some(cause) = &trouble {
            tracing::warn!(?cause, "cannot confirm this worker's shards");
        }
        self.worker.health.set("plan", trouble.map_or(Ok(()), Err));

        if let Some(version) = plan.as_ref().and_then(Plan::kubernetes) {
            self.driver.kubernetes.send_if_modified(|known| known.replace(version) != Some(version));
        }

        let mut neglected = false;
        self.driver.step(|follower| {
            let mut actions = follower.read_versions(versions);
            actions.extend(orders.iter().flat_map(|orders| follower.read_orders(orders)));
            actions.extend(plan.iter().flat_map(|plan| follower.read_plan(check, plan)));
            if let Ok(lease) = &lease {
                let (permit, renew) = follower.read_lease(check, lease.as_ref().map(|lease| lease.record.clone()));
                actions.push(permit);
                // A fleet with no plan should leave the cluster to stock, and so should one that no leader will mend.
                neglected = renew && plan.is_some() && !*self.driver.is_refused.borrow();
            }
            actions
        });
        if let Some(lease) = lease.ok().flatten().filter(|_| neglected) {
            self.renew(&lease).await;
        }
        started
    }

    async fn renew(&self, seen: &StoredLease) {
        let check = self.driver.ask(|follower| follower.begin_check(Instant::now()));
        // Other workers may rely on a longer Lease than this one asks for.
        let duration = seen.record.duration.max(self.worker.timers.lease());
        match self.lease.hold(Some(seen), &seen.record.holder, duration).await {
            Ok(renewed) => {
                metrics::RENEWALS.inc();
                self.driver.step(|follower| vec![follower.read_lease(check, Some(renewed.record)).0]);
            }
            Err(error) => tracing::debug!(%error, "could not renew the manager Lease"),
        }
    }
}
