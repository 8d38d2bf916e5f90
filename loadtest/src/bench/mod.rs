//! `shoal-loadtest run` and `compare`: take a manager through a load, phase by phase.

mod local;
mod stage;
mod target;

use std::fmt;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use shoal_runtime::{Client, ClientOptions};
use tokio::signal::unix::{Signal, SignalKind, signal};

use self::local::LocalOptions;
pub use self::local::{Contender, Local};
pub use self::stage::Stage;
use self::stage::StageOptions;
pub use self::target::{RUN_LABEL, Target, collection_of, namespace_of};
use crate::builtin::{self, Builtin, BuiltinOptions};
use crate::burner::{Plan, PlanOptions};
use crate::output::{say, warn};
use crate::report::{Outputs, Report, Run};
use crate::workload::Workload;

#[derive(clap::Args)]
struct Options {
    /// Built-in workloads, which run in this order on one cluster [default: rolling-update]
    #[arg(value_name = "WORKLOAD", conflicts_with = "config")]
    builtins: Vec<Builtin>,
    #[command(flatten)]
    plan: PlanOptions,
    #[command(flatten)]
    size: Workload,
    #[command(flatten)]
    stage: StageOptions,
    #[command(flatten, next_help_heading = "Built-in workloads")]
    builtin: BuiltinOptions,
    #[command(flatten, next_help_heading = "Local cluster")]
    local: LocalOptions,
    #[command(flatten, next_help_heading = "Results")]
    outputs: Outputs,
}

#[derive(clap::Args)]
pub struct RunOptions {
    /// The manager of the local cluster
    #[arg(long, default_value = "shoal")]
    manager: Contender,
    /// Use this real cluster, and whatever manager it has; no other kubeconfig is ever read
    #[arg(long, value_name = "FILE", conflicts_with_all = ["manager", "workers", "stock_arg", "worker_arg", "heartbeat"])]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context
    #[arg(long, value_name = "NAME", requires = "kubeconfig")]
    context: Option<String>,
    /// Only check the configuration, and print what its jobs would send
    #[arg(long, requires = "config")]
    dry_run: bool,
    #[command(flatten)]
    common: Options,
}

#[derive(clap::Args)]
pub struct CompareOptions {
    /// How many times each manager runs
    #[arg(long, default_value = "3")]
    repeat: NonZeroUsize,
    /// Also run stock with its default limits
    #[arg(long)]
    default_stock: bool,
    /// Run only this manager
    #[arg(long, value_name = "MANAGER", conflicts_with = "default_stock")]
    only: Option<Contender>,
    #[command(flatten)]
    common: Options,
}

/// Ctrl-C, or another signal, ended the run.
#[derive(Debug)]
pub struct Interrupted;

impl fmt::Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("interrupted; the results are those of the phases that had ended")
    }
}

pub async fn run(RunOptions { manager, kubeconfig, context, dry_run, common }: RunOptions) -> Result<()> {
    let plan = Plan::load(&common.plan)?;
    if let Some(plan) = plan.as_ref().filter(|_| dry_run) {
        return plan.print();
    }
    let mut bench = Bench::new(&common, plan)?;
    let outcome = match kubeconfig {
        Some(path) => bench.on_real_cluster(path, context).await,
        None => bench.on_local_cluster(manager).await,
    };
    bench.conclude(outcome)
}

pub async fn compare(CompareOptions { repeat, default_stock, only, common }: CompareOptions) -> Result<()> {
    let mut bench = Bench::new(&common, Plan::load(&common.plan)?)?;
    let both = [Contender::Stock, Contender::Shoal].into_iter().chain(default_stock.then_some(Contender::DefaultStock));
    let contenders: Vec<_> = only.map_or_else(|| both.collect(), |only| vec![only]);
    let outcome = async {
        // In turn, so that a machine which slows down over time treats them alike.
        for &contender in std::iter::repeat_n(&contenders, repeat.get()).flatten() {
            bench.on_local_cluster(contender).await?;
        }
        Ok(())
    };
    let outcome = outcome.await;
    bench.conclude(outcome)
}

