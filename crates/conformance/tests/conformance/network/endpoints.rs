//! What a Service's selector publishes, as Endpoints and EndpointSlices alike.

use super::*;

pub fn tests() -> Vec<Test> {
    tests![
        a_pod_is_published_in_full,
        addresses_follow_a_pod_through_its_life,
        addresses_follow_labels_and_selectors,
        not_ready_addresses_are_published_on_request,
        named_ports_resolve_for_each_pod,
        a_headless_service_needs_no_ports_and_gives_hostnames,
        labels_follow_the_service,
        services_without_a_selector_are_left_alone,
        deleted_objects_come_back_until_the_service_goes,
        annotating_a_service_repairs_its_endpoints,
        a_refused_create_is_reported_and_retried,
    ]
}

async fn a_pod_is_published_in_full(t: Context) -> Result<()> {
    let port = json!({"name": "http", "port": 80, "targetPort": 8080, "appProtocol": "kubernetes.io/h2c"});
    let service = t.create(service(json!({"ports": [port]}))).await?;
    let created = &service["metadata"]["creationTimestamp"];
    assert_eq!(wait_subsets(&t, &[]).await?["metadata"]["annotations"][TRIGGER_TIME], *created);
    let placeholder = wait_slices(&t, &["IPv4 []"]).await?.remove(0);
    assert_eq!(placeholder["metadata"]["annotations"][TRIGGER_TIME], *created);

    let pod = run_pod(&t, "a", json!({"spec": {"nodeName": "node-1"}})).await?;
    let (ip, ready_since) = (&pod["status"]["podIP"], &pod.condition("Ready")["lastTransitionTime"]);
    let ports = json!([{"name": "http", "port": 8080, "protocol": "TCP", "appProtocol": "kubernetes.io/h2c"}]);

    let endpoints = wait_subsets(&t, &["[http:8080] a"]).await?;
    let address = json!({"ip": ip, "nodeName": "node-1", "targetRef": target_ref(&pod)});
    assert_eq!(endpoints["subsets"], json!([{"addresses": [address], "ports": ports}]));
    assert_eq!(endpoints["metadata"]["annotations"], json!({TRIGGER_TIME: ready_since}));
    assert_eq!(labels(&endpoints), json!({"app": "web", "endpoints.kubernetes.io/managed-by": "endpoint-controller"}));

    let slice = wait_slices(&t, &["IPv4 [http:8080] a"]).await?.remove(0);
    let endpoint = json!({
        "addresses": [ip], "conditions": {"ready": true, "serving": true, "terminating": false},
        "nodeName": "node-1", "zone": "zone-1", "targetRef": target_ref(&pod),
    });
    assert_eq!((&slice["endpoints"], &slice["ports"]), (&json!([endpoint]), &ports));
    assert_eq!(slice.uid(), placeholder.uid());
    assert_eq!(slice["metadata"]["generateName"], "web-");
    assert_eq!(slice["metadata"]["annotations"], json!({TRIGGER_TIME: ready_since}));
    let owner = fixtures::owner_reference(&service).with(json!({"controller": true}));
    assert_eq!(slice["metadata"]["ownerReferences"], json!([owner]));
    let expected = json!({
        "app": "web",
        "kubernetes.io/service-name": "web",
        "endpointslice.kubernetes.io/managed-by": "endpointslice-controller.k8s.io",
    });
    assert_eq!(labels(&slice), expected);
    Ok(())
}

async fn addresses_follow_a_pod_through_its_life(t: Context) -> Result<()> {
    t.create(service(json!({}))).await?;
    t.create(pod("waiting", behaving("pending"))).await?;
    run_pod(&t, "a", behaving("never-ready,linger")).await?;
    run_pod(&t, "b", json!({})).await?;
    wait_subsets(&t, &["[http:8080] a(unready) b"]).await?;
    wait_slices(&t, &["IPv4 [http:8080] a(unready,idle) b"]).await?;

    t.nodes().set_ready(t.namespace(), "a", true).await?;
    wait_subsets(&t, &["[http:8080] a b"]).await?;
    wait_slices(&t, &["IPv4 [http:8080] a b"]).await?;

    t.delete("pod", "a").await?;
    let endpoints = wait_subsets(&t, &["[http:8080] b"]).await?;
    let slices = wait_slices(&t, &["IPv4 [http:8080] a(unready,terminating) b"]).await?;
    for object in [&endpoints, &slices[0]] {
        assert_eq!(object["metadata"]["annotations"][TRIGGER_TIME], Value::Null);
    }

    t.nodes().set_ready(t.namespace(), "a", false).await?;
    t.nodes().succeed_pod(t.namespace(), "b").await?;
    wait_subsets(&t, &[]).await?;
    wait_slices(&t, &["IPv4 [http:8080] a(unready,idle,terminating)"]).await?;

    t.patch("pod", "a", behaving("")).await?;
    wait_slices(&t, &["IPv4 []"]).await.map(drop)
}

