//! What only EndpointSlices do, and large Services.

use futures::{StreamExt, TryStreamExt};

use super::*;

pub fn tests() -> Vec<Test> {
    tests![
        each_family_gets_its_slices,
        a_pod_on_a_missing_node_is_left_out,
        an_edited_slice_is_repaired_and_foreign_ones_are_kept,
        a_new_service_replaces_the_slices_of_its_namesake,
        large_services_are_sliced_and_truncated,
        #[shoal_only]
        a_slice_follows_its_node_at_once,
    ]
}

async fn each_family_gets_its_slices(t: Context) -> Result<()> {
    let pod = run_pod(&t, "a", json!({})).await?;
    let [ipv4, ipv6] = [0, 1].map(|at| &pod["status"]["podIPs"][at]["ip"]);
    t.create(service(json!({"ipFamilyPolicy": "RequireDualStack", "ipFamilies": ["IPv6", "IPv4"]}))).await?;
    assert_eq!(wait_subsets(&t, &["[http:8080] a"]).await?["subsets"][0]["addresses"][0]["ip"], *ipv6);
    for slice in wait_slices(&t, &["IPv4 [http:8080] a", "IPv6 [http:8080] a"]).await? {
        let ip = if slice["addressType"] == "IPv4" { ipv4 } else { ipv6 };
        assert_eq!(slice["endpoints"][0]["addresses"], json!([ip]));
    }

    t.patch("service", "web", json!({"spec": {"ipFamilyPolicy": "SingleStack"}})).await?;
    wait_slices(&t, &["IPv6 [http:8080] a"]).await.map(drop)
}

async fn a_pod_on_a_missing_node_is_left_out(t: Context) -> Result<()> {
    let node = t.unique("missing");
    run_pod(&t, "a", json!({})).await?;
    t.create(pod("b", json!({"spec": {"nodeName": node}}))).await?;
    let status = json!({"podIP": "192.0.2.1", "podIPs": [{"ip": "192.0.2.1"}]});
    t.patch_status("pod", "b", json!({"status": status})).await?;
    t.create(service(json!({}))).await?;

    wait_subsets(&t, &["[http:8080] a b(unready)"]).await?;
    let key = format!("{}/web", t.namespace());
    assert_eq!(
        t.wait_event("service", "web", "FailedToUpdateEndpointSlices").await?["message"],
        format!(
            "Error updating Endpoint Slices for Service {key}: skipping Pod b for Service {key}: Node {node} Not Found"
        )
    );
    wait_slices(&t, &["IPv4 [http:8080] a"]).await?;

    t.patch("service", "web", json!({"spec": {"publishNotReadyAddresses": true}})).await?;
    wait_slices(&t, &["IPv4 [http:8080] a b(idle)"]).await.map(drop)
}

async fn a_slice_follows_its_node_at_once(t: Context) -> Result<()> {
    let node = t.add_node("n").await?;
    run_pod(&t, "a", json!({"spec": {"nodeName": node}})).await?;
    t.create(service(json!({}))).await?;
    let slice = wait_slices(&t, &["IPv4 [http:8080] a"]).await?.remove(0);
    assert_eq!(slice["endpoints"][0]["zone"], Value::Null);

    t.patch("node", &node, json!({"metadata": {"labels": {"topology.kubernetes.io/zone": "late"}}})).await?;
    t.wait_for("endpointslice", slice.name(), |slice| slice["endpoints"][0]["zone"] == "late").await?;
    t.nodes().remove(&node).await?;
    wait_slices(&t, &["IPv4 []"]).await.map(drop)
}

fn bare_slice(name: &str, manager: &str) -> Value {
    let labels = json!({"kubernetes.io/service-name": "web", "endpointslice.kubernetes.io/managed-by": manager});
    json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": {"name": name, "labels": labels},
        "addressType": "IPv4", "endpoints": [{"addresses": ["192.0.2.1"]}],
    })
}

