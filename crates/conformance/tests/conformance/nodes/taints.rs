//! The taints and labels that follow from what a Node reports.

use shoal_testbed::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![conditions_and_cordons_become_taints, beta_labels_follow_the_stable_ones]
}

/// Waits until these are the node's `NoSchedule` taints under `node.kubernetes.io/`, in alphabetical order.
async fn wait_taints(t: &Context, node: &str, wanted: &[&str]) -> Result<Value> {
    t.wait_for("node", node, |node| {
        let taints = node["spec"]["taints"].as_array().into_iter().flatten();
        let mut keys: Vec<_> = taints
            .filter(|taint| taint["effect"] == "NoSchedule")
            .filter_map(|taint| taint["key"].as_str()?.strip_prefix("node.kubernetes.io/"))
            .collect();
        keys.sort_unstable();
        keys == wanted
    })
    .await
}

async fn conditions_and_cordons_become_taints(t: Context) -> Result<()> {
    let node = t.add_node("a").await?;
    wait_taints(&t, &node, &[]).await?;
    t.kubectl(&format!("taint node {node} team=db:NoSchedule")).await?;

    let troubles = ["MemoryPressure", "DiskPressure", "PIDPressure", "NetworkUnavailable"];
    let report = async |ready: &str, troubled: &str| {
        let conditions = troubles.map(|name| (name, troubled)).into_iter().chain([("Ready", ready)]);
        let conditions: Vec<_> = conditions.map(|(name, status)| json!({"type": name, "status": status})).collect();
        t.patch_status("node", &node, json!({"status": {"conditions": conditions}})).await
    };
    report("True", "True").await?;
    wait_taints(&t, &node, &["disk-pressure", "memory-pressure", "network-unavailable", "pid-pressure"]).await?;
    report("False", "False").await?;
    wait_taints(&t, &node, &["not-ready"]).await?;
    report("Unknown", "Unknown").await?;
    wait_taints(&t, &node, &["unreachable"]).await?;
    report("True", "False").await?;

    t.kubectl(&format!("cordon {node}")).await?;
    let cordoned = wait_taints(&t, &node, &["unschedulable"]).await?;
    let taints = cordoned["spec"]["taints"].as_array().context("no taints")?;
    let find = |key: &str| taints.iter().find(|taint| taint["key"] == key).unwrap_or(&Value::Null);
    ensure!(find("team")["value"] == "db" && find("node.kubernetes.io/unschedulable")["timeAdded"].is_string());
    t.kubectl(&format!("uncordon {node}")).await?;
    wait_taints(&t, &node, &[]).await.map(drop)
}

async fn beta_labels_follow_the_stable_ones(t: Context) -> Result<()> {
    let node = t.add_node("a").await?;
    let labels = json!({"kubernetes.io/os": "plan9", "kubernetes.io/arch": "mips", "beta.kubernetes.io/arch": null});
    t.patch("node", &node, json!({"metadata": {"labels": labels}})).await?;
    t.wait_for("node", &node, |node| {
        let labels = &node["metadata"]["labels"];
        labels["beta.kubernetes.io/os"] == "plan9" && labels["beta.kubernetes.io/arch"] == "mips"
    })
    .await
    .map(drop)
}
