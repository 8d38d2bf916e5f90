//! `/metrics/slis`: the outcomes of probes, on a page of their own as in stock.

use std::sync::LazyLock;

use prometheus::{IntCounterVec, IntGaugeVec, Opts, TextEncoder, core::Collector};

use super::VALID;

static LATEST: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    IntGaugeVec::new(Opts::new("kubernetes_healthcheck", "[STABLE] 1 if a check last passed."), &["name", "type"])
        .expect(VALID)
});
static TOTAL: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let options = Opts::new("kubernetes_healthchecks_total", "[STABLE] Checks, by outcome.");
    IntCounterVec::new(options, &["name", "type", "status"]).expect(VALID)
});

/// `probe` is the path that was asked for, without its slash.
pub(crate) fn record(check: &str, probe: &str, passed: bool) {
    LATEST.with_label_values(&[check, probe]).set(passed.into());
    TOTAL.with_label_values(&[check, probe, if passed { "success" } else { "error" }]).inc();
}

pub(crate) fn page() -> prometheus::Result<String> {
    let mut families = [LATEST.collect(), TOTAL.collect()].concat();
    families.retain(|family| !family.get_metric().is_empty());
    TextEncoder::new().encode_to_string(&families)
}
