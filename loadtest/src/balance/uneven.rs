//! Many namespaces of uneven size: how they are spread, what a change of workers moves, and what time alone does.

use std::collections::BTreeMap;
use std::num::{NonZeroU32, NonZeroUsize};
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::Serialize;
use serde_json::json;
use tokio::time::sleep;

use super::rig::{Placement, Rig, apps, worker_name};
use crate::workload::App;

/// The pace of a steady cluster's work.
const TRICKLE: Duration = Duration::from_secs(1);

/// Steps through the apps in an order that favours no namespace.
const STRIDE: usize = 7919;

#[derive(clap::Args)]
#[command(next_help_heading = "uneven, scale and steady")]
pub struct UnevenOptions {
    /// How many namespaces; the nth has 1/n of the pods of the first
    #[arg(long, default_value = "200")]
    namespaces: NonZeroU32,
    /// How long the fleet is left to balance itself; with 0 it is told to, by `shoal rebalance`
    #[arg(long, value_name = "SECONDS", default_value = "120")]
    balance_for: u32,
    /// The sizes of fleet that one more worker joins
    #[arg(long, value_name = "WORKERS", value_delimiter = ',', default_value = "8,4")]
    pub scale_from: Vec<NonZeroUsize>,
    /// How long the steady cluster is watched; each second one Deployment gains or loses a pod
    #[arg(long, value_name = "SECONDS", default_value = "600")]
    steady_for: u32,
}

#[derive(Serialize)]
pub struct Uneven {
    pub namespaces: u32,
    pub pods: u32,
    pub workers: BTreeMap<String, Burden>,
}

#[derive(Serialize)]
pub struct Burden {
    pub shards: usize,
    pub load: u64,
    pub of_mean: f64,
}

#[derive(Serialize)]
pub struct Steady {
    pub seconds: u32,
    pub changes: usize,
    pub moves: usize,
}

#[derive(Serialize)]
pub struct Scale {
    /// How many there were before the newcomer, and after it.
    pub workers: usize,
    pub newcomer_shards: usize,
    pub newcomer_of_mean: f64,
    /// The moves, on the way up and down, of shards that neither went to the newcomer nor came from it.
    pub other_moves: usize,
    /// Each write of an object meanwhile.
    pub writes: Vec<String>,
}

/// Zipf's law, with at least one pod each.
fn sizes(namespaces: u32, pods: u32) -> impl Iterator<Item = u32> {
    let first = f64::from(pods) / (1..=namespaces).map(|rank| 1.0 / f64::from(rank)).sum::<f64>();
    (1..=namespaces).map(move |rank| ((first / f64::from(rank)).round() as u32).max(1))
}

/// Fills the cluster, and lets the fleet come to rest.
pub async fn load(rig: &Rig<'_>) -> Result<Vec<App>> {
    let options = rig.options;
    let sizes = sizes(options.uneven.namespaces.get(), options.pods_or(3000)).enumerate();
    let all: Vec<App> =
        sizes.flat_map(|(index, pods)| apps(&format!("team-{index}"), "app", pods, options.replicas)).collect();
    rig.deploy(&all).await?;
    match options.uneven.balance_for {
        0 => rig.rebalance().await?,
        seconds => {
            rig.wait_quiet().await?;
            eprintln!("Leaving the fleet to balance itself for {seconds} s");
            sleep(Duration::from_secs(seconds.into())).await;
            rig.fleet.wait_settled().await?;
        }
    }
    Ok(all)
}

pub async fn weigh(rig: &Rig<'_>, apps: &[App]) -> Result<Uneven> {
    let (placement, count) = (rig.placement().await?, rig.fleet.workers().len());
    let burden = |(worker, loads): (&str, Vec<u64>)| {
        let of_mean = placement.share(worker, count);
        (worker.to_owned(), Burden { shards: loads.len(), load: loads.iter().sum(), of_mean })
    };
    Ok(Uneven {
        namespaces: rig.options.uneven.namespaces.get(),
        pods: apps.iter().map(|app| app.replicas).sum(),
        workers: placement.loads().into_iter().map(burden).collect(),
    })
}

pub async fn stay(rig: &Rig<'_>, apps: &[App]) -> Result<Steady> {
    let seconds = rig.options.uneven.steady_for;
    eprintln!("Watching a steady cluster for {seconds} s");
    let end = Instant::now() + Duration::from_secs(seconds.into());
    let (mut placement, mut steady) = (rig.placement().await?, Steady { seconds, changes: 0, moves: 0 });
    while Instant::now() < end {
        let app = &apps[steady.changes / 2 * STRIDE % apps.len()];
        for replicas in [app.replicas + 1, app.replicas] {
            let change = json!({"spec": {"replicas": replicas}});
            rig.cluster.objects(&app.namespace).patch("deployment", &app.name, change).await?;
            steady.changes += 1;
            sleep(TRICKLE).await;
        }
        let earlier = std::mem::replace(&mut placement, rig.placement().await?);
        steady.moves += earlier.moves(&placement).count();
    }
    Ok(steady)
}

pub async fn scale(rig: &Rig<'_>, workers: usize) -> Result<Scale> {
    eprintln!("Going from {workers} workers to {}, and back", workers + 1);
    rig.fleet.resize(workers).await?;
    rig.rebalance().await?;
    let (mark, before) = (rig.mark()?, rig.placement().await?);
    let resized = async |count| {
        rig.fleet.resize(count).await?;
        // Time for a new owner to count its shards, and to write whatever it would.
        rig.wait_quiet().await?;
        rig.placement().await
    };
    let grown = resized(workers + 1).await?;
    let shrunk = resized(workers).await?;

    let newcomer = worker_name(workers);
    let others = |earlier: &Placement, later: &Placement| {
        earlier.moves(later).filter(|(was, is)| was.worker != newcomer && is.worker != newcomer).count()
    };
    Ok(Scale {
        workers,
        newcomer_shards: grown.loads().get(newcomer.as_str()).map_or(0, Vec::len),
        newcomer_of_mean: grown.share(&newcomer, workers + 1),
        other_moves: others(&before, &grown) + others(&grown, &shrunk),
        writes: rig.writes_since(mark)?.iter().map(|write| format!("{} {}", write.verb, write.uri)).collect(),
    })
}

#[test]
fn sizes_fall_off_with_rank_and_none_is_zero() {
    assert_eq!(sizes(3, 22).collect::<Vec<_>>(), [12, 6, 4]);
    assert_eq!(sizes(3, 1).collect::<Vec<_>>(), [1, 1, 1]);
}
