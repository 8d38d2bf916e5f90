//! The manager Lease, which keeps the fleet and stock from acting together.
//!
//! Workers name the Lease that they need. It is kept only while a synced worker is connected, so a fleet with no
//! workers leaves the cluster to stock.

use std::{collections::BTreeMap, convert::Infallible};

use shoal_api::{
    ClusterError, Directory, LeaseHandle, StoredLease, StoredPlan,
    v1::{self, coordinator_message::Body},
};
use shoal_seams::Instant;
use shoal_sharding::{LeaseInputs, LeaseOrder, ManagerLeaseKeeper, Service, Timers, handoff::Condition};
use tokio::time::{sleep, timeout_at};

use crate::{
    config::Coordinator,
    metrics,
    term::{State, Term},
};

/// Renewals come a little faster than workers read, so that each read sees one and no worker steps in needlessly.
const RENEWAL_SHARE_OF_PERIOD: f64 = 0.9;

/// Stands in for an order while the Lease is taken from the former release's workers. No order has this number.
const SUCCESSION: LeaseOrder = LeaseOrder::Takeover(u64::MAX);

pub(crate) async fn keep(coordinator: &Coordinator, term: &Term) -> Infallible {
    let (directory, mut kept) = (&coordinator.directory, BTreeMap::<String, ManagerLease>::new());
    loop {
        let started = Instant::now();
        let (wanted, orders, overview) = {
            let state = term.state();
            (wanted(&state, started), state.orders.clone(), state.leader.overview(started))
        };
        kept.retain(|name, _| wanted.contains_key(name));
        let mut wake = started + term.timers.period();
        for (name, &timers) in &wanted {
            let lease = kept.entry(name.clone()).or_insert_with(|| ManagerLease::new(directory, name));
            // No other manager would come for a Lease of the fleet's own.
            let (service, hindrance) = if *name == directory.private_lease() {
                (Service::Whole, None)
            } else {
                (overview.service, overview.hindrance)
            };
            let order = if lease.succeeds_former && !orders.hand_back() { Some(SUCCESSION) } else { orders.lease };
            match lease.turn(LeaseInputs { order, standby: coordinator.standby, timers, service, hindrance }).await {
                Ok(()) if lease.status.held && !orders.hand_back() => prompt_waiting_workers(&term.state()),
                Ok(()) => {}
                Err(error) => tracing::warn!(%error, "cannot keep the manager Lease"),
            }
            let due = lease.keeper.due().filter(|due| *due > started);
            wake = due
                .into_iter()
                .fold(wake.min(started + timers.period().mul_f64(RENEWAL_SHARE_OF_PERIOD)), Instant::min);
        }
        let leases: Vec<_> = kept.values().map(|lease| lease.status.clone()).collect();
        metrics::publish_leases(&leases, orders.hand_back());
        {
            let mut state = term.state();
            (state.manager_leases, state.orders_followed) = (leases, orders.serial);
        }
        timeout_at(wake, term.lease_wanted.notified()).await.ok();
    }
}

/// Counts the time in which this leader cannot serve workers as unserved, so that the fleet gives up its Leases. A
/// worker would otherwise renew them for ever, while the shards of those that have failed stay where they are.
pub(crate) async fn stand_down_unless(coordinator: &Coordinator, can_serve: impl Fn() -> bool) -> Infallible {
    let (Coordinator { directory, timers, .. }, mut kept) = (coordinator, BTreeMap::new());
    let mut last_able = Instant::now();
    loop {
        sleep(timers.period()).await;
        if can_serve() {
            (last_able, kept) = (Instant::now(), BTreeMap::new());
        }
        // By then stock has taken a Lease that no worker renews.
        if last_able.elapsed() < timers.lease() * 2 {
            continue;
        }
        let Ok(Some(StoredPlan { plan: Ok(plan), orders, .. })) = directory.read_plan().await else { continue };
        let longest = plan.longest_timer().unwrap_or_default();
        let timers = Timers::new(longest * 3 / 2, longest, timers.period()).map_or(*timers, |it| timers.suiting(it));
        let order = orders.and_then(|orders| orders.lease).filter(|order| *order == LeaseOrder::Handback);
        for name in plan.manager_leases().into_iter().filter(|name| *name != directory.private_lease()) {
            let lease = kept.entry(name.to_owned()).or_insert_with(|| ManagerLease::new(directory, name));
            if let Err(error) = lease
                .turn(LeaseInputs { order, standby: true, timers, service: Service::Lacking, hindrance: None })
                .await
            {
                tracing::warn!(%error, "cannot give up the manager Lease");
            }
        }
    }
}

