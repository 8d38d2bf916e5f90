//! The metrics of a controller's queue and reconciles.

use std::sync::{LazyLock, OnceLock};

use prometheus::{Histogram, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec};

use super::{Series, Stopwatch, Stopwatches, counters, gauges, histograms};

/// Stock's: powers of ten, from 10 ns to 10 s.
const BUCKETS: &[f64] = &[1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 0.01, 0.1, 1.0, 10.0];

const OUTCOMES: [&str; 4] = ["done", "failed", "stale", "dropped"];

static DEPTH: LazyLock<IntGaugeVec> =
    LazyLock::new(|| gauges("workqueue_depth", "[BETA] Keys that wait for a reconcile.", &["name"]));
static ADDS: LazyLock<IntCounterVec> =
    LazyLock::new(|| counters("workqueue_adds_total", "[BETA] Keys put in the queue.", &["name"]));
static RETRIES: LazyLock<IntCounterVec> =
    LazyLock::new(|| counters("workqueue_retries_total", "[BETA] Keys retried after a failure.", &["name"]));
static WAIT: LazyLock<HistogramVec> = LazyLock::new(|| {
    histograms("workqueue_queue_duration_seconds", "[BETA] How long keys wait in the queue.", &["name"], BUCKETS)
});
static WORK: LazyLock<HistogramVec> = LazyLock::new(|| {
    histograms("workqueue_work_duration_seconds", "[BETA] How long reconciles take.", &["name"], BUCKETS)
});
static RUNNING: LazyLock<Stopwatches> = LazyLock::new(|| {
    Stopwatches::default()
        .export("workqueue_unfinished_work_seconds", "[BETA] The ages of all reconciles.", "name", |a, b| a + b)
        .export("workqueue_longest_running_processor_seconds", "[BETA] The age of the oldest.", "name", f64::max)
});
static RECONCILES: LazyLock<IntCounterVec> =
    LazyLock::new(|| counters("shoal_reconciles_total", "Reconciles, by how they ended.", &["controller", "outcome"]));

static NAMES: OnceLock<&[(&str, &str)]> = OnceLock::new();

/// Pairs controllers with the `name` that `workqueue_*` gives them in place of their own. Call it once, before any
/// engine starts.
pub fn rename_queues(names: &'static [(&str, &str)]) {
    NAMES.get_or_init(|| names);
}

fn queue_name(controller: &str) -> &str {
    let renamed = NAMES.get().and_then(|names| names.iter().find(|(own, _)| *own == controller));
    renamed.map_or(controller, |(_, name)| name)
}

pub(crate) struct QueueMetrics {
    pub(crate) depth: IntGauge,
    pub(crate) adds: IntCounter,
    pub(crate) retries: IntCounter,
    pub(crate) waited: Histogram,
}

impl QueueMetrics {
    pub(crate) fn new(controller: &str) -> Self {
        let name = &[queue_name(controller)];
        Self {
            depth: DEPTH.with_label_values(name),
            adds: ADDS.with_label_values(name),
            retries: RETRIES.with_label_values(name),
            waited: WAIT.with_label_values(name),
        }
    }
}

pub(crate) struct ReconcileMetrics {
    running: Series,
    worked: Histogram,
    outcomes: [(&'static str, IntCounter); OUTCOMES.len()],
}

impl ReconcileMetrics {
    pub(crate) fn new(controller: &str) -> Self {
        let name = queue_name(controller);
        Self {
            running: RUNNING.series(name),
            worked: WORK.with_label_values(&[name]),
            outcomes: OUTCOMES.map(|outcome| (outcome, RECONCILES.with_label_values(&[controller, outcome]))),
        }
    }

    pub(crate) fn start(&self) -> Stopwatch {
        self.running.start()
    }

    pub(crate) fn finish(&self, stopwatch: Stopwatch, outcome: &str) {
        self.worked.observe(stopwatch.elapsed().as_secs_f64());
        self.outcomes.iter().filter(|(name, _)| *name == outcome).for_each(|(_, count)| count.inc());
    }
}

#[tokio::test(start_paused = true)]
async fn a_reconcile_shows_while_it_runs() {
    let metrics = ReconcileMetrics::new("hanging");
    let ages = || {
        let lines = super::lines_with("seconds{name=\"hanging\"}");
        lines.iter().map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect::<Vec<f64>>()
    };
    let first = metrics.start();
    tokio::time::advance(std::time::Duration::from_secs(3)).await;
    let second = metrics.start();
    tokio::time::advance(std::time::Duration::from_secs(2)).await;
    assert_eq!(ages(), [5.0, 7.0], "the longest, and the sum");
    metrics.finish(first, "done");
    drop(second);
    assert_eq!((ages(), metrics.worked.get_sample_sum()), (vec![0.0, 0.0], 5.0));
}
