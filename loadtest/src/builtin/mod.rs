//! The built-in workloads. Those that need running apps share one set, which the first of them creates.

mod apps;
mod batch;
mod churn;
mod probes;
mod restart;
mod scale_out;

use std::num::{NonZeroU32, NonZeroUsize};

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;

use crate::bench::Stage;
use crate::workload::{App, IMAGES, Workload};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Builtin {
    /// Create Deployments, each with a Service
    Density,
    /// Create them, and roll them all to a new image
    RollingUpdate,
    /// Replace one namespace after another, for --duration
    Churn,
    /// Run Jobs to completion
    Jobs,
    /// Create DaemonSets, and roll them
    Daemonsets,
    /// Create one Service of --service-pods, and roll it
    LargeService,
    /// Silence the nodes of one zone in three, and bring them back
    ZoneOutage,
    /// Delete the Deployments' namespaces
    NamespaceDeletion,
    /// Start the manager on a full cluster, until every namespace is served
    ColdStart,
    /// The same on a cluster that stock built, with large pods, Secrets and custom resources
    Takeover,
    /// Replace a pod of every Deployment under each number of workers in --scale (shoal only)
    ScaleOut,
    /// Time single replacements and withdrawals on a quiet cluster
    Quiet,
}

impl Builtin {
    fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    /// Whether it steers the nodes, the pods or the manager.
    fn needs_simulation(self) -> bool {
        matches!(self, Self::Jobs | Self::ZoneOutage | Self::ColdStart | Self::Takeover | Self::ScaleOut | Self::Quiet)
    }
}

#[derive(clap::Args)]
pub struct BuiltinOptions {
    /// The image before a rollout, and after it; a real cluster needs two that run
    #[arg(long, value_name = "OLD,NEW", value_parser = two_images)]
    images: Option<[String; 2]>,
    /// How long churn goes on
    #[arg(long, value_name = "SECONDS", default_value = "60")]
    duration: u32,
    /// How many pods the large Service has
    #[arg(long, value_name = "PODS", default_value = "5000")]
    service_pods: NonZeroU32,
    /// The numbers of workers for scale-out
    #[arg(long, value_name = "LIST", default_value = "1,2,4,8", value_delimiter = ',')]
    scale: Vec<NonZeroUsize>,
    /// How many times quiet takes each measure
    #[arg(long, default_value = "200")]
    samples: NonZeroUsize,
}

fn two_images(text: &str) -> Result<[String; 2], &'static str> {
    let images = text.split_once(',').filter(|(old, new)| old != new && !old.is_empty() && !new.is_empty());
    images.map(|(old, new)| [old.to_owned(), new.to_owned()]).ok_or("give two different images")
}

impl BuiltinOptions {
    pub fn check_for_real_cluster(&self, builtins: &[Builtin]) -> Result<()> {
        if let Some(builtin) = builtins.iter().find(|builtin| builtin.needs_simulation()) {
            bail!("{} steers the nodes or the manager, and so needs a local cluster", builtin.name());
        }
        ensure!(self.images.is_some(), "on a real cluster, name two images that run with --images");
        Ok(())
    }
}

pub fn check(builtins: &[Builtin]) -> Result<()> {
    ensure!(
        !builtins.iter().skip(1).any(|it| *it == Builtin::Takeover),
        "takeover must come first, on a fresh cluster"
    );
    Ok(())
}

pub fn title(builtins: &[Builtin], Workload { pods, replicas, namespaces, .. }: Workload) -> String {
    let names: Vec<_> = builtins.iter().map(|builtin| builtin.name()).collect();
    format!("{}: {pods} pods in {namespaces} namespaces, {replicas} to a workload", names.join(", "))
}

/// What the workloads of one run share.
struct Scene<'a> {
    stage: &'a Stage<'a>,
    size: Workload,
    options: &'a BuiltinOptions,
    /// The apps that run.
    apps: Vec<App>,
    /// What they run, and what they would be rolled to.
    images: [String; 2],
}

pub async fn run(builtins: &[Builtin], size: Workload, options: &BuiltinOptions, stage: &Stage<'_>) -> Result<()> {
    let images = options.images.clone().unwrap_or(IMAGES.map(str::to_owned));
    let mut scene = Scene { stage, size, options, apps: Vec::new(), images };
    for builtin in builtins {
        if !matches!(builtin, Builtin::Jobs | Builtin::Daemonsets | Builtin::LargeService | Builtin::Takeover) {
            scene.populate().await?;
        }
        match builtin {
            Builtin::Density => {}
            Builtin::RollingUpdate => scene.rolling_update().await?,
            Builtin::Churn => scene.churn().await?,
            Builtin::Jobs => scene.jobs().await?,
            Builtin::Daemonsets => scene.daemon_sets().await?,
            Builtin::LargeService => scene.large_service().await?,
            Builtin::ZoneOutage => scene.zone_outage().await?,
            Builtin::NamespaceDeletion => scene.namespace_deletion().await?,
            Builtin::ColdStart => scene.restart("cold-start").await?,
            Builtin::Takeover => scene.takeover().await?,
            Builtin::ScaleOut => scene.scale_out().await?,
            Builtin::Quiet => scene.quiet().await?,
        }
    }
    Ok(())
}
