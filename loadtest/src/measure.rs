//! What one manager, and the servers under it, spend on a stretch of work.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use shoal_testbed::{AuditEvent, AuditMark, Cluster, Manager, ManagerKind, Member, Process};

use crate::latency::Latencies;

/// The cost of one phase. On a real cluster only times are known.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Measurement {
    /// From the first request until the work was done.
    pub wall_seconds: f64,
    /// By process. This and all below run on until the manager went quiet, so that deferred work is counted.
    pub manager: BTreeMap<String, Cost>,
    pub api_server: Option<Cost>,
    pub etcd: Option<Cost>,
    /// The manager's writes, refused ones included, by verb and resource.
    pub writes: BTreeMap<String, Writes>,
    pub latencies: BTreeMap<String, Latencies>,
    pub timeline: Vec<Sample>,
}

/// The cost of one process.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Cost {
    pub cpu_seconds: f64,
    /// The most that was resident since the process started.
    pub peak_memory_bytes: u64,
    /// Watch events, lists and replies together. Stock does not tell them apart.
    pub received_bytes: f64,
    /// This and the rest are known only of shoal's processes.
    pub watch_bytes: Option<f64>,
    pub pod_watch_bytes: Option<f64>,
    pub cached_pods: Option<f64>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Writes {
    pub sent: u32,
    /// How many of them were answered with 409.
    pub conflicts: u32,
}

/// One moment of a phase.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Sample {
    pub seconds: f64,
    pub ready_pods: usize,
    /// Of all the manager's processes, since the phase began.
    pub cpu_seconds: f64,
    pub memory_bytes: u64,
}

/// Reads the counters at the start of a phase, to subtract them later. A process that starts meanwhile counts whole.
pub struct Meter {
    cluster: Cluster,
    mark: AuditMark,
    before: HashMap<u32, Cost>,
}

/// A running process, and the member that it is if it has metrics.
pub struct Metered(Arc<Process>, Option<Member>);

impl Metered {
    pub fn all_of(manager: &Manager) -> Vec<Self> {
        match manager {
            Manager::Shoal(fleet) => {
                let members = fleet.coordinators().into_iter().chain(fleet.workers());
                members.map(|member| Self(member.process(), Some(member))).collect()
            }
            Manager::Stock(stock) => vec![Self(stock.process(), None)],
        }
    }

    async fn read(&self) -> Result<Cost> {
        let usage = self.0.usage()?;
        let cost =
            Cost { cpu_seconds: usage.cpu.as_secs_f64(), peak_memory_bytes: usage.peak_memory, ..Cost::default() };
        let Some(member) = &self.1 else { return Ok(Cost { received_bytes: bytes_read(&self.0)?, ..cost }) };
        let (metrics, pods) = (member.metrics().await?, [("resource", "pods")]);
        let watch_bytes = metrics.sum("shoal_watch_bytes_total", &[]);
        let replies = metrics.sum("rest_client_response_size_bytes_sum", &[]);
        Ok(Cost {
            received_bytes: watch_bytes.into_iter().chain(replies).sum(),
            watch_bytes,
            pod_watch_bytes: metrics.sum("shoal_watch_bytes_total", &pods),
            cached_pods: metrics.sum("shoal_cache_objects", &pods),
            ..cost
        })
    }
}

/// Go reads its sockets with `read`, which the kernel counts.
fn bytes_read(process: &Process) -> Result<f64> {
    let path = format!("/proc/{}/io", process.pid());
    let text = std::fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))?;
    text.lines().find_map(|line| line.strip_prefix("rchar: ")?.parse().ok()).with_context(|| format!("{path} is odd"))
}

impl Meter {
    pub async fn start(cluster: &Cluster, manager: Vec<Metered>) -> Result<Self> {
        let mut before = HashMap::new();
        for metered in manager.into_iter().chain(servers(cluster)) {
            before.insert(metered.0.pid(), metered.read().await?);
        }
        Ok(Self { cluster: cluster.clone(), mark: cluster.audit()?.mark()?, before })
    }

    /// Adds the manager's use to `sample`.
    pub fn sample(&self, manager: &[Metered], mut sample: Sample) -> Sample {
        for Metered(process, _) in manager {
            // One that has just been told to stop may be gone.
            let Ok(usage) = process.usage() else { continue };
            sample.cpu_seconds += usage.cpu.as_secs_f64() - self.before(process).cpu_seconds;
            sample.memory_bytes += usage.memory;
        }
        sample
    }

    pub async fn finish(self, manager: Vec<Metered>, measurement: &mut Measurement) -> Result<()> {
        let [api_server, etcd] = servers(&self.cluster);
        measurement.api_server = Some(self.spent(&api_server).await?);
        measurement.etcd = Some(self.spent(&etcd).await?);
        for metered in manager {
            measurement.manager.insert(metered.0.name().to_owned(), self.spent(&metered).await?);
        }
        measurement.writes = tally(&self.cluster.audit()?.events_since(self.mark, is_manager_write)?);
        Ok(())
    }

    fn before(&self, process: &Process) -> Cost {
        self.before.get(&process.pid()).copied().unwrap_or_default()
    }

    async fn spent(&self, metered: &Metered) -> Result<Cost> {
        let (before, now) = (self.before(&metered.0), metered.read().await?);
        let since = |before: Option<f64>, now: Option<f64>| Some(now? - before.unwrap_or(0.0));
        Ok(Cost {
            cpu_seconds: now.cpu_seconds - before.cpu_seconds,
            received_bytes: now.received_bytes - before.received_bytes,
            watch_bytes: since(before.watch_bytes, now.watch_bytes),
            pod_watch_bytes: since(before.pod_watch_bytes, now.pod_watch_bytes),
            ..now
        })
    }
}

fn servers(cluster: &Cluster) -> [Metered; 2] {
    [cluster.api_server(), cluster.etcd()].map(|process| Metered(process, None))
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
