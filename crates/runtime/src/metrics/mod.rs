//! The runtime's metrics, and the means for controllers to export their own.

pub(crate) mod caches;
pub(crate) mod queues;

use std::sync::LazyLock;

use prometheus::IntGauge;
pub use queues::rename_queues;
pub use shoal_telemetry::metrics::*;

pub(crate) static LISTS: LazyLock<IntCounterVec> =
    LazyLock::new(|| counters("shoal_lists_total", "Lists that filled a cache.", &["resource", "freshness"]));
pub(crate) static LIST_FAILURES: LazyLock<IntCounterVec> =
    LazyLock::new(|| counters("shoal_list_failures_total", "Lists that failed, and were retried.", &["resource"]));
pub(crate) static LIST_BYTES: LazyLock<IntCounterVec> =
    LazyLock::new(|| counters("shoal_list_bytes_total", "Bytes of objects received in lists.", &["resource"]));
pub(crate) static WATCH_RESTARTS: LazyLock<IntCounterVec> =
    LazyLock::new(|| counters("shoal_watch_restarts_total", "Watches that ended, by cause.", &["resource", "cause"]));
pub(crate) static UNDECODABLE: LazyLock<IntCounterVec> =
    LazyLock::new(|| counters("shoal_undecodable_objects_total", "Objects that could not be decoded.", &["resource"]));

pub(crate) static LABEL_WRITES: LazyLock<IntCounterVec> = LazyLock::new(|| {
    counters("shoal_label_writes_total", "Slot labels corrected after a split or a merge, or removed.", &["action"])
});
pub(crate) static REQUEST_LIMIT: LazyLock<IntGauge> = LazyLock::new(|| {
    register(IntGauge::new("shoal_request_concurrency_limit", "How many requests reconciles may have in flight."))
});
pub(crate) static FENCED_WRITES: LazyLock<IntCounter> =
    LazyLock::new(|| register(IntCounter::new("shoal_fenced_writes_total", "Writes that the fence refused.")));
pub(crate) static EVENTS_DROPPED: LazyLock<IntCounter> =
    LazyLock::new(|| register(IntCounter::new("shoal_events_dropped_total", "Events that were not written.")));
pub(crate) static WITHHELD_WRITES: LazyLock<IntCounterVec> = LazyLock::new(|| {
    counters("shoal_withheld_writes_total", "Writes that a shadow came to want, and did not send.", &["controller"])
});
/// Exports an engine's counters at zero. A rate misses the event with which a series first appears.
pub(crate) fn start_at_zero() {
    FENCED_WRITES.inc_by(0);
    EVENTS_DROPPED.inc_by(0);
    for action in ["correct", "remove"] {
        LABEL_WRITES.with_label_values(&[action]).inc_by(0);
    }
}
