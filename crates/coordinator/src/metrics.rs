//! The coordinator's metrics. Those that describe the fleet are zero on any coordinator but the leader.

use std::{sync::LazyLock, time::Instant};

use prometheus::{IntCounter, IntGauge, register_int_counter, register_int_gauge};
use shoal_sharding::{Namespaces, handoff::Leader};

macro_rules! metrics {
    ($type:ty, $register:ident, $all:ident: $($constant:ident = $name:literal, $help:literal;)*) => {
        $(pub(crate) static $constant: LazyLock<$type> =
            LazyLock::new(|| $register!($name, $help).expect("each metric is registered once"));)*
        static $all: &[&LazyLock<$type>] = &[$(&$constant),*];
    };
}

metrics! { IntGauge, register_int_gauge, GAUGES:
    LEADER = "shoal_coordinator_leader", "1 on the leading coordinator.";
    MANAGER_LEASE = "shoal_manager_lease_held", "1 while the fleet holds the manager Lease.";
    FENCE = "shoal_fence_in_force", "1 while the admission fence is known to be in force.";
    SPLIT = "shoal_namespaces_split", "Namespaces that are split by name.";
    WORKERS = "shoal_workers", "Workers whose epochs are live.";
    UNSERVED = "shoal_shards_unserved", "Shards that could be served and are not.";
    MOVING = "shoal_shards_moving", "Shards that their owners have been asked to release.";
    WAITING = "shoal_shards_waiting", "Shards that are waiting for the fence or the timer to stop a former owner.";
}

metrics! { IntCounter, register_int_counter, COUNTERS:
    PLAN_WRITES = "shoal_plan_writes_total", "Versions of the plan that this coordinator stored.";
    PLAN_REBUILDS = "shoal_plan_rebuilds_total", "Times that this coordinator found the plan missing or damaged.";
    FENCE_WRITES = "shoal_fence_writes_total", "Times that this coordinator tightened or repaired the fence.";
    MOVES = "shoal_shard_moves_total", "Planned moves that this coordinator began.";
    REVOCATIONS = "shoal_worker_revocations_total", "Workers whose epochs ended with shards that had to wait.";
}

/// Zeroes the gauges, and makes every metric visible before its first event.
pub(crate) fn clear() {
    GAUGES.iter().for_each(|gauge| gauge.set(0));
    COUNTERS.iter().for_each(|counter| counter.inc_by(0));
}

pub(crate) fn publish(leader: &Leader, now: Instant) {
    let plan = leader.plan();
    WORKERS.set(plan.members().len() as i64);
    SPLIT.set(plan.layout().split_namespaces().filter(|name| *name != Namespaces::ALL).count() as i64);
    UNSERVED.set(leader.overview(now).unserved.len() as i64);
    MOVING.set(plan.moving().len() as i64);
    WAITING.set(plan.waiting().len() as i64);
}
