//! The metrics of one resource's caches. Its series go with its last cache, so deleted CRDs leave none behind.

use std::{collections::BTreeMap, sync::LazyLock};

use parking_lot::Mutex;
use prometheus::{
    HistogramVec, IntGauge, IntGaugeVec,
    core::{Collector, MetricVec, MetricVecBuilder},
};

use super::{
    LIST_FAILURES, LISTS, Series, Stopwatch, Stopwatches, UNDECODABLE, WATCH_BYTES, WATCH_RESTARTS, gauges, histograms,
};

const RESOURCE: &str = "resource";

/// A healthy watch needs a few milliseconds. One that is silent for 10 s is reopened.
const LAG_BUCKETS: &[f64] = &[0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 4.0, 15.0, 60.0];

static OBJECTS: LazyLock<IntGaugeVec> =
    LazyLock::new(|| gauges("shoal_cache_objects", "Objects in this worker's caches.", &[RESOURCE]));
static LAG: LazyLock<HistogramVec> = LazyLock::new(|| {
    let help = "From the reply to a write until the watch shows it, for a sample of writes.";
    histograms("shoal_watch_lag_seconds", help, &[RESOURCE], LAG_BUCKETS)
});
static BEHIND: LazyLock<Stopwatches> = LazyLock::new(|| {
    let help = "How long the watch has owed the event for a write of this worker's.";
    Stopwatches::default().export("shoal_watch_behind_seconds", help, RESOURCE, f64::max)
});

/// How many caches each resource has.
static CACHES: Mutex<BTreeMap<String, usize>> = Mutex::new(BTreeMap::new());

pub(crate) struct CacheMetrics {
    resource: String,
    pub(crate) size: IntGauge,
    behind: Series,
}

impl CacheMetrics {
    pub(crate) fn new(resource: String) -> Self {
        *CACHES.lock().entry(resource.clone()).or_default() += 1;
        for counters in [&LIST_FAILURES, &UNDECODABLE] {
            counters.with_label_values(&[&resource]).inc_by(0);
        }
        Self { size: OBJECTS.with_label_values(&[&resource]), behind: BEHIND.series(&resource), resource }
    }

    /// Starts timing the watch for one write.
    pub(crate) fn await_event(&self) -> Stopwatch {
        self.behind.start()
    }

    /// Without a stopwatch, the event came before the reply.
    pub(crate) fn saw_event(&self, awaited: Option<Stopwatch>) {
        LAG.with_label_values(&[&self.resource]).observe(awaited.map_or(0.0, |it| it.elapsed().as_secs_f64()));
    }
}

impl Drop for CacheMetrics {
    fn drop(&mut self) {
        let (mut caches, resource) = (CACHES.lock(), &self.resource);
        if let Some(count) = caches.get_mut(resource).filter(|count| **count > 1) {
            *count -= 1;
            return;
        }
        caches.remove(resource);
        BEHIND.remove(resource);
        withdraw(&OBJECTS, resource);
        withdraw(&LAG, resource);
        for counters in [&LISTS, &LIST_FAILURES, &UNDECODABLE, &WATCH_BYTES, &WATCH_RESTARTS] {
            withdraw(counters, resource);
        }
    }
}

fn withdraw<T: MetricVecBuilder>(metrics: &MetricVec<T>, resource: &str) {
    for series in metrics.collect().iter().flat_map(|family| family.get_metric()) {
        let labels = series.get_label().iter().map(|label| (label.name(), label.value()));
        if labels.clone().any(|label| label == (RESOURCE, resource)) {
            // It fails only for a series that is gone already.
            #[expect(clippy::disallowed_types, reason = "prometheus takes a map of the standard library")]
            let _ = metrics.remove(&labels.collect::<std::collections::HashMap<_, _>>());
        }
    }
}

#[test]
fn a_resource_leaves_no_series_behind_its_last_cache() {
    let resource = "widgets.example.com";
    let [first, second] = [(); 2].map(|()| CacheMetrics::new(resource.into()));
    first.saw_event(None);
    LISTS.with_label_values(&[resource, "consistent"]).inc();
    WATCH_RESTARTS.with_label_values(&[resource, "closed"]).inc();
    let all = super::lines_with(resource);
    drop(first);
    assert!(all.len() > 7 && super::lines_with(resource) == all);
    drop(second);
    assert_eq!(super::lines_with(resource), [""; 0]);
}
