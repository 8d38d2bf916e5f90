//! The EndpointSlices that mirror users' own Endpoints.

use super::*;

pub fn tests() -> Vec<Test> {
    tests![
        endpoints_are_mirrored_through_their_life,
        subsets_are_regrouped_by_port_and_family,
        mirroring_stops_when_it_is_not_wanted,
        addresses_beyond_the_limit_are_reported,
    ]
}

pub(super) fn manual_service() -> Value {
    service(json!({"selector": null}))
}

pub(super) fn endpoints(subsets: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Endpoints", "metadata": {"name": "web"}, "subsets": subsets})
}

pub(super) fn subset(ips: &[&str], port: u16) -> Value {
    let addresses: Vec<_> = ips.iter().map(|ip| json!({"ip": ip})).collect();
    json!({"addresses": addresses, "ports": [{"name": format!("p{port}"), "port": port}]})
}

async fn endpoints_are_mirrored_through_their_life(t: Context) -> Result<()> {
    let target = json!({"apiVersion": "v1", "kind": "Node", "name": "db", "fieldPath": "status"});
    let address = json!({"ip": "192.0.2.1", "hostname": "db", "nodeName": "node-0", "targetRef": target});
    let annotations = json!({
        "note": "<é>",
        TRIGGER_TIME: "2020-01-01T00:00:00Z",
        "kubectl.kubernetes.io/last-applied-configuration": "{}",
    });
    let source = endpoints(json!([{"addresses": [address], "ports": [{"port": 5432, "appProtocol": "postgres"}]}]));
    let source = source.with(json!({"metadata": {"labels": {"team": "db"}, "annotations": annotations}}));
    t.create(manual_service()).await?;
    let source = t.create(source).await?;

    let slice = wait_slices(&t, &["IPv4 [:5432] db"]).await?.remove(0);
    let endpoint = json!({
        "addresses": ["192.0.2.1"], "conditions": {"ready": true},
        "hostname": "db", "nodeName": "node-0", "targetRef": target,
    });
    assert_eq!(slice["endpoints"], json!([endpoint]));
    assert_eq!(slice["ports"], json!([{"name": "", "port": 5432, "protocol": "TCP", "appProtocol": "postgres"}]));
    assert_eq!(slice["metadata"]["annotations"], json!({"note": "<é>"}));
    let owner = fixtures::owner_reference(&source).with(json!({"controller": true}));
    assert_eq!(slice["metadata"]["ownerReferences"], json!([owner]));
    let expected = json!({
        "team": "db",
        "kubernetes.io/service-name": "web",
        "endpointslice.kubernetes.io/managed-by": "endpointslicemirroring-controller.k8s.io",
    });
    assert_eq!(labels(&slice), expected);

    t.patch("endpoints", "web", json!({"metadata": {"labels": {"team": "web"}, "annotations": {"note": null}}}))
        .await?;
    let follows = |slice: &Value| labels(slice)["team"] == "web" && slice["metadata"]["annotations"].is_null();
    t.wait_for("endpointslice", slice.name(), follows).await?;
    t.patch("endpoints", "web", json!({"subsets": [subset(&["192.0.2.2"], 80)]})).await?;
    assert_eq!(wait_slices(&t, &["IPv4 [p80:80] 192.0.2.2"]).await?[0].uid(), slice.uid());

    t.delete("endpointslice", slice.name()).await?;
    wait_slices(&t, &["IPv4 [p80:80] 192.0.2.2"]).await?;
    t.delete("endpoints", "web").await?;
    wait_slices(&t, &[]).await.map(drop)
}

async fn subsets_are_regrouped_by_port_and_family(t: Context) -> Result<()> {
    wait_past_the_sweep(&t).await?;
    let unready = subset(&["192.0.2.2"], 80).with(json!({"notReadyAddresses": [{"ip": "192.0.2.3"}]}));
    let subsets = json!([subset(&["192.0.2.1", "2001:db8::1"], 80), unready, subset(&["192.0.2.1"], 90)]);
    t.create(endpoints(subsets)).await?;
    t.create(manual_service()).await?;
    let slices = [
        "IPv4 [p80:80] 192.0.2.1 192.0.2.2 192.0.2.3(unready)",
        "IPv4 [p90:90] 192.0.2.1",
        "IPv6 [p80:80] 2001:db8::1",
    ];
    wait_slices(&t, &slices).await?;

    t.patch("endpoints", "web", json!({"subsets": [subset(&["192.0.2.1"], 80), subset(&["192.0.2.1"], 90)]})).await?;
    wait_slices(&t, &["IPv4 [p80:80,p90:90] 192.0.2.1"]).await?;
    t.patch("endpoints", "web", json!({"subsets": null})).await?;
    wait_slices(&t, &[]).await.map(drop)
}

async fn mirroring_stops_when_it_is_not_wanted(t: Context) -> Result<()> {
    const MIRRORED: &[&str] = &["IPv4 [p80:80] 192.0.2.1"];
    t.create(manual_service()).await?;
    t.create(endpoints(json!([subset(&["192.0.2.1"], 80)]))).await?;
    wait_slices(&t, MIRRORED).await?;
    for (field, key) in [
        ("labels", "endpointslice.kubernetes.io/skip-mirror"),
        ("annotations", "control-plane.alpha.kubernetes.io/leader"),
    ] {
        t.patch("endpoints", "web", json!({"metadata": {field: {key: "true"}}})).await?;
        wait_slices(&t, &[]).await?;
        t.patch("endpoints", "web", json!({"metadata": {field: {key: null}}})).await?;
        wait_slices(&t, MIRRORED).await?;
    }

    t.patch("service", "web", json!({"spec": {"selector": {"app": "web"}}})).await?;
    wait_subsets(&t, &[]).await?;
    wait_slices(&t, &["IPv4 []"]).await.map(drop)
}

async fn addresses_beyond_the_limit_are_reported(t: Context) -> Result<()> {
    let ips: Vec<_> = (1..=1003).map(|host| format!("2001:db8::{host:x}")).collect();
    t.create(manual_service()).await?;
    t.create(endpoints(json!([subset(&ips.iter().map(String::as_str).collect::<Vec<_>>(), 80)]))).await?;

    assert_eq!(
        t.wait_event("endpoints", "web", "TooManyAddressesToMirror").await?["message"],
        "A max of 1000 addresses can be mirrored to EndpointSlices per Endpoints subset. 3 addresses were skipped"
    );
    assert_eq!(items(&t.wait_count("endpointslices", "", 1).await?[0]["endpoints"]).count(), 1000);
    Ok(())
}
