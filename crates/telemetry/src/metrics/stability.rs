//! Stock's count of its own metrics, by how stable they are.
//!
//! As in stock, the help of a family that Kubernetes promises to keep begins with `[STABLE]` or `[BETA]`.

use prometheus::{IntCounterVec, Opts, core::Collector, proto::MetricFamily};

use super::VALID;

/// `registered_metrics_total`, for a page of these `families`.
pub(super) fn count(families: &[MetricFamily]) -> Vec<MetricFamily> {
    let options = Opts::new("registered_metrics_total", "[BETA] The other families on this page.");
    let counts = IntCounterVec::new(options, &["deprecated_version", "stability_level"]).expect(VALID);
    for family in families {
        let marked = family.help().strip_prefix('[').and_then(|rest| rest.split_once(']'));
        counts.with_label_values(&["", marked.map_or("ALPHA", |(level, _)| level)]).inc();
    }
    counts.collect()
}