async fn addresses_follow_labels_and_selectors(t: Context) -> Result<()> {
    t.create(service(json!({"selector": {"tier": "front"}}))).await?;
    t.create(fixtures::service("all").with(json!({"spec": {"selector": {"app": "web"}}}))).await?;
    wait_subsets(&t, &[]).await?;
    run_pod(&t, "a", json!({"metadata": {"labels": {"a": "1", "extra": "2", "tier": "front"}}})).await?;
    run_pod(&t, "b", json!({"metadata": {"labels": {"tier": "back"}}})).await?;
    wait_subsets(&t, &["[http:8080] a"]).await?;
    t.wait_for("endpoints", "all", |all| items(&all["subsets"][0]["addresses"]).count() == 2).await?;

    t.patch("pod", "a", json!({"metadata": {"labels": {"tier": "back"}}})).await?;
    wait_subsets(&t, &[]).await?;
    wait_slices(&t, &["IPv4 []"]).await?;

    let ports = json!([{"name": "dns", "port": 53, "protocol": "UDP"}]);
    t.patch("service", "web", json!({"spec": {"selector": {"tier": "back"}, "ports": ports}})).await?;
    wait_subsets(&t, &["[dns:53] a b"]).await?;
    wait_slices(&t, &["IPv4 [dns:53] a b"]).await.map(drop)
}

async fn not_ready_addresses_are_published_on_request(t: Context) -> Result<()> {
    run_pod(&t, "a", behaving("never-ready")).await?;
    run_pod(&t, "b", behaving("linger")).await?;
    t.delete("pod", "b").await?;
    t.create(service(json!({"publishNotReadyAddresses": true}))).await?;
    wait_subsets(&t, &["[http:8080] a b"]).await?;
    wait_slices(&t, &["IPv4 [http:8080] a(idle) b(terminating)"]).await?;

    t.patch("service", "web", json!({"spec": {"publishNotReadyAddresses": false}})).await?;
    wait_subsets(&t, &["[http:8080] a(unready)"]).await?;
    wait_slices(&t, &["IPv4 [http:8080] a(unready,idle) b(unready,terminating)"]).await?;
    t.patch("pod", "b", behaving("")).await.map(drop)
}

async fn named_ports_resolve_for_each_pod(t: Context) -> Result<()> {
    let container = |name: &str, port: Value| json!({"name": name, "image": fixtures::IMAGE, "ports": [port]});
    let init = container("init", json!({"name": "metrics", "containerPort": 9090}));
    let sidecar = init.clone().with(json!({"restartPolicy": "Always"}));
    let only = |port| json!({"spec": {"containers": [container("app", port)]}});
    run_pod(&t, "a", json!({"spec": {"initContainers": [sidecar]}})).await?;
    run_pod(&t, "b", json!({"spec": {"initContainers": [init]}})).await?;
    run_pod(&t, "c", only(json!({"name": "http", "containerPort": 8081}))).await?;
    run_pod(&t, "d", only(json!({"name": "http", "containerPort": 8080, "protocol": "UDP"}))).await?;
    let port = |name: &str, port: u16| json!({"name": name, "port": port, "targetPort": name});
    t.create(service(json!({"ports": [port("metrics", 90), port("http", 80)]}))).await?;

    wait_subsets(&t, &["[http:8080] a b", "[http:8081] c", "[metrics:9090] a"]).await?;
    let slices = ["IPv4 [] d", "IPv4 [http:8080,metrics:9090] a", "IPv4 [http:8080] b", "IPv4 [http:8081] c"];
    wait_slices(&t, &slices).await.map(drop)
}

async fn a_headless_service_needs_no_ports_and_gives_hostnames(t: Context) -> Result<()> {
    run_pod(&t, "a", json!({"spec": {"hostname": "first", "subdomain": "web"}})).await?;
    run_pod(&t, "b", json!({"spec": {"hostname": "second", "subdomain": "other"}})).await?;
    t.create(service(json!({"clusterIP": "None", "ports": null}))).await?;

    let endpoints = wait_subsets(&t, &["[] a b"]).await?;
    let slices = wait_slices(&t, &["IPv4 [] a b"]).await?;
    for (object, list) in [(&endpoints, &endpoints["subsets"][0]["addresses"]), (&slices[0], &slices[0]["endpoints"])] {
        assert_eq!(labels(object)["service.kubernetes.io/headless"], "");
        assert_eq!(sorted(items(list).map(|it| format!("{}={}", who(it), text(&it["hostname"])))), ["a=first", "b="]);
    }
    Ok(())
}

