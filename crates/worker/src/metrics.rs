//! The metrics of a worker's place in the fleet. Those of its controllers belong to the runtime.

use std::sync::LazyLock;

use prometheus::{IntCounter, IntGauge};
use shoal_runtime::metrics::register;
use shoal_sharding::{Epoch, ShardSet, handoff::Condition};

static EPOCH: LazyLock<IntGauge> =
    LazyLock::new(|| register(IntGauge::new("shoal_worker_epoch", "The worker's epoch, or 0 before it joins.")));

static ACTIVE: LazyLock<IntGauge> =
    LazyLock::new(|| register(IntGauge::new("shoal_worker_active", "1 while the worker may write.")));

static SHARDS: LazyLock<IntGauge> =
    LazyLock::new(|| register(IntGauge::new("shoal_worker_shards", "Shards that the worker holds.")));

static SERVING: LazyLock<IntGauge> =
    LazyLock::new(|| register(IntGauge::new("shoal_worker_shards_serving", "Shards that the worker reconciles.")));

pub(crate) static RENEWALS: LazyLock<IntCounter> = LazyLock::new(|| {
    let help = "Renewals of the manager Lease by this worker, in place of a coordinator.";
    register(IntCounter::new("shoal_worker_lease_renewals_total", help))
});

pub(crate) fn publish(epoch: Epoch, condition: Condition, holding: ShardSet, serving: ShardSet) {
    EPOCH.set(epoch.0 as i64);
    ACTIVE.set((condition == Condition::Active).into());
    SHARDS.set(holding.len() as i64);
    SERVING.set(serving.len() as i64);
    LazyLock::force(&RENEWALS);
}
