//! What this process has cost so far.

use std::time::{Duration, SystemTime};

use prometheus::{
    core::Collector,
    process_collector::ProcessCollector,
    proto::{Counter, MetricFamily},
};
use rustix::time::{ClockId, clock_gettime};

/// What this process has cost so far.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// How long it has run, to within a second.
    pub age: Duration,
    /// Its CPU time.
    pub cpu: Duration,
    /// Its resident memory now.
    pub resident_bytes: u64,
    /// What its watches have received.
    pub watch_bytes: u64,
}

impl Usage {
    /// Reads the figures that `/metrics` has too.
    pub fn now() -> Self {
        let mut families = ProcessCollector::for_self().collect();
        families.extend(super::WATCH_BYTES.collect());
        let total = |name: &str| -> f64 {
            let series = families.iter().filter(|family| family.name() == name).flat_map(|it| it.get_metric());
            series.map(|it| it.get_counter().get_value() + it.get_gauge().get_value()).sum()
        };
        let started = Duration::try_from_secs_f64(total("process_start_time_seconds")).unwrap_or_default();
        Self {
            age: (SystemTime::UNIX_EPOCH + started).elapsed().unwrap_or_default(),
            cpu: cpu_time(),
            resident_bytes: total("process_resident_memory_bytes") as u64,
            watch_bytes: total("shoal_watch_bytes_total") as u64,
        }
    }
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

/// The collector counts whole seconds, so that the rate of a process that uses little would be zero with spikes.
pub(super) fn refine_cpu_time(families: &mut [MetricFamily]) {
    let named = families.iter_mut().filter(|family| family.name() == "process_cpu_seconds_total");
    for series in named.flat_map(MetricFamily::mut_metric) {
        let mut counter = Counter::default();
        counter.set_value(cpu_time().as_secs_f64());
        series.set_counter(counter);
    }
}

#[test]
fn cpu_time_has_fractions() {
    assert!(super::lines_with("process_cpu_seconds_total ").iter().any(|it| !it.starts_with('#') && it.contains('.')));
}
