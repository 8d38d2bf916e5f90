//! `shoal shadow`: what a shadow would write, and what it costs.

use std::{cmp::Reverse, time::Duration};

use anyhow::{Result, ensure};
use serde::Serialize;
use shoal_api::v1;
use shoal_daemon::FleetFlags;

use super::{
    Format, Remote,
    output::{Column, Row, Show, counted, rows, span},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    /// Whether every shard is served, and every worker has answered.
    complete: bool,
    /// Keys that wait for their turn, and whose writes are not known yet.
    queued: u64,
    /// Keys that fail before they get to a write.
    failing: u64,
    would_write: u64,
    /// The oldest of each worker's queues.
    writes: Vec<Write>,
    workers: Vec<Cost>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Write {
    controller: String,
    key: String,
    request: String,
    age_ms: u64,
    worker: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Cost {
    name: String,
    objects: u64,
    age_ms: u64,
    cpu_ms: u64,
    resident_bytes: u64,
    watch_bytes: u64,
}

pub async fn shadow(fleet: &FleetFlags, format: Format) -> Result<()> {
    let mut remote = Remote::new(fleet).await?;
    let status = remote.status().await?;
    ensure!(status.shadow, "this fleet is no shadow: name one with --namespace and --fleet");
    let inspection = remote.ask(async |admin| admin.inspect(v1::Inquiry::default()).await).await?;
    format.print(&Report::new(&status, inspection))
}

impl Report {
    fn new(status: &v1::FleetStatus, inspection: v1::Inspection) -> Self {
        let complete = status.settled && status.paused.is_empty() && inspection.silent.is_empty();
        let mut report =
            Self { complete, queued: 0, failing: 0, would_write: 0, writes: Vec::new(), workers: Vec::new() };
        for v1::WorkerQueues { name, queues, usage } in inspection.workers {
            for queue in queues {
                report.queued += queue.waiting;
                report.failing += queue.failing;
                report.would_write += queue.withholding;
                report.writes.extend(queue.withheld.into_iter().map(|v1::Withheld { key, request, age_ms }| Write {
                    controller: queue.controller.clone(),
                    key,
                    request,
                    age_ms,
                    worker: name.clone(),
                }));
            }
            let objects = status.workers.iter().find(|worker| worker.name == name).map_or(0, |worker| worker.objects);
            let v1::Usage { age_ms, cpu_ms, resident_bytes, watch_bytes } = usage.unwrap_or_default();
            report.workers.push(Cost { name, objects, age_ms, cpu_ms, resident_bytes, watch_bytes });
        }
        report.writes.sort_by_key(|write| Reverse(write.age_ms));
        report
    }

    fn verdict(&self) -> String {
        let mut verdict = match self.would_write {
            0 => "The fleet would write nothing".to_owned(),
            count => format!("The fleet would make {}", counted(count as usize, "write")),
        };
        if (self.writes.len() as u64) < self.would_write {
            verdict += ", of which these are the oldest";
        }
        if !self.complete {
            verdict += ". That is not all, as some shards or controllers are not served: see `shoal status`";
        } else if self.queued > 0 {
            verdict += &format!(". It has yet to look at {}", counted(self.queued as usize, "key"));
        }
        if self.failing > 0 {
            verdict += &format!(". It fails on {}: see the workers' logs", counted(self.failing as usize, "key"));
        }
        verdict + "."
    }
}

impl Show for Report {
    fn show(&self, wide: bool) -> String {
        let writes = if self.writes.is_empty() { String::new() } else { rows(&self.writes, wide) + "\n\n" };
        format!("{}\n\n{writes}{}", self.verdict(), rows(&self.workers, wide))
    }
}

impl Row for Write {
    const COLUMNS: &[Column<Self>] = &[
        ("CONTROLLER", |it| it.controller.clone()),
        ("FOR", |it| it.key.clone()),
        ("AGE", |it| span(Duration::from_millis(it.age_ms))),
        ("REQUEST", |it| it.request.clone()),
        ("WORKER", |it| it.worker.clone()),
    ];
    const NARROW: usize = 4;
}

impl Row for Cost {
    const COLUMNS: &[Column<Self>] = &[
        ("WORKER", |it| it.name.clone()),
        ("OBJECTS", |it| it.objects.to_string()),
        ("CPU", |it| format!("{}m", it.cpu_ms.saturating_mul(1000) / it.age_ms.max(1))),
        ("MEMORY", |it| format!("{}Mi", it.resident_bytes.div_ceil(1 << 20))),
        ("WATCHED", |it| format!("{}Mi", it.watch_bytes.div_ceil(1 << 20))),
        ("AGE", |it| span(Duration::from_millis(it.age_ms))),
    ];
}

#[test]
fn a_partial_view_is_not_passed_off_as_the_whole() {
    let verdict = |settled, queue| {
        let workers = vec![v1::WorkerQueues { queues: vec![queue], ..Default::default() }];
        let status = v1::FleetStatus { settled, ..Default::default() };
        Report::new(&status, v1::Inspection { workers, ..Default::default() }).verdict()
    };
    assert_eq!(verdict(true, v1::Queue::default()), "The fleet would write nothing.");
    assert!(verdict(false, v1::Queue::default()).contains("That is not all"));
    assert!(verdict(true, v1::Queue { failing: 1, ..Default::default() }).contains("fails on 1 key"));
    let busy = v1::Queue { waiting: 2, withholding: 30, withheld: vec![v1::Withheld::default()], ..Default::default() };
    assert_eq!(
        verdict(true, busy),
        "The fleet would make 30 writes, of which these are the oldest. It has yet to look at 2 keys."
    );
}
