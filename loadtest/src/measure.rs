//! What one manager, and the servers under it, spend on a stretch of work.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use shoal_testbed::{AuditEvent, AuditMark, Cluster, Manager, ManagerKind, Process};

/// The cost of one phase.
#[derive(Default, Serialize)]
pub struct Measurement {
    /// From the first request until every app was rolled out and published.
    pub wall_seconds: f64,
    /// By process. This and all below run on until the manager went quiet, so that deferred work is counted.
    pub manager: BTreeMap<String, Cost>,
    pub api_server: Cost,
    pub etcd: Cost,
    /// The manager's writes, refused ones included, by verb and resource.
    pub writes: BTreeMap<String, Writes>,
}

/// The cost of one process.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Cost {
    pub cpu_seconds: f64,
    /// The most that was resident since the process started.
    pub peak_memory_bytes: u64,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Writes {
    pub sent: u32,
    /// How many of them were answered with 409.
    pub conflicts: u32,
}

/// Reads the counters at the start of a phase, to subtract them at its end.
pub struct Meter {
    cluster: Cluster,
    mark: AuditMark,
    manager: Vec<ProcessMeter>,
    api_server: ProcessMeter,
    etcd: ProcessMeter,
}

impl Meter {
    pub fn start(cluster: &Cluster, manager: &Manager) -> Result<Self> {
        Ok(Self {
            cluster: cluster.clone(),
            mark: cluster.audit()?.mark()?,
            manager: manager.processes().into_iter().map(ProcessMeter::start).collect::<Result<_>>()?,
            api_server: ProcessMeter::start(cluster.api_server())?,
            etcd: ProcessMeter::start(cluster.etcd())?,
        })
    }

    pub fn finish(self, wall: Duration) -> Result<Measurement> {
        let named = |meter: &ProcessMeter| Ok((meter.process.name().to_owned(), meter.read()?));
        Ok(Measurement {
            wall_seconds: wall.as_secs_f64(),
            manager: self.manager.iter().map(named).collect::<Result<_>>()?,
            api_server: self.api_server.read()?,
            etcd: self.etcd.read()?,
            writes: tally(&self.cluster.audit()?.events_since(self.mark, is_manager_write)?),
        })
    }
}

pub fn is_manager_write(event: &AuditEvent) -> bool {
    event.is_write() && event.is_from_manager()
}

fn tally(events: &[AuditEvent]) -> BTreeMap<String, Writes> {
    let mut tally = BTreeMap::<_, Writes>::new();
    for event in events {
        let writes = tally.entry(format!("{} {}", event.verb, event.resource)).or_default();
        writes.sent += 1;
        writes.conflicts += u32::from(event.is_conflict());
    }
    tally
}

struct ProcessMeter {
    process: Arc<Process>,
    cpu_before: Duration,
}

impl ProcessMeter {
    fn start(process: Arc<Process>) -> Result<Self> {
        Ok(Self { cpu_before: process.usage()?.cpu, process })
    }

    fn read(&self) -> Result<Cost> {
        let usage = self.process.usage()?;
        let cpu_seconds = usage.cpu.saturating_sub(self.cpu_before).as_secs_f64();
        Ok(Cost { cpu_seconds, peak_memory_bytes: usage.peak_memory })
    }
}

/// The `shoal` to measure.
pub async fn binary() -> Result<PathBuf> {
    if cfg!(debug_assertions) {
        eprintln!("warning: this is a debug build; use --release for figures worth comparing");
    }
    shoal_testbed::shoal_binary().await
}

/// The same, unless `only` stock is to run.
pub async fn binary_unless_stock(only: Option<ManagerKind>) -> Result<Option<PathBuf>> {
    if only == Some(ManagerKind::Stock) { Ok(None) } else { binary().await.map(Some) }
}