async fn labels_follow_the_service(t: Context) -> Result<()> {
    t.create(service(json!({}))).await?;
    wait_subsets(&t, &[]).await?;
    let slice = wait_slices(&t, &["IPv4 []"]).await?.remove(0);
    t.patch("endpoints", "web", json!({"metadata": {"annotations": {"note": "kept"}}})).await?;

    let changes = json!({"app": null, "team": "shop", "kubernetes.io/service-name": "other", "service.kubernetes.io/headless": ""});
    t.patch("service", "web", json!({"metadata": {"labels": changes}})).await?;
    let expected = labels(&slice).with(json!({"app": null, "team": "shop"}));
    t.wait_for("endpointslice", slice.name(), |slice| labels(slice) == expected).await?;
    let expected = json!({
        "team": "shop",
        "kubernetes.io/service-name": "other",
        "endpoints.kubernetes.io/managed-by": "endpoint-controller",
    });
    let endpoints = t.wait_for("endpoints", "web", |endpoints| labels(endpoints) == expected).await?;
    assert_eq!(endpoints["metadata"]["annotations"]["note"], "kept");
    Ok(())
}

async fn services_without_a_selector_are_left_alone(t: Context) -> Result<()> {
    wait_past_the_sweep(&t).await?;
    run_pod(&t, "a", json!({})).await?;
    t.create(service(json!({"type": "ExternalName", "externalName": "localhost"}))).await?;
    t.create(fixtures::service("manual").with(json!({"spec": {"selector": null}}))).await?;
    t.create(json!({"apiVersion": "v1", "kind": "Endpoints", "metadata": {"name": "early"}})).await?;
    consistently(QUIET, "nothing is made or deleted", || async {
        let endpoints = t.list("endpoints", "").await?;
        ensure!(endpoints.iter().map(Json::name).eq(["early"]), "{endpoints:?}");
        ensure!(t.list("endpointslices", "").await?.is_empty());
        Ok(())
    })
    .await
}

async fn deleted_objects_come_back_until_the_service_goes(t: Context) -> Result<()> {
    run_pod(&t, "a", json!({})).await?;
    t.create(service(json!({}))).await?;
    wait_subsets(&t, &["[http:8080] a"]).await?;
    let slices = wait_slices(&t, &["IPv4 [http:8080] a"]).await?;

    t.delete("endpoints", "web").await?;
    t.delete("endpointslice", slices[0].name()).await?;
    wait_subsets(&t, &["[http:8080] a"]).await?;
    wait_slices(&t, &["IPv4 [http:8080] a"]).await?;

    t.delete("service", "web").await?;
    t.wait_gone("endpoints", "web").await
}

async fn annotating_a_service_repairs_its_endpoints(t: Context) -> Result<()> {
    run_pod(&t, "a", json!({})).await?;
    t.create(service(json!({}))).await?;
    wait_subsets(&t, &["[http:8080] a"]).await?;
    t.patch("endpoints", "web", json!({"subsets": null})).await?;
    // Nothing orders the two watches, and a manager that sees the annotation first finds nothing wrong.
    tokio::time::sleep(QUIET).await;
    t.patch("service", "web", json!({"metadata": {"annotations": {"note": "again"}}})).await?;
    wait_subsets(&t, &["[http:8080] a"]).await.map(drop)
}

async fn a_refused_create_is_reported_and_retried(t: Context) -> Result<()> {
    let hard = json!({"count/endpoints": "0", "count/endpointslices.discovery.k8s.io": "0"});
    t.create(
        json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "none"}, "spec": {"hard": hard}}),
    )
    .await?;
    t.patch_status("resourcequota", "none", json!({"status": {"hard": hard, "used": hard}})).await?;
    eventually("the quota is in force", || async {
        let probe = t.create(json!({"apiVersion": "v1", "kind": "Endpoints", "metadata": {"generateName": "probe-"}}));
        ensure!(probe.await.is_err_and(|error| format!("{error:#}").contains("exceeded quota")));
        Ok(())
    })
    .await?;

    t.create(service(json!({}))).await?;
    let event = t.wait_event("service", "web", "FailedToUpdateEndpointSlices").await?;
    assert_eq!((text(&event["type"]), text(&event["source"]["component"])), ("Warning", "endpoint-slice-controller"));
    assert!(text(&event["message"]).contains("exceeded quota"), "{event}");

    t.delete("resourcequota", "none").await?;
    wait_subsets(&t, &[]).await?;
    wait_slices(&t, &["IPv4 []"]).await.map(drop)
}
