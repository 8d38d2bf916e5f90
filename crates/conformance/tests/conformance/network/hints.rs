//! Hints, by `trafficDistribution` and by the topology annotation.

use super::*;

pub fn tests() -> Vec<Test> {
    tests![
        traffic_distribution_hints_at_zones_and_nodes,
        // Every node in the cluster counts, and other tests add some.
        #[alone]
        topology_hints_follow_capacity_and_explain_themselves,
    ]
}

/// Waits until the endpoints' hints, sorted, read like `zone-0+node-0`.
async fn wait_hints(t: &Context, expected: &[&str]) -> Result<()> {
    let describe = |endpoint: &Value| {
        let hints = items(&endpoint["hints"]["forZones"]).chain(items(&endpoint["hints"]["forNodes"]));
        hints.map(|hint| text(&hint["name"])).collect::<Vec<_>>().join("+")
    };
    eventually(&format!("the hints are {expected:?}"), || async {
        let slices = slices_of(t, "web").await?;
        let found = sorted(slices.iter().flat_map(|slice| items(&slice["endpoints"])).map(describe));
        ensure!(found == expected, "they are {found:?}");
        Ok(())
    })
    .await
}

async fn wait_notice(t: &Context, event_type: &str, reason: &str, message: &str) -> Result<()> {
    let expected = format!("{event_type} {reason} {message}, addressType: IPv4");
    eventually(&expected, || async {
        let describe = |event: &Value| ["type", "reason", "message"].map(|field| text(&event[field])).join(" ");
        let found = sorted(t.events("service", "web").await?.iter().map(describe));
        ensure!(found.contains(&expected), "the Events are {found:?}");
        Ok(())
    })
    .await
}

fn on(node: &str) -> Value {
    json!({"spec": {"nodeName": node}})
}

async fn traffic_distribution_hints_at_zones_and_nodes(t: Context) -> Result<()> {
    run_pod(&t, "a", on("node-0")).await?;
    run_pod(&t, "b", on("node-1")).await?;
    run_pod(&t, "c", on("node-2").with(behaving("never-ready"))).await?;
    t.create(service(json!({}))).await?;
    for (distribution, hints) in [
        (json!("PreferClose"), ["", "zone-0", "zone-1"]),
        (json!("PreferSameNode"), ["", "zone-0+node-0", "zone-1+node-1"]),
        (json!("PreferSameZone"), ["", "zone-0", "zone-1"]),
        (Value::Null, ["", "", ""]),
    ] {
        t.patch("service", "web", json!({"spec": {"trafficDistribution": distribution}})).await?;
        wait_hints(&t, &hints).await?;
    }
    assert_eq!(t.events("service", "web").await?, [] as [Value; 0]);
    Ok(())
}

async fn topology_hints_follow_capacity_and_explain_themselves(t: Context) -> Result<()> {
    const DISABLED: &str = "TopologyAwareHintsDisabled";
    let mode = |mode: &str| json!({"metadata": {"annotations": {"service.kubernetes.io/topology-mode": mode}}});
    run_pod(&t, "a", on("node-0")).await?;
    run_pod(&t, "b", on("node-0")).await?;
    t.create(service(json!({"trafficDistribution": "PreferSameNode"})).with(mode("Auto"))).await?;
    wait_notice(&t, "Warning", DISABLED, "Insufficient number of endpoints (2 endpoints, 3 zones)").await?;
    wait_hints(&t, &["", ""]).await?;

    run_pod(&t, "c", on("node-1")).await?;
    wait_hints(&t, &["zone-0", "zone-1", "zone-2"]).await?;
    wait_notice(&t, "Normal", "TopologyAwareHintsEnabled", "Topology Aware Hints has been enabled").await?;

    run_pod(&t, "d", on("node-1")).await?;
    let overload = "Unable to allocate minimum required endpoints to each zone without exceeding overload threshold";
    wait_notice(&t, "Warning", DISABLED, &format!("{overload} (4 endpoints, 3 zones)")).await?;
    t.delete("pod", "d").await?;
    wait_hints(&t, &["zone-0", "zone-1", "zone-2"]).await?;

    t.patch("service", "web", mode("Disabled")).await?;
    wait_notice(&t, "Warning", DISABLED, "Topology Aware Hints has been disabled").await?;
    wait_hints(&t, &["zone-0+node-0", "zone-0+node-0", "zone-1+node-1"]).await?;
    t.patch("service", "web", mode("Auto")).await?;
    wait_hints(&t, &["zone-0", "zone-1", "zone-2"]).await?;

    t.add_node("zoneless").await?;
    let unknown = "Insufficient Node information: allocatable CPU or zone not specified on one or more nodes";
    wait_notice(&t, "Warning", DISABLED, unknown).await?;
    wait_hints(&t, &["", "", ""]).await
}
