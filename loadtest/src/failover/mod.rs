//! `shoal-loadtest failover`: how long a deleted pod waits for its replacement while a manager's process fails.

mod fleet;
mod probes;
mod report;
mod stock;
mod takeover;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde::Serialize;
use shoal_testbed::fixtures::{self, Json};
use shoal_testbed::{Cluster, ClusterOptions, ManagerKind, Nodes, NodesOptions, StockOptions, eventually_within};
use tokio::time::sleep;

use self::fleet::FleetRig;
use self::probes::Probes;
use self::report::{Report, Trial};
use self::stock::StockRig;
use crate::workload::{Workload, for_each};

/// How long an undisturbed manager is probed.
const BASELINE: Duration = Duration::from_secs(3);
/// Lets a process that has just started finish its first pass, so that the next event is measured alone.
const REST: Duration = Duration::from_secs(1);
/// Asking costs the cores that the manager shares, and the answer times nothing.
const POLL: Duration = Duration::from_millis(500);
/// Far more than two cores need for the default load.
const LOAD_TIMEOUT: Duration = Duration::from_secs(1800);

#[derive(clap::Args)]
#[command(
    mut_arg("nodes", |arg| arg.default_value("1000")),
    mut_arg("pods", |arg| arg.default_value("10000")),
    mut_arg("namespaces", |arg| arg.default_value("100"))
)]
pub struct Options {
    #[command(flatten)]
    workload: Workload,
    /// How many shoal workers, beside two coordinators
    #[arg(long, default_value = "4", value_parser = clap::value_parser!(u16).range(2..))]
    workers: u16,
    /// How many times each event is measured
    #[arg(long, default_value = "3")]
    repeat: NonZeroUsize,
    /// Run only this manager: shoal or stock
    #[arg(long, value_name = "MANAGER")]
    only: Option<ManagerKind>,
    /// Measure only these events
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    events: Vec<Event>,
    /// One more flag for every process of both managers, such as a timer; may be repeated
    #[arg(long, value_name = "FLAG", allow_hyphen_values = true)]
    manager_arg: Vec<String>,
    /// One more flag for shoal's coordinators; may be repeated
    #[arg(long, value_name = "FLAG", allow_hyphen_values = true)]
    coordinator_arg: Vec<String>,
    /// Also write the results to this file, as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
}

/// What befalls one worker, or stock's leader.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Event {
    /// Nothing
    Baseline,
    /// SIGTERM
    Stopped,
    /// It joins (shoal only)
    Added,
    /// `shoal drain` (shoal only)
    Drained,
    /// SIGKILL
    Killed,
    /// SIGSTOP
    Frozen,
    /// Nothing passes between it and the coordinators or the API server (shoal only)
    CutOff,
    /// The same for the API server alone (shoal only)
    CutOffFromApi,
    /// The leading coordinator gets SIGKILL instead (shoal only)
    CoordinatorKilled,
    /// It and the leading coordinator fall silent together, as when their host dies (shoal only)
    HostDied,
    /// The whole fleet takes over from stock. Waits count from when stock's Lease has been waited out (shoal only)
    Takeover,
}

impl Event {
    fn label(self) -> &'static str {
        match self {
            Self::Baseline => "Undisturbed",
            Self::Stopped => "Stopped",
            Self::Added => "Added",
            Self::Drained => "Drained",
            Self::Killed => "Killed",
            Self::Frozen => "Frozen",
            Self::CutOff => "Cut off",
            Self::CutOffFromApi => "Cut off from the API server",
            Self::CoordinatorKilled => "Coordinator killed",
            Self::HostDied => "Host died",
            Self::Takeover => "Takeover",
        }
    }
}

impl Options {
    fn stock(&self) -> StockOptions {
        StockOptions { lift_rate_limit: true, args: self.manager_arg.clone(), ..StockOptions::default() }
    }

    fn schedule(&self) -> impl Iterator<Item = Event> {
        let all = (0..self.repeat.get()).flat_map(|_| Event::value_variants()).copied();
        all.filter(|event| self.events.is_empty() || self.events.contains(event))
    }
}

pub async fn run(options: Options) -> Result<()> {
    crate::output::check(options.json.as_deref())?;
    let binary = crate::measure::binary_unless_stock(options.only).await?;

    let count = options.workload.nodes.get().try_into()?;
    eprintln!("Starting a cluster of {count} nodes");
    let cluster = Cluster::start(ClusterOptions::default()).await?;
    let _nodes = Nodes::start(&cluster, NodesOptions { count, ..NodesOptions::default() }).await?;
    let mut report = Report { workload: options.workload, workers: options.workers, shoal: vec![], stock: vec![] };
    let mut loaded = None;

    if let Some(binary) = binary {
        let rig = FleetRig::start(&cluster, binary, &options).await?;
        let probes = loaded.insert(load(&cluster, options.workload).await?);
        for event in options.schedule() {
            let trial = rig.measure(event, probes).await.with_context(|| format!("shoal: {}", event.label()))?;
            eprintln!("shoal: {trial}");
            report.shoal.push(trial);
        }
        rig.remove().await?;
    }
    if options.only != Some(ManagerKind::Shoal) {
        let mut rig = StockRig::start(&cluster, &options).await?;
        let probes = match loaded {
            Some(probes) => probes,
            None => load(&cluster, options.workload).await?,
        };
        for event in options.schedule() {
            let trial = rig.measure(event, &probes).await.with_context(|| format!("stock: {}", event.label()))?;
            trial.iter().for_each(|trial| eprintln!("stock: {trial}"));
            report.stock.extend(trial);
        }
    }
    print!("{report}");
    crate::output::write(options.json.as_deref(), &report)
}

async fn load(cluster: &Cluster, workload: Workload) -> Result<Probes> {
    eprintln!("Creating {} pods", workload.pods);
    workload.prepare(cluster).await?;
    let apps = workload.apps();
    for_each(&apps, |app| async move {
        cluster.objects(&app.namespace).create(fixtures::deployment(&app.name, app.replicas)).await.map(drop)
    })
    .await?;
    // One at a time, from the last: listing them all again and again would slow the loading.
    for app in apps.iter().rev() {
        eventually_within(LOAD_TIMEOUT, "the Deployments are available", || async {
            let deployment = cluster.objects(&app.namespace).get("deployment", &app.name).await?;
            let status = &deployment["status"];
            ensure!(status["availableReplicas"] == app.replicas, "{} has {status}", deployment.name());
            Ok(())
        })
        .await?;
    }
    Probes::start(cluster, apps.into_iter().map(|app| app.namespace).collect()).await
}

/// Like `eventually`, but asks seldom.
async fn until<F: Future<Output = Result<()>>>(what: &str, check: impl Fn() -> F) -> Result<()> {
    shoal_testbed::eventually(what, || async {
        sleep(POLL).await;
        check().await
    })
    .await
}
