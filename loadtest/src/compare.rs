//! `shoal-loadtest compare`: takes each manager through the same phases, on a cluster of its own.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use shoal_testbed::{
    Audit, Cluster, ClusterOptions, Fleet, FleetOptions, Manager, ManagerKind, Nodes, NodesOptions, Stock, StockOptions,
};
use tokio::time::sleep;

use crate::measure::{Measurement, Meter, is_manager_write};
use crate::observe::Observer;
use crate::report::{Report, Run};
use crate::workload::{Phase, Workload};

/// How often progress is looked at, and so the precision of a wall time.
const POLL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    workload: Workload,
    /// How many shoal workers, beside one coordinator
    #[arg(long, default_value = "3")]
    workers: NonZeroUsize,
    /// Run only this manager: shoal or stock
    #[arg(long, value_name = "MANAGER")]
    only: Option<ManagerKind>,
    /// One more flag for stock; may be repeated
    #[arg(long, value_name = "FLAG", allow_hyphen_values = true)]
    stock_arg: Vec<String>,
    /// One more flag for shoal's workers; may be repeated
    #[arg(long, value_name = "FLAG", allow_hyphen_values = true)]
    worker_arg: Vec<String>,
    /// How long a manager must go without writing before its costs are read; shoal labels objects after 5 s
    #[arg(long, value_name = "SECONDS", default_value = "7")]
    quiet_period: u32,
    /// How long a phase may take, and how long a manager may go on writing after it
    #[arg(long, value_name = "SECONDS", default_value = "1800")]
    timeout: u32,
    /// Also write the results to this file, as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
}

pub async fn run(options: Options) -> Result<()> {
    crate::output::check(options.json.as_deref())?;
    let binary = crate::measure::binary_unless_stock(options.only).await?;

    let mut report = Report { workload: options.workload, stock: None, shoal: None };
    if options.only != Some(ManagerKind::Shoal) {
        report.stock = Some(measure(&options, None).await.context("under stock")?);
    }
    if binary.is_some() {
        report.shoal = Some(measure(&options, binary).await.context("under shoal")?);
    }
    print!("{report}");
    crate::output::write(options.json.as_deref(), &report)
}

/// Measures a fleet of the `shoal` binary, or stock if there is none.
async fn measure(options: &Options, shoal: Option<PathBuf>) -> Result<Run> {
    let count = options.workload.nodes.get().try_into()?;
    eprintln!("Starting a cluster of {count} nodes");
    let cluster = Cluster::start(ClusterOptions { audit: Audit::Writes, ..ClusterOptions::default() }).await?;
    let _nodes = Nodes::start(&cluster, NodesOptions { count, ..NodesOptions::default() }).await?;
    let manager = match shoal {
        Some(binary) => {
            let (workers, worker_args) = (options.workers.get(), options.worker_arg.clone());
            let fleet = FleetOptions { workers, worker_args, ..FleetOptions::new(binary) };
            Manager::Shoal(Fleet::start(&cluster, fleet).await?)
        }
        None => {
            let stock = StockOptions { lift_rate_limit: true, args: options.stock_arg.clone(), ..Default::default() };
            Manager::Stock(Stock::start(&cluster, stock).await?)
        }
    };
    options.workload.prepare(&cluster).await?;

    let trial = Trial { options, observer: Observer::start(&cluster), manager, cluster };
    trial.wait_quiet().await?;
    Ok(Run { create: trial.run(Phase::Create).await?, roll: trial.run(Phase::Roll).await? })
}

struct Trial<'a> {
    options: &'a Options,
    observer: Observer,
    manager: Manager,
    cluster: Cluster,
}

impl Trial<'_> {
    async fn run(&self, phase: Phase) -> Result<Measurement> {
        let meter = Meter::start(&self.cluster, &self.manager)?;
        let start = Instant::now();
        tokio::try_join!(self.options.workload.begin(&self.cluster, phase), self.wait_done(phase))?;
        let wall = start.elapsed();
        eprintln!("{}: {} took {wall:.1?}", self.manager.kind(), phase.name());

        self.wait_quiet().await?;
        for app in self.options.workload.apps() {
            self.observer.check(&app, phase.image()).context("an app was finished, and then came undone")?;
        }
        meter.finish(wall)
    }

    async fn wait_done(&self, phase: Phase) -> Result<()> {
        let mut unfinished = self.options.workload.apps();
        let total = unfinished.len();
        let progress = ProgressBar::new(total as u64)
            .with_style(ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len} Deployments, {elapsed}")?)
            .with_message(format!("{}: {}", self.manager.kind(), phase.name()));
        let deadline = self.deadline();
        loop {
            unfinished.retain(|app| self.observer.check(app, phase.image()).is_err());
            progress.set_position((total - unfinished.len()) as u64);
            let Some(first) = unfinished.first() else { return Ok(()) };
            if Instant::now() > deadline {
                let late = || format!("{} of {total} apps are unfinished at --timeout", unfinished.len());
                self.observer.check(first, phase.image()).with_context(late)?;
            }
            self.pause(POLL).await?;
        }
    }

    /// Waits until the manager has written nothing for the quiet period, but for the Leases that it always renews.
    async fn wait_quiet(&self) -> Result<()> {
        let audit = self.cluster.audit()?;
        let quiet_period = Duration::from_secs(self.options.quiet_period.into());
        let deadline = self.deadline();
        let (mut mark, mut quiet_since) = (audit.mark()?, Instant::now());
        while quiet_since.elapsed() < quiet_period {
            self.pause(POLL).await?;
            let since = std::mem::replace(&mut mark, audit.mark()?);
            let writes = audit.events_since(since, |event| is_manager_write(event) && event.resource != "leases")?;
            if let Some(last) = writes.last() {
                quiet_since = Instant::now();
                ensure!(quiet_since < deadline, "the manager still writes at --timeout: {} {}", last.verb, last.uri);
            }
        }
        Ok(())
    }

    fn deadline(&self) -> Instant {
        Instant::now() + Duration::from_secs(self.options.timeout.into())
    }

    /// Sleeps, then fails if any process has crashed.
    async fn pause(&self, time: Duration) -> Result<()> {
        sleep(time).await;
        self.cluster.etcd().check()?;
        self.cluster.api_server().check()?;
        self.manager.check()
    }
}
