//! One workload under stock and under a fleet. Each has a new cluster, since gauges count all that is in one.

use futures::future::try_join_all;
use shoal_testbed::{
    Cluster, ClusterOptions, Fleet, FleetOptions, Member, Metrics, MetricsApi, Nodes, NodesOptions, Stock,
    StockOptions, free_address, harness::prelude::*,
};

use super::{
    shapes::{marked, names, samples, shapes},
    workload::{self, AT_LEAST, COUNTERS, Expected, FLAGS, GAUGES, GAUGES_SINCE_1_35, RECOUNTED_BY_STOCK},
};
use crate::{
    rig::SHOAL,
    secure_port::{Caller, serving_flags},
};

pub fn tests() -> Vec<Test> {
    tests![
        #[alone]
        #[long]
        a_fleet_s_metrics_add_up_to_stock_s_wherever_its_shards_are,
    ]
}

/// shoal has every family of stock's that begins so, however stable it is.
const WHOLE_SUBSYSTEMS: [&str; 4] =
    ["workqueue_", "node_ipam_controller_", "endpoint_slice_", "horizontal_pod_autoscaler_controller_"];

/// Stock has the first only after a retry, and the second not at all.
const NOT_COMPARED: [&str; 2] = ["rest_client_request_retries_total", "process_threads"];

/// The queues that stock has no match for.
const OWN_QUEUES: &[&str] = &[
    "certificatesigningrequest-cleaner",
    "endpoints-slot-label",
    "endpointslice-slot-label",
    "legacy-serviceaccount-token-cleaner",
    "node-monitor",
    "persistentvolume-attach-detach",
    "persistentvolume-attach-detach-limits",
    "persistentvolume-attach-detach-markers",
    "persistentvolume-attach-detach-unclaimed",
    "persistentvolume-binder-consumers",
    "pod-garbage-collector",
    "pod-garbage-collector-threshold",
    "service-slot-label",
];

async fn a_fleet_s_metrics_add_up_to_stock_s_wherever_its_shards_are(t: Context) -> Result<()> {
    let (theirs, ours) = tokio::try_join!(under_stock(&t), under_a_fleet())?;
    let (their_shapes, our_shapes) = (shapes(&theirs)?, shapes(&ours)?);

    let is_too_new = |name: &str| !t.since(35) && GAUGES_SINCE_1_35.iter().any(|(family, ..)| *family == name);
    let is_own = |name: &str| name.starts_with("shoal_") || NOT_COMPARED.contains(&name) || is_too_new(name);
    let mut compared = &marked(&theirs, "STABLE") | &marked(&theirs, "BETA");
    compared.extend(their_shapes.keys().filter(|name| WHOLE_SUBSYSTEMS.iter().any(|it| name.starts_with(it))));
    compared.extend(our_shapes.keys().filter(|name| !is_own(name)));
    let pairs = compared.into_iter().map(|name| (name, our_shapes.get(name), their_shapes.get(name)));
    let unlike = Vec::from_iter(pairs.filter(|(_, ours, theirs)| ours != theirs));
    ensure!(unlike.is_empty(), "these differ, first in shoal and then in stock: {unlike:#?}");

    // shoal gives each family the stability that it has in 1.36.
    ensure!(marked(&ours, "STABLE") == marked(&theirs, "STABLE"), "{:?} are stable", marked(&ours, "STABLE"));
    ensure!(marked(&ours, "BETA").is_superset(&marked(&theirs, "BETA")), "{:?} are beta", marked(&ours, "BETA"));

    let gates = &samples(&ours, "kubernetes_feature_enabled") - &samples(&theirs, "kubernetes_feature_enabled");
    let known_to_stock = names(&theirs, "kubernetes_feature_enabled");
    let is_known = |sample: &&str| known_to_stock.iter().any(|name| sample.contains(&format!("\"{name}\"")));
    let gates = Vec::from_iter(gates.into_iter().filter(is_known));
    ensure!(gates.is_empty(), "stock differs on {gates:#?}");

    let queues = Vec::from_iter(&names(&ours, "workqueue_depth") - &names(&theirs, "workqueue_depth"));
    ensure!(queues == OWN_QUEUES, "stock has no queues {queues:?}");

    let docs = include_str!("../../../../../docs/observability.md");
    let is_documented = |name: &&str| docs.contains(&format!("`{name}`")) || docs.contains(&format!("`{name}{{"));
    let undocumented = Vec::from_iter(our_shapes.into_keys().filter(|name| !is_documented(name)));
    ensure!(undocumented.is_empty(), "the docs lack {undocumented:?}");
    Ok(())
}

