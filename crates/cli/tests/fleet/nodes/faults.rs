//! One fault at a time, on a few nodes.

use std::collections::HashSet;

use futures::future::try_join_all;
use shoal_testbed::{Fault, Identity, MemberSpec, Proxy, Requests, harness::prelude::*};

use super::{evicting_taint, is_deleted, is_ready, is_unknown, second};
use crate::rig::{self, Rig, expect_failure};

static QUICK_HEARTBEATS: Profile =
    Profile { name: "quick-heartbeats", heartbeat: Duration::from_millis(500), ..Profile::PLAIN };

const LIFECYCLE: [&str; 4] = [
    "--controllers=node-lifecycle,taint-eviction",
    "--node-eviction-rate=0.5",
    "--node-monitor-period=250ms",
    "--node-monitor-grace-period=3s",
];
const IPAM: [&str; 3] = ["--controllers=node-ipam", "--allocate-node-cidrs", "--cluster-cidr=10.244.0.0/16"];

pub fn tests() -> Vec<Test> {
    let mut all = tests![a_mask_size_that_does_not_fit_stops_start_up];
    all.extend(QUICK_HEARTBEATS.of(tests![
        #[alone]
        #[long]
        lagging_watches_harm_no_healthy_node,
        #[alone]
        #[long]
        a_successor_finishes_the_marking_and_keeps_the_clocks,
        #[alone]
        #[long]
        a_late_write_gives_no_range_twice,
        #[alone]
        heartbeats_go_to_the_role_and_to_their_own_slot_alone,
    ]));
    all
}

/// A fleet whose workers, named from `worker-0`, all go through the proxy.
async fn start(t: &Context, workers: usize, flags: &[&str]) -> Result<(Rig, Proxy)> {
    let mut options = rig::options(t, 1, 0);
    options.worker_args.extend(flags.iter().map(ToString::to_string));
    let (rig, proxy) = (Rig::spawn(t, options).await?, Proxy::start(t.cluster(), &Identity::member("proxied")).await?);
    for number in 0..workers {
        let kubeconfig = Some(proxy.kubeconfig().into());
        rig.add(MemberSpec { kubeconfig, ..MemberSpec::worker(format!("worker-{number}")) })?;
    }
    rig.wait_all_serving().await?;
    Ok((rig, proxy))
}

/// Kills the only worker, and starts one that goes straight to the API server.
async fn replace_worker(rig: &Rig) -> Result<()> {
    rig.kill("worker-0").await?;
    rig.add(MemberSpec::worker("successor")).map(drop)
}

