//! The fleet stands by beside stock, and takes over. Waits count only from when stock's Lease has been waited out.

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde_json::Value;
use shoal_testbed::fixtures::Json;
use shoal_testbed::{Change, Cluster, Fleet, Stock, StockOptions, follow};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::probes::Wait;
use super::{BASELINE, Probes, REST, until};

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases";

/// The probes go on until the fleet has `settled`, and then through its first pass over every object.
pub async fn measure(
    (cluster, fleet): (&Cluster, &Fleet),
    stock: StockOptions,
    probes: &Probes,
    settled: impl Future<Output = Result<()>>,
) -> Result<Vec<Wait>> {
    let identity =
        cluster.objects("kube-system").get("lease", "kube-controller-manager").await?["spec"]["holderIdentity"].clone();
    let stock = Stock::spawn(cluster, stock)?;
    fleet.cli().run("handback").await?;
    probes.warm_up().await?;
    sleep(REST).await;

    let (taken, mut is_taken) = watch::channel(None);
    let see = |lease: Value| {
        if lease.name() == "kube-controller-manager" && lease["spec"]["holderIdentity"] == identity {
            taken.send_replace(Some(lease["spec"]["acquireTime"].clone()));
        }
    };
    let watch = follow(cluster.client(), LEASES, |change| match change {
        Change::Listed(leases) => leases.into_iter().for_each(see),
        Change::Applied(lease) => see(lease),
        Change::Deleted(_) => {}
    });
    // The leader reads this machine's clock as the wait ends, before it writes the Lease.
    let waited_out = async {
        let time = is_taken.wait_for(Option::is_some).await?.clone().unwrap_or_default();
        let time: Timestamp = time.as_str().context("the Lease has no acquireTime")?.parse()?;
        Ok(Instant::now() - Timestamp::now().duration_since(time).unsigned_abs())
    };
    let takeover = async {
        fleet.cli().run("takeover --force --no-wait").await?;
        until("stock exits", || async {
            ensure!(!stock.process().is_running(), "it runs");
            Ok(())
        })
        .await?;
        let end = async {
            settled.await?;
            sleep(BASELINE).await;
            Ok(())
        };
        probes.from(waited_out, end).await
    };
    tokio::select! {
        never = watch => match never {},
        waits = takeover => waits,
    }
}