async fn new_cluster() -> Result<(Cluster, Nodes, MetricsApi)> {
    let cluster = Cluster::start(ClusterOptions::default()).await?;
    let (nodes, metrics_api) =
        tokio::try_join!(Nodes::start(&cluster, NodesOptions::default()), MetricsApi::start(&cluster))?;
    Ok((cluster, nodes, metrics_api))
}

/// Stock's pages after the workload.
async fn under_stock(t: &Context) -> Result<String> {
    let ((cluster, nodes, metrics_api), address) = (new_cluster().await?, free_address()?);
    let mut args = serving_flags(t, address)?;
    args.extend(FLAGS.into_iter().chain(["--authorization-always-allow-paths=/*"]).map(String::from));
    let _stock = Stock::start(&cluster, StockOptions { args, lift_rate_limit: true, ..Default::default() }).await?;
    workload::run(&cluster, &nodes, &metrics_api).await.context("under stock")?;

    let caller = Caller::anonymous(t).await?;
    let scrape = async || caller.read(address, "/metrics").await;
    let newer = if t.since(35) { GAUGES_SINCE_1_35 } else { &[] };
    wait_for_values("stock", &[GAUGES, newer, COUNTERS].concat(), &[AT_LEAST, RECOUNTED_BY_STOCK].concat(), scrape)
        .await?;
    caller.read(address, "/healthz").await?;
    Ok(scrape().await? + &caller.read(address, "/metrics/slis").await?)
}

/// The pages of a whole fleet after the workload. Its gauges are then followed as its shards move.
async fn under_a_fleet() -> Result<String> {
    let (cluster, nodes, metrics_api) = new_cluster().await?;
    let worker_args = FLAGS.into_iter().chain(["--workqueue-names=stock"]).map(String::from).collect();
    let fleet = Fleet::start(&cluster, FleetOptions { workers: 2, worker_args, ..FleetOptions::new(SHOAL) }).await?;
    fleet.wait_settled().await?;
    workload::run(&cluster, &nodes, &metrics_api).await.context("under shoal")?;

    let (workers, gauges) = (fleet.workers(), [GAUGES, GAUGES_SINCE_1_35].concat());
    let all = [&gauges, COUNTERS, RECOUNTED_BY_STOCK].concat();
    wait_for_values("the fleet", &all, AT_LEAST, async || scrape(&workers).await).await?;
    workers[0].get("/healthz").await?;
    let pages = scrape(&fleet.members()).await? + &workers[0].get("/metrics/slis").await?.1;

    for order in ["split shop", "drain worker-0", "undrain worker-0", "drain worker-1"] {
        fleet.cli().run(order).await?;
        wait_for_values(&format!("after {order}, the fleet"), &gauges, &[], async || scrape(&workers).await).await?;
    }
    let nothing = Vec::from_iter(gauges.iter().map(|&(family, ..)| (family, &[][..], 0.0)));
    wait_for_values("a drained worker", &nothing, &[], async || scrape(&workers[1..]).await).await?;
    fleet.cli().run("handback --no-wait").await?;
    wait_for_values("a fleet that stands by", &nothing, &[], async || scrape(&workers).await).await?;
    Ok(pages)
}

async fn scrape(members: &[Member]) -> Result<String> {
    Ok(try_join_all(members.iter().map(Member::metrics)).await?.iter().map(Metrics::text).collect())
}

/// A sample that is absent counts as 0.
async fn wait_for_values(
    who: &str,
    exactly: &[Expected],
    at_least: &[Expected],
    scrape: impl AsyncFn() -> Result<String>,
) -> Result<()> {
    eventually(&format!("{who} has the values"), || async {
        let metrics = Metrics::new(scrape().await?);
        let read = |expected: &Expected| (*expected, metrics.sum(expected.0, expected.1).unwrap_or(0.0));
        let unequal = exactly.iter().map(read).filter(|((.., wanted), found)| found != wanted);
        let short = at_least.iter().map(read).filter(|((.., least), found)| found < least);
        let wrong = Vec::from_iter(unequal.chain(short));
        ensure!(wrong.is_empty(), "wanted and found: {wrong:?}");
        Ok(())
    })
    .await
}
