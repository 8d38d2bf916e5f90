//! Prometheus metrics. They have stock's names, labels and buckets wherever the meaning is the same.
//!
//! No label names an object, a namespace or a shard, so the number of series does not grow with the cluster.

mod sampler;
pub(crate) mod slis;
mod stability;
mod stopwatch;
mod usage;

use std::sync::LazyLock;

use parking_lot::Mutex;
pub use prometheus::{DEFAULT_BUCKETS, GaugeVec, Histogram, HistogramVec, IntCounter, IntCounterVec, IntGaugeVec};
use prometheus::{
    HistogramOpts, Opts,
    core::{Collector, Desc},
    proto::MetricFamily,
};
pub use sampler::Sampler;
pub use stopwatch::{Series, Stopwatch, Stopwatches};
pub use usage::Usage;

/// Bytes received on watches, by resource.
pub static WATCH_BYTES: LazyLock<IntCounterVec> =
    LazyLock::new(|| counters("shoal_watch_bytes_total", "Bytes received on watches.", &["resource"]));

/// Exports a family of counters. Call it once for each name.
pub fn counters(name: &str, help: &str, labels: &[&str]) -> IntCounterVec {
    register(IntCounterVec::new(Opts::new(name, help), labels))
}

/// Exports a family of gauges. Call it once for each name.
pub fn gauges(name: &str, help: &str, labels: &[&str]) -> IntGaugeVec {
    register(IntGaugeVec::new(Opts::new(name, help), labels))
}

/// Exports a family of histograms. Call it once for each name.
pub fn histograms(name: &str, help: &str, labels: &[&str], buckets: &[f64]) -> HistogramVec {
    register(HistogramVec::new(HistogramOpts::new(name, help).buckets(buckets.into()), labels))
}

/// Exports a histogram with no labels. Call it once for each name.
pub fn histogram(name: &str, help: &str, buckets: &[f64]) -> Histogram {
    register(Histogram::with_opts(HistogramOpts::new(name, help).buckets(buckets.into())))
}

/// The bounds of `count` buckets, each twice the one before.
pub fn doubling(first: f64, count: usize) -> Vec<f64> {
    std::iter::successors(Some(first), |bound| Some(bound * 2.0)).take(count).collect()
}

/// Exports a family of gauges that `sample` sets anew for each scrape. Call it once for each name.
pub fn sampled_gauges(name: &str, help: &str, labels: &[&str], sample: impl FnMut(&GaugeVec) + Send + 'static) {
    let gauges = GaugeVec::new(Opts::new(name, help), labels).expect(VALID);
    export(Sampled { gauges, sample: Mutex::new(sample) });
}

struct Sampled<F> {
    gauges: GaugeVec,
    sample: Mutex<F>,
}

impl<F: FnMut(&GaugeVec) + Send> Collector for Sampled<F> {
    fn desc(&self) -> Vec<&Desc> {
        self.gauges.desc()
    }

    fn collect(&self) -> Vec<MetricFamily> {
        let mut sample = self.sample.lock();
        self.gauges.reset();
        sample(&self.gauges);
        self.gauges.collect()
    }
}

const VALID: &str = "names, labels and buckets are constants, and valid";

/// Exports any other metric. Call it once for each name.
pub fn register<M: Collector + Clone + 'static>(metric: prometheus::Result<M>) -> M {
    let metric = metric.expect(VALID);
    export(metric.clone());
    metric
}

fn export(metric: impl Collector + 'static) {
    if let Err(error) = prometheus::register(Box::new(metric)) {
        tracing::warn!(%error, "a metric is not exported");
    }
}

/// The page that Prometheus scrapes.
pub(crate) fn page() -> prometheus::Result<String> {
    let mut families = prometheus::gather();
    usage::refine_cpu_time(&mut families);
    families.extend(stability::count(&families));
    let page = prometheus::TextEncoder::new().encode_to_string(&families)?;
    // The format has no escape for these, and some of stock's labels quote pods. Stock's name for a zone has a NUL.
    Ok(page.replace(|c: char| c.is_control() && !matches!(c, '\n' | '\0'), "\u{fffd}"))
}

/// The lines of the page that contain `text`, for tests.
pub fn lines_with(text: &str) -> Vec<String> {
    page().unwrap_or_default().lines().filter(|line| line.contains(text)).map(String::from).collect()
}

#[test]
fn a_label_stays_text() {
    gauges("test_text", "Text.", &["value"]).with_label_values(&["a\"} 1\nforged 2\\\u{1b}[2J\r"]).set(3);
    assert_eq!(lines_with("forged"), ["test_text{value=\"a\\\"} 1\\nforged 2\\\\\u{fffd}[2J\u{fffd}\"} 3"]);
}