struct Bench<'a> {
    options: &'a Options,
    plan: Option<Plan>,
    builtins: Vec<Builtin>,
    report: Report,
    interrupts: Interrupts,
}

impl<'a> Bench<'a> {
    fn new(options: &'a Options, plan: Option<Plan>) -> Result<Self> {
        let builtins =
            if options.builtins.is_empty() { vec![Builtin::RollingUpdate] } else { options.builtins.clone() };
        builtin::check(&builtins)?;
        options.outputs.check()?;
        let title = plan.as_ref().map_or_else(|| builtin::title(&builtins, options.size), Plan::title);
        let mut report = Report::new(title, options.size);
        report.thresholds.extend(plan.iter().flat_map(Plan::thresholds));
        let interrupts =
            [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?, signal(SignalKind::hangup())?];
        Ok(Self { options, plan, builtins, report, interrupts })
    }

    async fn on_local_cluster(&mut self, contender: Contender) -> Result<()> {
        // What is taken over must be stock's work.
        let builder = if self.builtins.contains(&Builtin::Takeover) { Contender::Stock } else { contender };
        let start = Local::start(&self.options.local, self.options.size.nodes, contender, builder);
        let local = unless_interrupted(&mut self.interrupts, start).await?;
        let stage = Stage::new(&self.options.stage, Target::new(local.cluster.client()), Some(local));
        self.perform(&stage).await.with_context(|| format!("under {contender}"))
    }

    async fn on_real_cluster(&mut self, kubeconfig: PathBuf, context: Option<String>) -> Result<()> {
        if self.plan.is_none() {
            self.options.builtin.check_for_real_cluster(&self.builtins)?;
        }
        ensure!(!kubeconfig.as_os_str().is_empty(), "--kubeconfig names no file");
        let user_agent = concat!("shoal-loadtest/", env!("CARGO_PKG_VERSION")).to_owned();
        let options = ClientOptions { kubeconfig: Some(kubeconfig), context, server: None, user_agent };
        let stage = Stage::new(&self.options.stage, Target::new(Client::connect(&options).await?.kube()), None);
        unless_interrupted(&mut self.interrupts, stage.target.reach()).await?;

        let left = format!("what this run makes bears the label {}", stage.target.selector());
        say(format!("On a real cluster: {left}"));
        let outcome = self.perform(&stage).await;
        if outcome.is_ok() && self.plan.as_ref().is_some_and(|plan| !plan.collects_garbage()) {
            say("Nothing was deleted, as `global.gc` is off");
            return outcome;
        }
        say("Deleting what this run made; Ctrl-C skips that");
        let cleaned = unless_interrupted(&mut self.interrupts, stage.target.clean_up_after_a_stop()).await;
        if let Err(error) = &cleaned {
            warn(format!("the clean-up did not end ({error:#}): {left}"));
        }
        outcome.and(cleaned)
    }

    async fn perform(&mut self, stage: &Stage<'_>) -> Result<()> {
        let load = async {
            stage.wait_quiet().await?;
            match &self.plan {
                Some(plan) => plan.run(stage).await,
                None => builtin::run(&self.builtins, self.options.size, &self.options.builtin, stage).await,
            }
        };
        let outcome = unless_interrupted(&mut self.interrupts, load).await;
        self.report.runs.push(Run { manager: stage.manager_name(), phases: stage.take_phases() });
        outcome
    }

    /// A late failure must not cost the figures that took minutes to get.
    fn conclude(mut self, outcome: Result<()>) -> Result<()> {
        self.report.cut_short = outcome.as_ref().err().map(|error| format!("{error:#}"));
        let published = self.options.outputs.publish(self.report);
        outcome.and(published)
    }
}

type Interrupts = [Signal; 3];

async fn unless_interrupted<T>(interrupts: &mut Interrupts, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        outcome = work => outcome,
        _ = futures::future::select_all(interrupts.iter_mut().map(|signal| Box::pin(signal.recv()))) => Err(anyhow::Error::msg(Interrupted)),
    }
}
