//! The runtime's metrics. They have stock's names, labels and buckets wherever the meaning is the same.

use std::sync::LazyLock;

use prometheus::{HistogramOpts, HistogramVec, IntCounter, IntGauge, Opts, core::Collector};
pub use prometheus::{IntCounterVec, IntGaugeVec};

/// Stock's: powers of ten, from 10 ns to 10 s.
const QUEUE_BUCKETS: [f64; 10] = [1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 0.01, 0.1, 1.0, 10.0];

pub(crate) static REQUESTS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    counters("rest_client_requests_total", "Requests to the API server.", &["code", "host", "method"])
});

pub(crate) static QUEUE_DEPTH: LazyLock<IntGaugeVec> =
    LazyLock::new(|| gauges("workqueue_depth", "Keys that wait for a reconcile.", &["name"]));
pub(crate) static QUEUE_ADDS: LazyLock<IntCounterVec> =
    LazyLock::new(|| counters("workqueue_adds_total", "Keys put in the queue.", &["name"]));
pub(crate) static QUEUE_RETRIES: LazyLock<IntCounterVec> =
    LazyLock::new(|| counters("workqueue_retries_total", "Keys retried after a failure.", &["name"]));
pub(crate) static QUEUE_WAIT: LazyLock<HistogramVec> =
    LazyLock::new(|| queue_histograms("workqueue_queue_duration_seconds", "How long keys wait in the queue."));
pub(crate) static QUEUE_WORK: LazyLock<HistogramVec> =
    LazyLock::new(|| queue_histograms("workqueue_work_duration_seconds", "How long reconciles take."));
pub(crate) static RECONCILES: LazyLock<IntCounterVec> =
    LazyLock::new(|| counters("shoal_reconciles_total", "Reconciles, by how they ended.", &["controller", "outcome"]));

pub(crate) static CACHE_OBJECTS: LazyLock<IntGaugeVec> =
    LazyLock::new(|| gauges("shoal_cache_objects", "Objects in this worker's caches.", &["resource"]));
pub(crate) static LISTS: LazyLock<IntCounterVec> =
    LazyLock::new(|| counters("shoal_lists_total", "Lists that filled a cache.", &["resource", "freshness"]));
pub(crate) static WATCH_BYTES: LazyLock<IntCounterVec> =
    LazyLock::new(|| counters("shoal_watch_bytes_total", "Bytes received on watches.", &["resource"]));
pub(crate) static WATCH_RESTARTS: LazyLock<IntCounterVec> =
    LazyLock::new(|| counters("shoal_watch_restarts_total", "Watches that ended, by cause.", &["resource", "cause"]));
pub(crate) static UNDECODABLE: LazyLock<IntCounterVec> =
    LazyLock::new(|| counters("shoal_undecodable_objects_total", "Objects that could not be decoded.", &["resource"]));

pub(crate) static LABEL_WRITES: LazyLock<IntCounterVec> = LazyLock::new(|| {
    counters("shoal_label_writes_total", "Slot labels stamped on objects, or removed from strays.", &["action"])
});
pub(crate) static REQUEST_LIMIT: LazyLock<IntGauge> = LazyLock::new(|| {
    register(IntGauge::new("shoal_request_concurrency_limit", "How many requests reconciles may have in flight."))
});
pub(crate) static EVENTS_DROPPED: LazyLock<IntCounter> =
    LazyLock::new(|| register(IntCounter::new("shoal_events_dropped_total", "Events that were not written.")));

/// Exports a family of counters. Call it once for each name.
pub fn counters(name: &'static str, help: &str, labels: &[&'static str]) -> IntCounterVec {
    register(IntCounterVec::new(Opts::new(name, help), labels))
}

/// Exports a family of gauges. Call it once for each name.
pub fn gauges(name: &'static str, help: &str, labels: &[&'static str]) -> IntGaugeVec {
    register(IntGaugeVec::new(Opts::new(name, help), labels))
}

fn queue_histograms(name: &str, help: &str) -> HistogramVec {
    register(HistogramVec::new(HistogramOpts::new(name, help).buckets(QUEUE_BUCKETS.into()), &["name"]))
}

fn register<M: Collector + Clone + 'static>(metric: prometheus::Result<M>) -> M {
    let metric = metric.expect("names and labels are constants, and valid");
    if let Err(error) = prometheus::register(Box::new(metric.clone())) {
        tracing::warn!(%error, "a metric is not exported");
    }
    metric
}