async fn an_edited_slice_is_repaired_and_foreign_ones_are_kept(t: Context) -> Result<()> {
    run_pod(&t, "a", json!({})).await?;
    t.create(service(json!({}))).await?;
    let slice = wait_slices(&t, &["IPv4 [http:8080] a"]).await?.remove(0);
    let foreign = t.create(bare_slice("foreign", "mesh.example.com")).await?;

    t.patch("endpointslice", slice.name(), json!({"endpoints": [{"addresses": ["192.0.2.9"]}]})).await?;
    wait_slices(&t, &["IPv4 [] 192.0.2.1", "IPv4 [http:8080] a"]).await?;
    assert_eq!(t.get("endpointslice", "foreign").await?, foreign);
    Ok(())
}

async fn a_new_service_replaces_the_slices_of_its_namesake(t: Context) -> Result<()> {
    t.create(bare_slice("old", "endpointslice-controller.k8s.io")).await?;
    t.create(service(json!({}))).await?;
    assert_ne!(wait_slices(&t, &["IPv4 []"]).await?[0].name(), "old");
    Ok(())
}

/// An address counts once for each subset that it is in, so a dozen subsets pass the limit with few pods.
async fn large_services_are_sliced_and_truncated(t: Context) -> Result<()> {
    const PODS: usize = 105;
    const PORTS: usize = 12;
    let lacking = |missing: usize| {
        let port = |at| json!({"name": format!("p{at}"), "containerPort": 1000 + at});
        let ports: Vec<_> = (0..PORTS).filter(|&at| at != missing).map(port).collect();
        json!({"spec": {"containers": [{"name": "app", "image": fixtures::IMAGE, "ports": ports}]}})
    };
    let pods = futures::stream::iter(0..PODS).map(|at| t.create(pod(&format!("p{at}"), lacking(at))));
    pods.buffer_unordered(8).try_collect::<Vec<_>>().await?;
    eventually("all pods are ready", || async {
        ensure!(t.list("pods", "").await?.iter().all(|pod| pod.condition("Ready")["status"] == "True"));
        Ok(())
    })
    .await?;

    t.create(service(json!({}))).await?;
    let sized = async |total: usize| {
        eventually(&format!("the slices hold {total} endpoints"), || async {
            let slices = slices_of(&t, "web").await?;
            let sizes: Vec<_> = slices.iter().map(|slice| items(&slice["endpoints"]).count()).collect();
            ensure!(sizes.iter().sum::<usize>() == total, "their sizes are {sizes:?}");
            assert!(sizes.len() == 2 && sizes.iter().all(|&size| size <= 100), "{sizes:?}");
            Ok(slices)
        })
        .await
    };
    let before = sized(PODS).await?;
    t.patch("pod", "p50", json!({"metadata": {"labels": {"app": "other"}}})).await?;
    assert_eq!(sized(PODS - 1).await?.iter().filter(|slice| !before.contains(slice)).count(), 1);

    let port = |at| json!({"name": format!("p{at}"), "port": 1000 + at, "targetPort": format!("p{at}")});
    let ports = |count: usize| json!({"spec": {"ports": (0..count).map(port).collect::<Vec<_>>()}});
    let wide = fixtures::service("wide").with(ports(PORTS)).with(json!({"spec": {"selector": {"app": "web"}}}));
    t.create(wide).await?;
    for (count, addresses, mark) in [(PORTS, 1000, json!("truncated")), (2, 2 * (PODS - 2), Value::Null)] {
        t.patch("service", "wide", ports(count)).await?;
        let size = |it: &Value| items(&it["subsets"]).flat_map(|subset| items(&subset["addresses"])).count();
        let endpoints = t.wait_for("endpoints", "wide", |endpoints| size(endpoints) == addresses).await?;
        assert_eq!(endpoints["metadata"]["annotations"]["endpoints.kubernetes.io/over-capacity"], mark);
    }
    Ok(())
}
