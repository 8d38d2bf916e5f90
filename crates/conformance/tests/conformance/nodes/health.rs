//! Heartbeats, and what follows when they stop.

use std::time::Instant;

use shoal_testbed::harness::prelude::*;

use super::{
    NOT_READY, UNREACHABLE, add_zone, bare_node, evicting_taints, expect_kept, is_deleted, run_pod, toleration,
    wait_evicting, wait_message,
};

const REPORTED: [&str; 4] = ["Ready", "MemoryPressure", "DiskPressure", "PIDPressure"];

pub fn tests() -> Vec<Test> {
    tests![
        a_garbled_ready_status_brings_no_taint,
        a_silent_node_is_marked_emptied_and_forgiven,
        a_node_that_never_reports_has_the_startup_grace,
        either_kind_of_heartbeat_suffices,
        the_evicting_taint_follows_the_kind_of_failure,
        arrivals_and_departures_are_announced,
    ]
}

fn is_unknown(node: &Value) -> bool {
    node.condition("Ready")["status"] == "Unknown"
}

fn condition_order(node: &Value) -> Vec<&Value> {
    node["status"]["conditions"].as_array().into_iter().flatten().map(|condition| &condition["type"]).collect()
}

fn expect_unknown(node: &Value, reason: &str, message: &str) -> Result<()> {
    for condition in REPORTED.map(|name| node.condition(name)) {
        let is_right = condition["status"] == "Unknown" && condition["reason"] == reason;
        ensure!(is_right && condition["message"] == message, "{condition}");
    }
    Ok(())
}

async fn a_silent_node_is_marked_emptied_and_forgiven(t: Context) -> Result<()> {
    let node = &add_zone(&t, 1).await?[0];
    t.nodes().set_condition(node, "NetworkUnavailable", false).await?;
    run_pod(&t, "brief", node, &[toleration(UNREACHABLE, Some(1))]).await?;
    run_pod(&t, "usual", node, &[]).await?;
    let before = t.get("node", node).await?;
    t.nodes().silence(node)?;

    let after = t.wait_for("node", node, is_unknown).await?;
    expect_unknown(&after, "NodeStatusUnknown", "Kubelet stopped posting node status.")?;
    let (was, is) = (before.condition("Ready"), after.condition("Ready"));
    ensure!(
        is["lastHeartbeatTime"] == was["lastHeartbeatTime"] && is["lastTransitionTime"] != was["lastTransitionTime"]
    );
    ensure!(after.condition("NetworkUnavailable") == before.condition("NetworkUnavailable"));
    ensure!(condition_order(&after) == condition_order(&before), "{}", after["status"]);
    let event =
        wait_message(&t, "node", node, "NodeNotReady", &format!("Node {node} status is now: NodeNotReady")).await?;
    ensure!(event["type"] == "Normal" && event["source"]["component"] == "node-controller", "{event}");

    let pod = t.wait_for("pod", "usual", |pod| pod.condition("Ready")["status"] == "False").await?;
    ensure!(pod.condition("ContainersReady")["status"] == "True" && pod["status"]["phase"] == "Running", "{pod}");
    ensure!(wait_message(&t, "pod", "usual", "NodeNotReady", "Node is not ready").await?["type"] == "Warning");
    let tainted = wait_evicting(&t, node, UNREACHABLE).await?;
    ensure!(evicting_taints(&tainted).all(|taint| taint["timeAdded"].is_string()), "{}", tainted["spec"]);
    t.wait_for("pod", "brief", is_deleted).await?;

    t.nodes().resume(node).await?;
    t.wait_for("node", node, |node| node["spec"]["taints"].is_null()).await?;
    expect_kept(&t, "usual", 1).await
}

async fn a_node_that_never_reports_has_the_startup_grace(t: Context) -> Result<()> {
    let (name, created) = (t.unique("mute"), Instant::now());
    t.create(bare_node(&name)).await?;
    let node = t.wait_for("node", &name, is_unknown).await?;
    // Stock counts from the creation time, which is cut to a whole second.
    ensure!(created.elapsed() >= Duration::from_secs(8), "marked after {:?}", created.elapsed());
    expect_unknown(&node, "NodeStatusNeverUpdated", "Kubelet never posted node status.")?;
    ensure!(node.condition("Ready")["lastHeartbeatTime"] == node["metadata"]["creationTimestamp"], "{node}");
    t.delete("node", &name).await
}

async fn either_kind_of_heartbeat_suffices(t: Context) -> Result<()> {
    let (by_lease, by_status) = (t.add_node("lease").await?, t.unique("status"));
    let first = t.get("node", &by_lease).await?;
    t.create(bare_node(&by_status)).await?;
    let started = Instant::now();
    consistently(Duration::from_secs(7), "both nodes stay ready", || async {
        ensure!(t.get("node", &by_lease).await?.condition("Ready") == first.condition("Ready"));
        ensure!(!is_unknown(&t.get("node", &by_status).await?));
        // A kubelet's clock may be wrong by any amount.
        let time = format!("2020-01-01T00:00:{:02}Z", started.elapsed().as_secs() % 60);
        let ready = json!({"type": "Ready", "status": "True", "lastHeartbeatTime": time});
        t.patch_status("node", &by_status, json!({"status": {"conditions": [ready]}})).await
    })
    .await?;
    t.wait_for("node", &by_status, is_unknown).await?;
    t.delete("node", &by_status).await
}

async fn the_evicting_taint_follows_the_kind_of_failure(t: Context) -> Result<()> {
    let node = &add_zone(&t, 1).await?[0];
    run_pod(&t, "web", node, &[]).await?;
    t.nodes().set_condition(node, "Ready", false).await?;
    wait_evicting(&t, node, NOT_READY).await?;
    let pod = t.get("pod", "web").await?;
    ensure!(pod.condition("Ready")["status"] == "True", "a live kubelet speaks for its own pods");
    t.nodes().silence(node)?;
    wait_evicting(&t, node, UNREACHABLE).await?;
    t.nodes().resume(node).await?;
    wait_evicting(&t, node, NOT_READY).await.map(drop)
}

async fn arrivals_and_departures_are_announced(t: Context) -> Result<()> {
    let node = t.add_node("a").await?;
    let message =
        |what: &str, preposition: &str| format!("Node {node} event: {what} Node {node} {preposition} Controller");
    wait_message(&t, "node", &node, "RegisteredNode", &message("Registered", "in")).await?;
    t.nodes().remove(&node).await?;
    wait_message(&t, "node", &node, "RemovingNode", &message("Removing", "from")).await.map(drop)
}

/// The pressure taint shows that the manager has seen the status.
async fn a_garbled_ready_status_brings_no_taint(t: Context) -> Result<()> {
    let node = t.unique("a");
    let conditions = json!([{"type": "Ready", "status": "true"}, {"type": "DiskPressure", "status": "True"}]);
    t.create(bare_node(&node).with(json!({"status": {"conditions": conditions}}))).await?;
    let is_under_pressure_alone = |node: &Value| {
        let taints = node["spec"]["taints"].as_array().into_iter().flatten();
        taints.map(|taint| &taint["key"]).eq(["node.kubernetes.io/disk-pressure"])
    };
    let outcome = t.wait_for("node", &node, is_under_pressure_alone).await;
    t.delete("node", &node).await.and(outcome.map(drop))
}
