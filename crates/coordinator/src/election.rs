//! The election of one coordinator, on a Lease. Every write is conditional, and only a monotonic clock is consulted.

use std::time::Duration;

use shoal_api::{ClusterError, LeaseHandle, MANAGER_NAMESPACE, StoredLease};
use shoal_seams::Instant;
use shoal_sharding::{LeaseObserver, LeaseRecord, Vacancy};
use tokio::time::{sleep_until, timeout, timeout_at};

use crate::{config::Coordinator, error::Error};

/// Releasing is a courtesy that saves the next leader a wait, and must not hold up an exit.
const RESIGN_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Election<'a> {
    coordinator: &'a Coordinator,
    lease: LeaseHandle,
    /// It includes the address. So a restarted coordinator, having bound that, knows that the holder is dead.
    identity: String,
    observer: LeaseObserver,
    ever_seen: bool,
    last_read_failed: bool,
}

pub(crate) struct Leadership {
    /// This process made the Lease, and had never seen one.
    pub first_ever: bool,
    /// The last holder did not release it.
    pub was_abandoned: bool,
    pub lease: StoredLease,
    /// When the claim that won began.
    pub at: Instant,
}

impl<'a> Election<'a> {
    pub fn new(coordinator: &'a Coordinator) -> Self {
        let (lease, identity) = (coordinator.directory.coordinator_lease(), coordinator.identity.to_string());
        Self {
            coordinator,
            lease,
            identity,
            observer: LeaseObserver::default(),
            ever_seen: false,
            last_read_failed: false,
        }
    }

    /// Returns once this coordinator holds the Lease.
    pub async fn campaign(&mut self) -> Result<Leadership, Error> {
        loop {
            let (at, first_ever) = (Instant::now(), !self.ever_seen);
            let mut retry = at + self.coordinator.timers.leader_poll();
            match self.claim().await {
                Ok(Claim::Won { lease, previous }) => {
                    let first_ever = first_ever && previous.is_none();
                    let was_abandoned = previous.is_some_and(|previous| !previous.holder.is_empty());
                    return Ok(Leadership { first_ever, was_abandoned, lease, at });
                }
                Ok(Claim::Taken { until }) => retry = retry.min(until),
                // A new API server has yet to make its own namespaces.
                Err(ClusterError::NoNamespace(name)) if name != MANAGER_NAMESPACE => {
                    return Err(Error::Cluster(ClusterError::NoNamespace(name)));
                }
                Err(ClusterError::Conflict(_)) => {}
                Err(_) => retry = at + self.coordinator.timers.period(),
            }
            sleep_until(retry).await;
        }
    }

    /// Renews the Lease. Returns when another has it, or it could not be renewed for a whole timer.
    pub async fn keep(&mut self, leadership: &Leadership, on_renewal: impl Fn()) {
        let timers = self.coordinator.timers;
        let (mut lease, mut renewed, mut attempted) = (leadership.lease.clone(), leadership.at, leadership.at);
        loop {
            sleep_until(attempted + timers.heartbeat()).await;
            attempted = Instant::now();
            let renew = async {
                match self.lease.hold(Some(&lease), &self.identity, timers.leadership()).await {
                    Ok(renewed) => Ok(Claim::Won { lease: renewed, previous: Some(lease.record.clone()) }),
                    Err(_) => self.claim().await,
                }
            };
            match timeout_at(renewed + timers.permit(), renew).await {
                Ok(Ok(Claim::Won { lease: latest, .. })) => (lease, renewed) = (latest, attempted),
                Ok(Err(_)) if Instant::now() < renewed + timers.permit() => continue,
                _ => return,
            }
            self.coordinator.health.set("election", Ok(()));
            on_renewal();
        }
    }

    /// Releases the Lease if this coordinator holds it.
    pub async fn resign(&self) {
        let release = async {
            match self.lease.read().await? {
                Some(lease) if lease.record.holder == self.identity => self.lease.release(&lease).await,
                _ => Ok(()),
            }
        };
        if !matches!(timeout(RESIGN_TIMEOUT, release).await, Ok(Ok(()))) {
            tracing::warn!("could not release the coordinator Lease: it will expire");
        }
    }

    async fn claim(&mut self) -> Result<Claim, ClusterError> {
        let claim = async {
            let (asked, had_failed) = (Instant::now(), std::mem::replace(&mut self.last_read_failed, true));
            let seen = self.lease.read().await?;
            self.last_read_failed = false;
            if had_failed || asked.elapsed() > self.coordinator.timers.heartbeat() {
                self.observer.excuse(Instant::now());
            }
            self.ever_seen |= seen.is_some();
            let record = seen.as_ref().map(|seen| &seen.record);
            if let Vacancy::Taken { until } = self.observer.observe(&self.identity, record, Instant::now()) {
                return Ok(Claim::Taken { until });
            }
            let lease = self.lease.hold(seen.as_ref(), &self.identity, self.coordinator.timers.leadership()).await?;
            self.ever_seen = true;
            Ok(Claim::Won { lease, previous: seen.map(|seen| seen.record) })
        };
        let result = claim.await;
        let trouble = result.as_ref().err().filter(|error| !matches!(error, ClusterError::Conflict(_)));
        if let Some(error) = trouble {
            tracing::warn!(%error, "cannot take part in the election");
        }
        self.coordinator.health.set("election", trouble.map_or(Ok(()), |error| Err(error.to_string())));
        result
    }
}

enum Claim {
    Won { lease: StoredLease, previous: Option<LeaseRecord> },
    Taken { until: Instant },
}
