//! Who holds a manager Lease, and whether they are alive. Clocks differ, so only a renewal that is seen counts.

use std::{collections::BTreeSet, time::Duration};

use shoal_api::{ClusterError, Directory};
use shoal_coordinator::STOCK_LEASE;
use shoal_sharding::{ManagerLeaseKeeper, Plan};
use tokio::time::{Instant, sleep};

const POLL: Duration = Duration::from_millis(200);

/// Bounds the wait, whatever a Lease says of its duration.
const MIN_WAIT: Duration = Duration::from_secs(2);
const MAX_WAIT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq)]
pub enum Holder {
    Nobody,
    Fleet,
    Other(String),
    /// It was not renewed in this long.
    Silent(String, Duration),
}

/// The Leases that a fleet acts under, or would by default.
pub fn manager_leases(plan: Option<&Plan>) -> BTreeSet<&str> {
    let named = plan.map(Plan::manager_leases).unwrap_or_default();
    if named.is_empty() { [STOCK_LEASE].into() } else { named }
}

/// Waits for a renewal, for up to a third of the Lease's duration. That is two and a half of stock's periods.
pub async fn observe(directory: &Directory, key: &str) -> Result<Holder, ClusterError> {
    let (lease, started, mut first) = (directory.manager_lease(key), Instant::now(), None);
    loop {
        let Some(record) = lease.read().await?.map(|it| it.record).filter(|it| !it.holder.is_empty()) else {
            return Ok(Holder::Nobody);
        };
        let patience = (record.duration / 3).clamp(MIN_WAIT, MAX_WAIT);
        if *first.get_or_insert(record.renewal) != record.renewal {
            let is_fleet = ManagerLeaseKeeper::is_fleet(&directory.identity(), &record.holder);
            return Ok(if is_fleet { Holder::Fleet } else { Holder::Other(record.holder) });
        } else if started.elapsed() > patience {
            return Ok(Holder::Silent(record.holder, patience));
        }
        sleep(POLL).await;
    }
}
