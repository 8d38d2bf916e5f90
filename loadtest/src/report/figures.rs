//! The numbers that are drawn from one measurement.

use crate::latency::{LATENCIES, Latencies};
use crate::measure::{Cost, Measurement, Writes};

pub const MEBIBYTE: f64 = (1 << 20) as f64;

/// A shorter phase says nothing of growth.
const SAMPLES_FOR_A_TREND: usize = 120;

pub struct Figure {
    /// What a threshold and the JSON call it.
    pub key: String,
    pub label: String,
    pub decimals: usize,
    pub value: f64,
}

type Total = (&'static str, &'static str, usize, fn(&Measurement) -> Option<f64>);

#[rustfmt::skip]
const TOTALS: [Total; 16] = [
    ("wall", "Wall time (s)", 1, |it| Some(it.wall_seconds)),
    ("cpu", "CPU, manager (s)", 2, |it| sum(it, |cost| Some(cost.cpu_seconds))),
    ("server-cpu", "CPU, API server and etcd (s)", 1, |it| Some(it.api_server?.cpu_seconds + it.etcd?.cpu_seconds)),
    ("api-server-cpu", "  the API server", 1, |it| Some(it.api_server?.cpu_seconds)),
    ("etcd-cpu", "  etcd", 1, |it| Some(it.etcd?.cpu_seconds)),
    ("memory", "Peak memory, manager (MiB)", 0, |it| sum(it, memory)),
    ("largest-memory", "  its largest process", 0, |it| most(it, memory)),
    ("memory-growth", "Memory, last quarter / second", 2, growth),
    ("api-server-memory", "Peak memory, API server (MiB)", 0, |it| memory(&it.api_server?)),
    ("etcd-memory", "Peak memory, etcd (MiB)", 0, |it| memory(&it.etcd?)),
    ("received", "Received by the manager (MiB)", 1, |it| sum(it, |cost| Some(cost.received_bytes / MEBIBYTE))),
    ("watch-bytes", "  through watches", 1, |it| sum(it, |cost| Some(cost.watch_bytes? / MEBIBYTE))),
    ("pod-watch-bytes", "  of pods, by the busiest worker", 1, |it| most(it, |cost| Some(cost.pod_watch_bytes? / MEBIBYTE))),
    ("cached-pods", "Pods cached by the busiest worker", 0, |it| most(it, |cost| cost.cached_pods)),
    ("conflicts", "Conflicts", 0, |it| count(it, |writes| writes.conflicts)),
    ("writes", "Writes", 0, |it| count(it, |writes| writes.sent)),
];

type Quantile = (&'static str, fn(&Latencies) -> f64);

const QUANTILES: [Quantile; 5] = [
    ("mean", |it| it.mean_seconds),
    ("p50", |it| it.median_seconds),
    ("p95", |it| it.p95_seconds),
    ("p99", |it| it.p99_seconds),
    ("max", |it| it.max_seconds),
];

/// The figures that are known of a measurement, in the order in which they are shown.
pub fn of(measurement: &Measurement) -> Vec<Figure> {
    let mut figures = Vec::new();
    let mut add = |key, label, decimals, value: Option<f64>| {
        figures.extend(value.map(|value| Figure { key, label, decimals, value }));
    };
    for (key, label, decimals, total) in TOTALS {
        add(key.to_owned(), label.to_owned(), decimals, total(measurement));
    }
    for (kind, writes) in &measurement.writes {
        add(format!("writes.{}", kind.replace(' ', "-")), format!("  {kind}"), 0, Some(writes.sent.into()));
    }
    for (latency, span) in LATENCIES {
        for (name, quantile) in QUANTILES {
            let value = measurement.latencies.get(latency).map(quantile);
            add(format!("{latency}.{name}"), format!("{span}, {name} (s)"), 3, value);
        }
    }
    for (name, cost) in measurement.manager.iter().filter(|_| measurement.manager.len() > 1) {
        add(format!("cpu.{name}"), format!("CPU, {name} (s)"), 2, Some(cost.cpu_seconds));
        add(format!("memory.{name}"), format!("Peak memory, {name} (MiB)"), 0, memory(cost));
    }
    figures
}

/// Where a figure goes among the others. It has no place if nothing could have that key.
pub fn rank(key: &str) -> Option<usize> {
    let latencies = LATENCIES.iter().flat_map(|(latency, _)| QUANTILES.map(|(name, _)| format!("{latency}.{name}")));
    let totals = TOTALS.iter().map(|(key, ..)| key.to_string());
    let mut keys = totals.chain(["writes.".to_owned()]).chain(latencies).chain(["cpu.", "memory."].map(String::from));
    keys.position(|known| key == known || (known.ends_with('.') && key.starts_with(&known)))
}

pub fn keys() -> String {
    let totals = TOTALS.map(|(key, ..)| key).join(", ");
    format!("{totals}, writes.VERB-RESOURCE, cpu.PROCESS, memory.PROCESS, or a latency such as pod-ready.p99")
}

fn memory(cost: &Cost) -> Option<f64> {
    Some(cost.peak_memory_bytes as f64 / MEBIBYTE)
}

fn sum(measurement: &Measurement, part: fn(&Cost) -> Option<f64>) -> Option<f64> {
    measurement.manager.values().filter_map(part).reduce(|sum, part| sum + part)
}

fn most(measurement: &Measurement, part: fn(&Cost) -> Option<f64>) -> Option<f64> {
    measurement.manager.values().filter_map(part).reduce(f64::max)
}

fn count(measurement: &Measurement, part: fn(&Writes) -> u32) -> Option<f64> {
    measurement.api_server.map(|_| measurement.writes.values().map(part).sum::<u32>().into())
}

/// The first quarter is left out, as heaps are still filling then.
fn growth(Measurement { timeline, api_server, .. }: &Measurement) -> Option<f64> {
    let quarter = Some(timeline.len() / 4).filter(|_| api_server.is_some() && timeline.len() >= SAMPLES_FOR_A_TREND)?;
    let held = |from: usize| timeline[from..][..quarter].iter().map(|sample| sample.memory_bytes as f64).sum::<f64>();
    Some(held(3 * quarter) / held(quarter))
}
