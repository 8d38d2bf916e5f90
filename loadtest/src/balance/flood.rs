//! One namespace creates many pods, while a pod of its quiet neighbour is deleted over and over.

use std::collections::HashSet;
use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::Value;
use shoal_sharding::Slot;
use shoal_testbed::{Change, follow};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::rig::{Rig, apps};
use crate::latency::Latencies;

const FLOODED: &str = "flooded";

/// Between a replacement and the next deletion. A flood of a minute then yields enough for a 99th percentile.
const PROBE_PAUSE: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
#[command(next_help_heading = "flood")]
pub struct FloodOptions {
    /// The size of the large Deployments, which have half of the pods
    #[arg(long, value_name = "PODS", default_value = "500")]
    large_replicas: NonZeroU32,
}

#[derive(Serialize)]
pub struct Flood {
    pub pods: u32,
    pub seconds: f64,
    /// From the request to delete a pod until a watch showed its replacement.
    pub replacement: Latencies,
    /// The part of that which the API server took to answer the request.
    pub deletion: Latencies,
}

pub async fn run(rig: &Rig<'_>) -> Result<Flood> {
    // Two namespaces in one slot stay on one worker, however the fleet is rebalanced meanwhile.
    let mut names = (0..u32::MAX).map(|index| format!("quiet-{index}"));
    let quiet = names.find(|name| Slot::home(name) == Slot::home(FLOODED)).context("no name has that slot")?;
    rig.deploy(&apps(&quiet, "app", 1, NonZeroU32::MIN).collect::<Vec<_>>()).await?;
    rig.wait_quiet().await?;

    let (options, pods) = (rig.options, rig.options.pods_or(5000));
    let large = apps(FLOODED, "large", pods / 2, options.flood.large_replicas);
    let flood: Vec<_> = large.chain(apps(FLOODED, "app", pods - pods / 2, options.replicas)).collect();
    let (over, start) = (CancellationToken::new(), Instant::now());
    let flooding = async {
        rig.deploy(&flood).await?;
        over.cancel();
        anyhow::Ok(start.elapsed().as_secs_f64())
    };
    let (seconds, [deletion, replacement]) = tokio::try_join!(flooding, probe(rig, &quiet, &over))?;
    Ok(Flood { pods, seconds, replacement, deletion })
}

/// Deletes the one pod of `namespace` as often as it comes back, until the flood is `over`.
async fn probe(rig: &Rig<'_>, namespace: &str, over: &CancellationToken) -> Result<[Latencies; 2]> {
    let (client, path) = (rig.cluster.client(), format!("/api/v1/namespaces/{namespace}/pods"));
    let ((sender, mut arrivals), mut seen) = (mpsc::unbounded_channel(), HashSet::new());
    let note = move |change: Change<Value>| {
        let pods = match change {
            Change::Listed(pods) => pods,
            Change::Applied(pod) => vec![pod],
            Change::Deleted(_) => Vec::new(),
        };
        for name in pods.iter().filter_map(|pod| pod["metadata"]["name"].as_str()) {
            if seen.insert(name.to_owned()) {
                sender.send((name.to_owned(), Instant::now())).ok();
            }
        }
    };
    let _watch = AbortOnDropHandle::new(tokio::spawn(async move { follow(client, &path, note).await }));
    let mut next_pod =
        async || timeout(rig.timeout(), arrivals.recv()).await.ok().flatten().context("no pod came by --timeout");

    let (mut pod, _) = next_pod().await?;
    let (mut deletions, mut replacements) = (Vec::new(), Vec::new());
    while !over.is_cancelled() {
        let asked = Instant::now();
        rig.cluster.objects(namespace).delete("pod", &pod).await?;
        deletions.push(asked.elapsed());
        let (replacement, arrived) = next_pod().await?;
        replacements.push(arrived - asked);
        pod = replacement;
        sleep(PROBE_PAUSE).await;
    }
    Ok([deletions, replacements].map(Latencies::of))
}
