//! The metrics that stock has for both managers of slices, each under its own prefix.

use std::sync::{Arc, LazyLock};

use shoal_runtime::{
    Memory, Text,
    kinds::endpoint_slice::Manager,
    metrics::{GaugeVec, Histogram, IntCounter, Sampler, counters, doubling, histogram},
};

use super::packing::{Churn, Size};

/// What a Service adds to the gauges.
pub(in crate::network) struct ServiceStats {
    pub size: Size,
    /// Its `trafficDistribution`, if that decides its hints, and otherwise empty.
    pub distribution: Text,
}

/// An entry is dropped when its shard moves away, so each Service counts on one worker.
pub(super) type StatsByService = Memory<ServiceStats>;

pub(in crate::network) struct Metrics {
    pub created: IntCounter,
    pub updated: IntCounter,
    pub deleted: IntCounter,
    added: Histogram,
    removed: Histogram,
    gauges: Sampler<StatsByService>,
}

static SELECTOR: LazyLock<Metrics> = LazyLock::new(|| {
    let mut metrics = Metrics::new("endpoint_slice_controller", "[BETA] ");
    metrics.gauges = metrics.gauges.export(
        "endpoint_slice_controller_services_count_by_traffic_distribution",
        "[BETA] Services whose hints follow a trafficDistribution.",
        &["traffic_distribution"],
        count_distributions,
    );
    metrics
});
static MIRRORING: LazyLock<Metrics> = LazyLock::new(|| Metrics::new("endpoint_slice_mirroring_controller", ""));

impl Metrics {
    pub fn of(manager: Manager) -> &'static Self {
        match manager {
            Manager::Selector => &SELECTOR,
            Manager::Mirroring => &MIRRORING,
        }
    }

    fn new(prefix: &str, stability: &str) -> Self {
        let (name, help) = (|name| format!("{prefix}_{name}"), |help| format!("{stability}{help}"));
        let changes = counters(&name("changes"), "Writes of slices.", &["operation"]);
        let [created, updated, deleted] = ["create", "update", "delete"].map(|it| changes.with_label_values(&[it]));
        let gauges = Sampler::default()
            .export(&name("endpoints_desired"), &help("Endpoints to publish."), &[], |stats, gauges| {
                add_up(stats, gauges, |size| size.endpoints);
            })
            .export(&name("num_endpoint_slices"), &help("Slices that hold them."), &[], |stats, gauges| {
                add_up(stats, gauges, |size| size.slices);
            })
            .export(&name("desired_endpoint_slices"), &help("The fewest that could."), &[], |stats, gauges| {
                add_up(stats, gauges, |size| size.fewest_slices);
            });
        let added = per_sync(&name("endpoints_added_per_sync"), &help("Endpoints that a reconcile adds."));
        let removed = per_sync(&name("endpoints_removed_per_sync"), &help("Endpoints that a reconcile removes."));
        Self { created, updated, deleted, added, removed, gauges }
    }

    /// A new store of statistics. The gauges add it up for as long as it lives.
    pub fn stats(&self) -> Arc<StatsByService> {
        self.gauges.add(StatsByService::default())
    }

    /// Counts a reconcile that has left a Service's slices as they should be.
    pub fn count_sync(&self, churn: Churn) {
        self.added.observe(churn.added as f64);
        self.removed.observe(churn.removed as f64);
    }
}

/// Exports a histogram of how many endpoints one reconcile deals with.
pub(in crate::network) fn per_sync(name: &str, help: &str) -> Histogram {
    histogram(name, help, &doubling(2.0, 15))
}

fn add_up(stats: &StatsByService, gauges: &GaugeVec, part: fn(Size) -> usize) {
    let mut total = 0;
    stats.for_each(|_, service_stats| total += part(service_stats.size));
    gauges.with_label_values::<&str>(&[]).add(total as f64);
}

fn count_distributions(stats: &StatsByService, gauges: &GaugeVec) {
    stats.for_each(|_, ServiceStats { distribution, .. }| {
        if !distribution.is_empty() {
            gauges.with_label_values(&[distribution.as_str()]).inc();
        }
    });
}