/// Each Lease, with timers that suit every worker that names it.
fn wanted(state: &State, now: Instant) -> BTreeMap<String, Timers> {
    let mut wanted = BTreeMap::<String, Timers>::new();
    for (instance, session) in &state.sessions {
        if state.leader.report(*instance, now).is_some_and(|report| report.condition != Condition::Starting) {
            let own = session.profile.timers;
            wanted
                .entry(session.profile.manager_lease.clone())
                .and_modify(|all| *all = all.suiting(own))
                .or_insert(own);
        }
    }
    wanted
}

fn prompt_waiting_workers(state: &State) {
    for (instance, session) in &state.sessions {
        let condition = state.leader.report(*instance, Instant::now()).map(|report| report.condition);
        if matches!(condition, Some(Condition::Paused | Condition::Standby)) {
            session.send(Body::Recheck(v1::Recheck {}));
        }
    }
}

struct ManagerLease {
    lease: LeaseHandle,
    identity: String,
    former_identity: String,
    /// The former release held it, and no other manager has since. It is then taken with no order and no back-off.
    succeeds_former: bool,
    keeper: ManagerLeaseKeeper,
    /// Our last write, which saves a read as long as nobody else writes.
    written: Option<StoredLease>,
    status: v1::ManagerLease,
}

impl ManagerLease {
    fn new(directory: &Directory, name: &str) -> Self {
        Self {
            lease: directory.manager_lease(name),
            identity: directory.identity(),
            former_identity: directory.former_identity(),
            succeeds_former: false,
            keeper: ManagerLeaseKeeper::new(directory.identity()),
            written: None,
            status: v1::ManagerLease { name: name.into(), ..Default::default() },
        }
    }

    async fn turn(&mut self, inputs: LeaseInputs) -> Result<(), ClusterError> {
        if let Some(written) = self.written.take()
            && self.act_on(Some(written), inputs).await.is_ok()
        {
            return Ok(());
        }
        let seen = self.lease.read().await?;
        self.act_on(seen, inputs).await
    }

    async fn act_on(&mut self, mut seen: Option<StoredLease>, inputs: LeaseInputs) -> Result<(), ClusterError> {
        let manager_record = seen.as_ref().map(StoredLease::manager_record);
        if let Some(hold) = self.keeper.turn(manager_record.as_ref(), inputs, Instant::now()) {
            let written = self.lease.hold_noting(seen.as_ref(), &hold).await?;
            self.keeper.note(&written.manager_record(), Instant::now());
            self.written = Some(written);
            seen.clone_from(&self.written);
        }
        self.note(seen.map(|seen| seen.record.holder).unwrap_or_default());
        Ok(())
    }

    fn note(&mut self, holder: String) {
        if holder != self.status.holder {
            let (held, lease) = (holder == self.identity, &self.status.name);
            if held {
                tracing::info!(lease, "the fleet holds the manager Lease");
            } else if self.status.held && ManagerLeaseKeeper::is_fleet(&self.identity, &holder) {
                tracing::error!(
                    lease,
                    "shards have been unserved for too long: leaving the cluster to another manager"
                );
            } else {
                tracing::info!(lease, ?holder, "standing by");
            }
            let is_claimed = !held && ManagerLeaseKeeper::is_fleet(&self.identity, &holder);
            self.succeeds_former = holder == self.former_identity || (self.succeeds_former && is_claimed);
            (self.status.holder, self.status.held) = (holder, held);
        }
    }
}
