//! Stock's metrics of the pools. They follow the Nodes, so they also count the ranges that others gave.

use std::sync::{Arc, LazyLock};

use ipnet::IpNet;
use shoal_runtime::{
    Context, Memory, Meta,
    metrics::{GaugeVec, HistogramVec, IntCounterVec, Sampler, counters, histograms},
};

use super::pool::Pool;

const LABELS: &[&str] = &["clusterCIDR"];

static ALLOCATIONS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    counters("node_ipam_controller_cidrset_cidrs_allocations_total", "Ranges that came into use.", LABELS)
});
static RELEASES: LazyLock<IntCounterVec> =
    LazyLock::new(|| counters("node_ipam_controller_cidrset_cidrs_releases_total", "Ranges that came free.", LABELS));
static TRIES: LazyLock<HistogramVec> = LazyLock::new(|| {
    let (name, help) = ("node_ipam_controller_cidrset_allocation_tries_per_request", "Taken ranges passed over.");
    histograms(name, help, LABELS, &[1.0, 5.0, 25.0, 125.0, 625.0])
});
static GAUGES: LazyLock<Sampler<Occupancy>> = LazyLock::new(|| {
    Sampler::<Occupancy>::default()
        // The spelling is stock's.
        .export("node_ipam_controller_cirdset_max_cidrs", "The ranges in a pool.", LABELS, |it, gauges| {
            it.sample(gauges, |pool, _| pool.size() as f64);
        })
        .export("node_ipam_controller_cidrset_usage_cidrs", "The share in use, from 0 to 1.", LABELS, |it, gauges| {
            it.sample(gauges, |pool, taken| pool.used(taken) as f64 / pool.size() as f64);
        })
});

/// How full the pools are. It is known only on the worker that has the role.
pub(super) struct Occupancy {
    pools: Vec<Pool>,
    /// Has a single entry: the Nodes' ranges at the last reconcile.
    taken: Memory<Vec<IpNet>>,
}

impl Occupancy {
    pub fn publish(pools: Vec<Pool>) -> Arc<Self> {
        GAUGES.add(Self { pools, taken: Memory::default() })
    }

    /// Counts the change to `taken`. As on a new leader of stock's, all that is in use at first is allocated.
    pub fn update(&self, cx: &Context, taken: &[IpNet]) {
        let former = self.taken.recall(&Meta::default());
        let either = [former.as_deref().map_or(&[][..], Vec::as_slice), taken].concat();
        for pool in &self.pools {
            let (then, ever) = (former.as_ref().map_or(0, |former| pool.used(former)), pool.used(&either));
            ALLOCATIONS.with_label_values(&[pool.to_string()]).inc_by((ever - then) as u64);
            RELEASES.with_label_values(&[pool.to_string()]).inc_by((ever - pool.used(taken)) as u64);
        }
        self.taken.keep(cx, &Meta::default(), taken.to_vec());
    }

    fn sample(&self, gauges: &GaugeVec, value: fn(&Pool, &[IpNet]) -> f64) {
        let Some(taken) = self.taken.recall(&Meta::default()) else { return };
        self.pools.iter().for_each(|pool| gauges.with_label_values(&[pool.to_string()]).set(value(pool, &taken)));
    }
}

/// Counts a search that began at `cursor`, and may have gone round to find `block`.
pub(super) fn searched(pool: &Pool, cursor: u128, block: u128) {
    let passed = (block + pool.size() - cursor) % pool.size();
    TRIES.with_label_values(&[pool.to_string()]).observe(passed as f64);
}
