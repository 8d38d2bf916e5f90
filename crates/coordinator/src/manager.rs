//! The manager Lease, which keeps the fleet and stock from acting together.
//!
//! Workers name the Lease that they need. It is taken only when it is free or has expired, and kept only while a synced
//! worker is connected, so a fleet with no workers leaves the cluster to stock.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    time::{Duration, Instant},
};

use shoal_api::{
    ClusterError, Directory, LeaseHandle, StoredLease,
    v1::{self, coordinator_message::Body},
};
use shoal_sharding::{LeaseObserver, Vacancy, handoff::Condition};
use tokio::time::timeout_at;

use crate::{
    metrics,
    term::{State, Term},
};

/// Renewals come a little faster than workers read, so that each read sees one and no worker steps in needlessly.
const RENEWAL_SHARE_OF_PERIOD: f64 = 0.9;

pub(crate) async fn keep(directory: &Directory, term: &Term) -> Infallible {
    let mut keepers = BTreeMap::<String, Keeper>::new();
    loop {
        let started = Instant::now();
        let wanted = wanted(&term.state(), started);
        keepers.retain(|name, _| wanted.contains_key(name));
        let mut wake = started + term.timers.period();
        for (name, needs) in &wanted {
            let keeper = keepers.entry(name.clone()).or_insert_with(|| Keeper::new(directory, name));
            wake = wake.min(started + needs.period.mul_f64(RENEWAL_SHARE_OF_PERIOD));
            match keeper.turn(needs.duration).await {
                Ok(Some(expiry)) => wake = wake.min(expiry),
                Ok(None) => prompt_waiting_workers(&term.state()),
                Err(error) => tracing::warn!(%error, "cannot keep the manager Lease"),
            }
        }
        let leases: Vec<_> = keepers.values().map(|keeper| keeper.status.clone()).collect();
        metrics::MANAGER_LEASE.set((!leases.is_empty() && leases.iter().all(|lease| lease.held)).into());
        term.state().manager_leases = leases;
        timeout_at(wake.into(), term.lease_wanted.notified()).await.ok();
    }
}

/// What suits every worker that names a Lease.
struct Needs {
    duration: Duration,
    period: Duration,
}

fn wanted(state: &State, now: Instant) -> BTreeMap<String, Needs> {
    let mut wanted = BTreeMap::new();
    for (instance, session) in &state.sessions {
        if state.leader.report(*instance, now).is_some_and(|report| report.condition != Condition::Starting) {
            let timers = session.profile.timers;
            let own = Needs { duration: timers.lease(), period: timers.period() };
            let needs = wanted.entry(session.hello.manager_lease.clone()).or_insert(own);
            needs.duration = needs.duration.max(timers.lease());
            needs.period = needs.period.min(timers.period());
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

struct Keeper {
    lease: LeaseHandle,
    identity: String,
    observer: LeaseObserver,
    /// Our last write, which saves a read as long as nobody else writes.
    written: Option<StoredLease>,
    status: v1::ManagerLease,
}

impl Keeper {
    fn new(directory: &Directory, name: &str) -> Self {
        Self {
            lease: directory.manager_lease(name),
            identity: directory.identity(),
            observer: LeaseObserver::default(),
            written: None,
            status: v1::ManagerLease { name: name.into(), ..Default::default() },
        }
    }

    /// Renews or takes the Lease. If another has it, returns when it will expire.
    async fn turn(&mut self, duration: Duration) -> Result<Option<Instant>, ClusterError> {
        if let Some(written) = self.written.take() {
            self.written = self.lease.hold(Some(&written), &self.identity, duration).await.ok();
        }
        if self.written.is_none() {
            let seen = self.lease.read().await?;
            let record = seen.as_ref().map(|seen| &seen.record);
            if let Vacancy::Taken { until } = self.observer.observe(&self.identity, record, Instant::now()) {
                self.note(record.map(|record| record.holder.clone()).unwrap_or_default());
                return Ok(Some(until));
            }
            let written = self.lease.hold(seen.as_ref(), &self.identity, duration).await?;
            self.observer = LeaseObserver::default();
            self.written = Some(written);
            self.note(self.identity.clone());
        }
        Ok(None)
    }

    fn note(&mut self, holder: String) {
        if holder != self.status.holder {
            let (held, lease) = (holder == self.identity, &self.status.name);
            if held {
                tracing::info!(lease, "the fleet holds the manager Lease");
            } else {
                tracing::info!(lease, ?holder, "standing by: another manager holds the Lease");
            }
            (self.status.holder, self.status.held) = (holder, held);
        }
    }
}
