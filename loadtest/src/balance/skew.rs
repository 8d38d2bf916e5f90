//! One namespace has most of the pods. The same churn is measured with it whole, and then split.

use std::collections::BTreeMap;
use std::num::{NonZeroU32, NonZeroUsize};

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::{Value, json};
use shoal_testbed::fixtures;

use super::rig::{Rig, apps};
use crate::workload::{App, IMAGES, for_each};

const LARGE: &str = "large";
const SMALL_NAMESPACES: u32 = 20;

/// The controllers that a split spreads, of those that this load has work for.
const WORKLOAD_CONTROLLERS: [&str; 2] = ["deployment", "replicaset"];

/// A rollout costs as much as several scalings, so only one in this many of the sample is rolled.
const ROLLED_ONE_IN: usize = 8;

#[derive(clap::Args)]
#[command(next_help_heading = "skew")]
pub struct SkewOptions {
    /// The percentage of the pods that is in one namespace
    #[arg(long, value_name = "PERCENT", default_value = "90", value_parser = clap::value_parser!(u32).range(1..=100))]
    skew: u32,
    /// How many Deployments, taken evenly from all, gain a pod and lose it again; every eighth is also rolled
    #[arg(long, default_value = "400")]
    sample: NonZeroUsize,
    /// Give the Deployments no Services, whose work a split leaves on one worker
    #[arg(long)]
    no_services: bool,
}

#[derive(Serialize)]
pub struct Skew {
    pub pods: u32,
    pub pods_in_one_namespace: u32,
    pub unsplit: Efforts,
    pub split: Efforts,
}

/// By worker.
#[derive(Serialize)]
pub struct Efforts(BTreeMap<String, Effort>);

#[derive(Clone, Copy, Default, Serialize)]
struct Effort {
    workload_reconciles: f64,
    cpu_seconds: f64,
}

impl Efforts {
    /// The most reconciles of any worker, over the mean.
    pub fn imbalance(&self) -> f64 {
        let reconciles = || self.0.values().map(|effort| effort.workload_reconciles);
        reconciles().fold(0.0, f64::max) * self.0.len() as f64 / reconciles().sum::<f64>()
    }

    /// The most CPU time of any worker.
    pub fn peak_cpu(&self) -> f64 {
        self.0.values().map(|effort| effort.cpu_seconds).fold(0.0, f64::max)
    }

    async fn so_far(rig: &Rig<'_>) -> Result<Self> {
        let mut efforts = BTreeMap::new();
        for worker in rig.fleet.workers() {
            let metrics = worker.metrics().await?;
            let count = |controller| metrics.sum("shoal_reconciles_total", &[("controller", controller)]);
            let workload_reconciles = WORKLOAD_CONTROLLERS.into_iter().filter_map(count).sum();
            let cpu_seconds = worker.process().usage()?.cpu.as_secs_f64();
            efforts.insert(worker.name().to_owned(), Effort { workload_reconciles, cpu_seconds });
        }
        Ok(Self(efforts))
    }

    fn since(mut self, earlier: &Self) -> Self {
        for (worker, effort) in &mut self.0 {
            let earlier = earlier.0.get(worker).copied().unwrap_or_default();
            effort.workload_reconciles -= earlier.workload_reconciles;
            effort.cpu_seconds -= earlier.cpu_seconds;
        }
        self
    }
}

pub async fn run(rig: &Rig<'_>) -> Result<Skew> {
    let (options, pods) = (rig.options, rig.options.pods_or(10_000));
    let in_large = u32::try_from((u64::from(pods) * u64::from(options.skew.skew)).div_ceil(100))?;
    let mut all = layout(in_large, pods - in_large, options.replicas);
    all.iter_mut().for_each(|app| app.has_service = !options.skew.no_services);
    rig.deploy(&all).await?;

    let size = options.skew.sample.get().min(all.len());
    let sample: Vec<&App> = (0..size).map(|index| &all[index * all.len() / size]).collect();
    let unsplit = churn(rig, &sample, IMAGES).await?;
    split(rig).await?;
    let split = churn(rig, &sample, [IMAGES[1], IMAGES[0]]).await?;
    Ok(Skew { pods, pods_in_one_namespace: in_large, unsplit, split })
}

fn layout(in_large: u32, elsewhere: u32, replicas: NonZeroU32) -> Vec<App> {
    let small = (0..SMALL_NAMESPACES).cycle().zip(apps("", "app", elsewhere, replicas));
    let small = small.map(|(index, app)| App { namespace: format!("small-{index}"), ..app });
    apps(LARGE, "app", in_large, replicas).chain(small).collect()
}

async fn split(rig: &Rig<'_>) -> Result<()> {
    eprintln!("Splitting the large namespace");
    let status: Value = rig.ask("status").await?;
    ensure!(status["splitNamespaces"] == json!([]), "the fleet had split a namespace by itself");
    // Correcting this many labels may take longer than a command is given.
    rig.fleet.cli().run(&format!("split {LARGE} --no-wait")).await?;
    rig.until(async || {
        let status: Value = rig.ask("status").await?;
        let reshaping = &status["reshaping"];
        ensure!(status["splitNamespaces"] == json!([LARGE]) && *reshaping == json!([]), "the split is at {reshaping}");
        Ok(())
    })
    .await
}

/// Leaves every app at the size that it had, and the rolled ones on the second image.
async fn churn(rig: &Rig<'_>, sample: &[&App], [old, new]: [&str; 2]) -> Result<Efforts> {
    rig.rebalance().await?;
    rig.wait_quiet().await?;
    eprintln!("Scaling and rolling {} Deployments", sample.len());
    let before = Efforts::so_far(rig).await?;
    for (extra, image) in [(1, old), (0, old), (0, new)] {
        let wanted = sample.iter().enumerate().map(|(index, app)| {
            let app = App { replicas: app.replicas + extra, ..(*app).clone() };
            (app, if index % ROLLED_ONE_IN == 0 { image } else { fixtures::IMAGE })
        });
        let wanted: Vec<(App, &str)> = wanted.collect();
        for_each(&wanted, |(app, image)| async move {
            let mut template = fixtures::template(&app.name);
            template["spec"]["containers"][0]["image"] = (*image).into();
            let change = json!({"spec": {"replicas": app.replicas, "template": template}});
            rig.cluster.objects(&app.namespace).patch("deployment", &app.name, change).await.map(drop)
        })
        .await?;
        for (app, image) in &wanted {
            rig.wait_running(std::slice::from_ref(app), image).await?;
        }
    }
    rig.wait_quiet().await?;
    Ok(Efforts::so_far(rig).await?.since(&before))
}
