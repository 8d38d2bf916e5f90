//! Stock's metrics of this controller that mirroring lacks.

use std::sync::LazyLock;

use shoal_runtime::{
    Result, Text,
    kinds::service::Service,
    metrics::{DEFAULT_BUCKETS, HistogramVec, IntCounterVec, counters, histograms},
};

static SYNCS: LazyLock<IntCounterVec> =
    LazyLock::new(|| counters("endpoint_slice_controller_syncs", "Reconciles of Services.", &["result"]));
static CHANGED: LazyLock<HistogramVec> = LazyLock::new(|| {
    let name = "endpoint_slice_controller_endpointslices_changed_per_sync";
    histograms(name, "Slices that a reconcile writes.", &["topology", "traffic_distribution"], DEFAULT_BUCKETS)
});

pub(super) fn reconciled(result: &Result) {
    let result = match result {
        Ok(()) => "success",
        Err(error) if error.is_failure() => "error",
        Err(_) => "stale",
    };
    SYNCS.with_label_values(&[result]).inc();
}

pub(super) fn changed(service: &Service, slices: usize) {
    let topology = if service.wants_topology_hints() { "Auto" } else { "Disabled" };
    CHANGED.with_label_values(&[topology, distribution(service).as_str()]).observe(slices as f64);
}

/// Topology-aware hints override a `trafficDistribution`.
pub(super) fn distribution(service: &Service) -> Text {
    if service.wants_topology_hints() { Text::default() } else { service.spec.traffic_distribution.clone() }
}
