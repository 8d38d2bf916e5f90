//! `shoal-loadtest balance`: how evenly a fleet spreads a lopsided cluster, and how little it moves to do so.

mod flood;
mod report;
mod rig;
mod skew;
mod uneven;

use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;

use anyhow::{Context, Result};

use self::report::Report;
use self::rig::Rig;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Case {
    /// Most pods are in one namespace: the same churn, before and after it is split
    Skew,
    /// Namespaces of uneven size: the load of the heaviest worker
    Uneven,
    /// A worker joins those namespaces' fleet and leaves again: what moves, and what is written
    Scale,
    /// Those namespaces under a trickle of work: whether anything moves
    Steady,
    /// One namespace creates many pods: how long its neighbour waits for one
    Flood,
}

#[derive(clap::Args)]
pub struct Options {
    /// What to run; uneven, scale and steady share a cluster
    #[arg(required = true, value_name = "WORKLOAD")]
    cases: Vec<Case>,
    /// How many simulated nodes
    #[arg(long, default_value = "100")]
    nodes: NonZeroU32,
    /// How many workers [default: 4 for skew and flood, else 8]
    #[arg(long)]
    workers: Option<NonZeroUsize>,
    /// How many pods [default: 10000 for skew, 5000 for flood, else about 3000]
    #[arg(long)]
    pods: Option<NonZeroU32>,
    /// How many pods to a Deployment, at most; each Deployment has a Service
    #[arg(long, default_value = "10")]
    replicas: NonZeroU32,
    /// One more flag for the workers; may be repeated
    #[arg(long, value_name = "FLAG", allow_hyphen_values = true)]
    worker_arg: Vec<String>,
    /// How long the fleet must go without writing to count as idle; it labels objects after 5 s, and counts them as often
    #[arg(long, value_name = "SECONDS", default_value = "7")]
    quiet_period: u32,
    /// How long any one step may take
    #[arg(long, value_name = "SECONDS", default_value = "1800")]
    timeout: u32,
    /// Also write the results to this file, as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    #[command(flatten)]
    skew: skew::SkewOptions,
    #[command(flatten)]
    uneven: uneven::UnevenOptions,
    #[command(flatten)]
    flood: flood::FloodOptions,
}

impl Options {
    fn workers_or(&self, default: usize) -> usize {
        self.workers.map_or(default, NonZeroUsize::get)
    }

    fn pods_or(&self, default: u32) -> u32 {
        self.pods.map_or(default, NonZeroU32::get)
    }
}

pub async fn run(options: Options) -> Result<()> {
    crate::output::check(options.json.as_deref())?;
    let binary = crate::measure::binary().await?;
    // A late failure must not cost the figures that took minutes to get.
    let mut report = Report::default();
    let outcome = measure(&options, binary, &mut report).await;
    println!("{}", report.table());
    crate::output::write(options.json.as_deref(), &report)?;
    outcome
}

async fn measure(options: &Options, binary: PathBuf, report: &mut Report) -> Result<()> {
    let wants = |case| options.cases.contains(&case);
    if wants(Case::Skew) {
        let rig = Rig::start(options, &binary, options.workers_or(4)).await?;
        report.skew = Some(skew::run(&rig).await.context("in skew")?);
    }
    if [Case::Uneven, Case::Steady, Case::Scale].into_iter().any(wants) {
        let rig = Rig::start(options, &binary, options.workers_or(8)).await?;
        let apps = uneven::load(&rig).await?;
        if wants(Case::Uneven) {
            report.uneven = Some(uneven::weigh(&rig, &apps).await.context("in uneven")?);
        }
        if wants(Case::Steady) {
            report.steady = Some(uneven::stay(&rig, &apps).await.context("in steady")?);
        }
        for workers in options.uneven.scale_from.iter().filter(|_| wants(Case::Scale)) {
            report.scale.push(uneven::scale(&rig, workers.get()).await.context("in scale")?);
        }
    }
    if wants(Case::Flood) {
        let rig = Rig::start(options, &binary, options.workers_or(4)).await?;
        report.flood = Some(flood::run(&rig).await.context("in flood")?);
    }
    Ok(())
}
