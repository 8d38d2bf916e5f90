//! How fast failed Nodes are emptied: one in 2 s, or one in 5 s in an unhealthy zone of more than five.

use futures::future::try_join_all;
use jiff::Timestamp;
use shoal_testbed::harness::prelude::*;

use super::{NOT_READY, add_zone, evicting_taints, wait_evicting};

pub fn tests() -> Vec<Test> {
    tests![
        a_large_unhealthy_zone_is_emptied_slowly,
        a_dead_zone_is_emptied_at_the_normal_rate,
        a_small_unhealthy_zone_is_left_alone,
        #[alone]
        a_full_outage_calls_evictions_off,
        #[alone]
        #[shoal_only]
        an_outage_is_seen_before_all_of_it_is_marked,
    ]
}

async fn report(t: &Context, nodes: &[String], ready: bool) -> Result<()> {
    try_join_all(nodes.iter().map(|node| t.nodes().set_condition(node, "Ready", ready))).await.map(drop)
}

/// The seconds at which nodes of the test's zone got their `NoExecute` taints, in order.
async fn evictions(t: &Context) -> Result<Vec<i64>> {
    let nodes = t.list("nodes", &format!("topology.kubernetes.io/zone={}", t.namespace())).await?;
    let second = |taint: &Value| Ok(serde_json::from_value::<Timestamp>(taint["timeAdded"].clone())?.as_second());
    let mut seconds = nodes.iter().flat_map(evicting_taints).map(second).collect::<Result<Vec<_>>>()?;
    seconds.sort_unstable();
    Ok(seconds)
}

async fn wait_evictions(t: &Context, count: usize) -> Result<Vec<i64>> {
    eventually(&format!("{count} nodes are being emptied"), || async {
        let seconds = evictions(t).await?;
        ensure!(seconds.len() >= count, "{} are", seconds.len());
        Ok(seconds)
    })
    .await
}

async fn a_dead_zone_is_emptied_at_the_normal_rate(t: Context) -> Result<()> {
    for node in add_zone(&t, 4).await? {
        t.nodes().silence(&node)?;
    }
    let seconds = wait_evictions(&t, 4).await?;
    ensure!(seconds[3] - seconds[0] >= 5, "{seconds:?}");
    Ok(())
}

/// Here and below, one node may be taken before the manager has seen them all fail.
async fn a_large_unhealthy_zone_is_emptied_slowly(t: Context) -> Result<()> {
    report(&t, &add_zone(&t, 6).await?[..4], false).await?;
    let seconds = wait_evictions(&t, 3).await?;
    ensure!(seconds[2] - seconds[1] >= 4, "{seconds:?}");
    Ok(())
}

async fn a_small_unhealthy_zone_is_left_alone(t: Context) -> Result<()> {
    let nodes = add_zone(&t, 5).await?;
    report(&t, &nodes[..4], false).await?;
    consistently(Duration::from_secs(7), "evictions are halted", || async {
        ensure!(evictions(&t).await?.len() <= 1);
        Ok(())
    })
    .await?;
    // Three of five are below the threshold, though not below its default.
    report(&t, &nodes[..1], true).await?;
    try_join_all(nodes[1..4].iter().map(|node| wait_evicting(&t, node, NOT_READY))).await.map(drop)
}

async fn nothing_is_emptied(t: &Context) -> Result<()> {
    ensure!(t.list("nodes", "").await?.iter().flat_map(evicting_taints).next().is_none());
    Ok(())
}

/// The healthy nodes are made not to count. If they failed, stock might taint one just as it lifts the other taints.
/// One of them shares the failed node's zone, as stock sees an outage begin only when some zone's state changes.
async fn a_full_outage_calls_evictions_off(t: Context) -> Result<()> {
    let zone = add_zone(&t, 2).await?;
    report(&t, &zone[..1], false).await?;
    wait_evictions(&t, 1).await?;

    let exclude = format!("label nodes node-0 node-1 node-2 {} node.kubernetes.io/exclude-disruption", zone[1]);
    t.kubectl(&format!("{exclude}=")).await?;
    eventually("the taint is lifted", || nothing_is_emptied(&t)).await?;
    consistently(Duration::from_secs(3), "evictions are halted", || nothing_is_emptied(&t)).await?;

    t.kubectl(&format!("{exclude}-")).await?;
    wait_evictions(&t, 1).await.map(drop)
}

/// Stock empties the first nodes that it marks.
async fn an_outage_is_seen_before_all_of_it_is_marked(t: Context) -> Result<()> {
    let nodes = t.nodes().names();
    t.nodes().silence(&nodes[0])?;
    tokio::time::sleep(Duration::from_millis(500)).await;
    nodes.iter().try_for_each(|node| t.nodes().silence(node))?;
    let spared = consistently(Duration::from_secs(6), "no node is emptied", || nothing_is_emptied(&t)).await;
    for node in &nodes {
        t.wait_for("node", node, |node| node.condition("Ready")["status"] == "Unknown").await?;
    }
    for node in &nodes {
        t.nodes().resume(node).await?;
        t.wait_for("node", node, |node| node["spec"]["taints"].is_null()).await?;
    }
    spared
}