async fn run_pod(t: &Context, name: &str, node: &str, seconds: i64) -> Result<Value> {
    let toleration = json!({"key": "drain", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": seconds});
    let metadata = json!({"annotations": {BEHAVIOR_ANNOTATION: "linger"}});
    let spec = json!({"nodeName": node, "tolerations": [toleration]});
    t.create(fixtures::pod(name).with(json!({"metadata": metadata, "spec": spec}))).await?;
    t.wait_for("pod", name, is_ready).await
}

async fn drain(t: &Context, node: &str) -> Result<Value> {
    t.kubectl(&format!("taint node {node} drain:NoExecute")).await?;
    t.wait_for("node", node, |node| evicting_taint(node).is_some_and(|taint| taint["timeAdded"].is_string())).await
}

async fn a_mask_size_that_does_not_fit_stops_start_up(t: Context) -> Result<()> {
    let arguments = [&["worker", "--node-cidr-mask-size=8"][..], &IPAM].concat();
    let phrases = ["10.244.0.0/16 takes a mask size from 16 to 32", "--node-cidr-mask-size"];
    expect_failure(&rig::spawn(&t, &arguments)?, &phrases).await
}

async fn lagging_watches_harm_no_healthy_node(t: Context) -> Result<()> {
    let (rig, proxy) = start(&t, 1, &LIFECYCLE).await?;
    let node = t.add_node("a").await?;
    run_pod(&t, "web", &node, 5).await?;
    drain(&t, &node).await?;

    let watches = ["nodes", "leases"].map(|resource| move || Requests::to("watch", resource));
    let _stalls = watches.map(|watches| (proxy.inject(watches(), Fault::Stall), proxy.stall_watches(watches())));
    t.kubectl(&format!("taint node {node} drain-")).await?;
    eventually("the worker doubts both the taint and the heartbeats, and asks", || async {
        let asks = |resource| proxy.seen(Requests::to("get", resource)).iter().filter(|it| it.name == node).count();
        ensure!(asks("nodes") >= 2 && asks("leases") >= 2);
        Ok(())
    })
    .await?;
    ensure!(proxy.seen(Requests::to("patch", "nodes/status")).is_empty(), "a node was marked");
    let pod = t.get("pod", "web").await?;
    ensure!(is_ready(&pod) && !is_deleted(&pod) && pod.condition("DisruptionTarget").is_null(), "{pod}");
    rig.finish()
}

async fn a_successor_finishes_the_marking_and_keeps_the_clocks(t: Context) -> Result<()> {
    const TOLERATION: i64 = 8;
    let (rig, proxy) = start(&t, 1, &LIFECYCLE).await?;
    let (silent, drained) = (t.add_node("silent").await?, t.add_node("drained").await?);
    let pods = [("stranded", &silent, 0), ("brief", &drained, TOLERATION), ("patient", &drained, 3600)];
    try_join_all(pods.map(|(name, node, seconds)| run_pod(&t, name, node, seconds))).await?;
    let refusal = proxy.inject(Requests::to("patch", "pods/status"), Fault::Status(403));
    let tainted = second(&evicting_taint(&drain(&t, &drained).await?).context("no taint")?["timeAdded"])?;

    t.nodes().silence(&silent)?;
    refusal.wait_hits(1).await?;
    t.wait_for("node", &silent, is_unknown).await?;
    ensure!(is_ready(&t.get("pod", "stranded").await?));
    replace_worker(&rig).await?;

    let stranded = t.wait_for("pod", "stranded", |pod| !is_ready(pod)).await?;
    let resumed = second(&stranded.condition("Ready")["lastTransitionTime"])?;
    let brief = t.wait_for("pod", "brief", is_deleted).await?;
    let evicted = second(&brief.condition("DisruptionTarget")["lastTransitionTime"])?;
    ensure!(evicted - tainted >= TOLERATION, "the toleration was cut short: {tainted}, {evicted}");
    ensure!(evicted - resumed < TOLERATION, "the toleration began again: {resumed}, {evicted}");
    t.wait_for("node", &silent, |node| evicting_taint(node).is_some()).await?;
    ensure!(!is_deleted(&t.get("pod", "patient").await?));
    rig.finish()
}

async fn a_late_write_gives_no_range_twice(t: Context) -> Result<()> {
    let (rig, proxy) = start(&t, 1, &IPAM).await?;
    let has_range = |node: &Value| node["spec"]["podCIDR"].is_string();
    let assignments = |suffix| {
        let node = t.unique(suffix);
        Requests::to("patch", "nodes").when(move |request| request.name == node)
    };
    t.wait_for("node", "node-2", has_range).await?;
    let lost = proxy.inject_first(1, assignments("a"), Fault::LoseReply);
    t.wait_for("node", &t.add_node("a").await?, has_range).await?;
    lost.wait_hits(1).await?;

    let held = proxy.inject_first(1, assignments("b"), Fault::Hold);
    t.add_node("b").await?;
    held.wait_hits(1).await?;
    let later = t.add_node("c").await?;
    replace_worker(&rig).await?;
    t.wait_for("node", &later, has_range).await?;
    held.lift();
    eventually("the late write is refused", || async {
        let writes = proxy.seen(assignments("b"));
        ensure!(writes.last().is_some_and(|it| it.upstream_code == Some(409)), "{writes:?}");
        Ok(())
    })
    .await?;

    let nodes = t.list("nodes", "").await?;
    let ranges: HashSet<_> = nodes.iter().filter_map(|node| node["spec"]["podCIDR"].as_str()).collect();
    ensure!(ranges.len() == nodes.len(), "{ranges:?}");
    rig.finish()
}

/// The slot of `kube-node-lease` needs them as metadata, for the garbage collector.
async fn heartbeats_go_to_the_role_and_to_their_own_slot_alone(t: Context) -> Result<()> {
    let (rig, proxy) = start(&t, 3, &["--controllers=node-lifecycle,garbage-collector"]).await?;
    let watches = |excluding: bool| {
        let is_such = move |uri: &str| uri.contains("metadata.namespace%21%3Dkube-node-lease") == excluding;
        proxy.open_watches(Requests::to("watch", "leases").when(move |request| is_such(&request.uri)))
    };
    eventually("two watches of Leases show heartbeats, and two do not", || async {
        ensure!((watches(false), watches(true)) == (2, 2), "{} do, and {} do not", watches(false), watches(true));
        Ok(())
    })
    .await?;
    rig.finish()
}
