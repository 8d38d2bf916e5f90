//! Stock's Prometheus metrics of autoscalers.

use std::{
    cmp::Ordering,
    sync::{Arc, LazyLock},
    time::Duration,
};

use shoal_runtime::{
    Context, Memory, ObjectKey,
    kinds::autoscaler::{Autoscaler, Metric},
    metrics::{HistogramVec, IntCounterVec, Sampler, counters, doubling, histograms},
};

use super::metric::{Failure, Proposal, UNKNOWN_SOURCE};

const PASS_LABELS: &[&str] = &["action", "error"];
const METRIC_LABELS: &[&str] = &["action", "error", "metric_type"];

static PASSES: LazyLock<IntCounterVec> =
    LazyLock::new(|| counters(&name("reconciliations_total"), "[BETA] Passes over autoscalers.", PASS_LABELS));
static PASS_SECONDS: LazyLock<HistogramVec> = LazyLock::new(|| {
    histograms(&name("reconciliation_duration_seconds"), "[BETA] How long a pass takes.", PASS_LABELS, &seconds())
});
static METRICS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    counters(&name("metric_computation_total"), "[BETA] Metrics taken to a number of replicas.", METRIC_LABELS)
});
static METRIC_SECONDS: LazyLock<HistogramVec> = LazyLock::new(|| {
    let help = "[BETA] How long one metric takes.";
    histograms(&name("metric_computation_duration_seconds"), help, METRIC_LABELS, &seconds())
});
static GAUGES: LazyLock<Sampler<Monitor>> = LazyLock::new(|| {
    Sampler::<Monitor>::default()
        .export(&name("num_horizontal_pod_autoscalers"), "Autoscalers served here.", &[], |monitor, gauges| {
            let count = gauges.with_label_values::<&str>(&[]);
            monitor.desired.for_each(|_, _| count.inc());
        })
        .export(&name("desired_replicas"), "The size last chosen.", &["namespace", "hpa_name"], |monitor, gauges| {
            monitor.desired.for_each(|key, desired| {
                if let Some(desired) = *desired {
                    gauges.with_label_values(&[key.namespace.as_str(), key.name.as_str()]).set(desired.into());
                }
            });
        })
});

fn name(ending: &str) -> String {
    format!("horizontal_pod_autoscaler_controller_{ending}")
}

fn seconds() -> Vec<f64> {
    doubling(0.001, 15)
}

/// What came of one pass.
#[derive(Clone, Copy, Default)]
pub(super) struct Outcome {
    /// Absent unless the pass left the target at the size that it chose.
    pub sizes: Option<Sizes>,
    pub has_failed: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub current: u32,
    pub desired: u32,
}

impl Sizes {
    fn action(self) -> &'static str {
        match self.desired.cmp(&self.current) {
            Ordering::Greater => "scale_up",
            Ordering::Equal => "none",
            Ordering::Less => "scale_down",
        }
    }
}

pub(super) struct Monitor {
    /// An entry for each autoscaler that is served here, with the size that it last chose.
    desired: Memory<Option<u32>>,
}

impl Monitor {
    pub fn publish() -> Arc<Self> {
        GAUGES.add(Self { desired: Memory::default() })
    }

    pub fn passed(&self, cx: &Context, Autoscaler { meta, spec, .. }: &Autoscaler, outcome: Outcome, took: Duration) {
        let error = match outcome.has_failed {
            false => "none",
            // Stock blames the spec only for an `apiVersion` that it cannot parse.
            true if spec.scale_target_ref.api_version.matches('/').count() > 1 => "spec",
            true => "internal",
        };
        let labels = [outcome.sizes.map_or("none", Sizes::action), error];
        PASSES.with_label_values(&labels).inc();
        PASS_SECONDS.with_label_values(&labels).observe(took.as_secs_f64());

        let desired = outcome.sizes.map(|sizes| sizes.desired).or_else(|| *self.desired.recall(meta)?);
        self.desired.keep(cx, meta, desired);
    }

    pub fn forget(&self, key: &ObjectKey) {
        self.desired.forget(key);
    }
}

/// As in stock, a proposal is held against the size in the stored status.
pub(super) fn computed(autoscaler: &Autoscaler, metric: &Metric, result: &Result<Proposal, Failure>, took: Duration) {
    let current = autoscaler.status.current_replicas;
    let (action, error) = match result {
        Ok(proposal) => (Sizes { current, desired: proposal.replicas }.action(), "none"),
        Err(failure) if !failure.cause.is_failure() => return,
        Err(failure) if failure.reason == UNKNOWN_SOURCE => ("none", "spec"),
        Err(_) => ("none", "internal"),
    };
    let labels = [action, error, metric.source_type.as_str()];
    METRICS.with_label_values(&labels).inc();
    METRIC_SECONDS.with_label_values(&labels).observe(took.as_secs_f64());
}
