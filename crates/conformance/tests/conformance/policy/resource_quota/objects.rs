//! What other objects use.

use shoal_testbed::harness::prelude::*;

use super::*;
use crate::extensions::{Widgets, add_broken_api, remove_api};

pub fn tests() -> Vec<Test> {
    tests![
        a_status_follows_its_spec,
        objects_of_any_kind_are_counted,
        services_are_counted_with_their_ports,
        volume_claims_are_counted_by_class,
        device_claims_are_counted_by_class,
        a_kind_that_comes_later_is_counted,
        #[alone]
        failing_discovery_stops_no_count,
    ]
}

async fn a_status_follows_its_spec(t: Context) -> Result<()> {
    count(&t, "all", json!({}), json!({"pods": "0", "resourcequotas": "1", "example.com/unknown": null})).await?;
    t.patch("quota", "all", json!({"spec": {"hard": {"pods": null, "secrets": "1.5e3"}}})).await?;
    wait_used(&t, "all", json!({"pods": null, "secrets": "0", "resourcequotas": "1"})).await?;
    t.patch_status("quota", "all", json!({"status": null})).await?;
    // Stock waits for its next full pass to put back a status that was wiped.
    if t.is_stock() {
        t.patch("quota", "all", json!({"spec": {"hard": {"secrets": "7"}}})).await?;
    }
    wait_used(&t, "all", json!({"secrets": "0", "resourcequotas": "1"})).await
}

async fn objects_of_any_kind_are_counted(t: Context) -> Result<()> {
    t.wait_for("configmap", "kube-root-ca.crt", |_| true).await?;
    let controller = json!({"apiVersion": "v1", "kind": "ReplicationController", "spec": {"selector": null}});
    let objects = [
        fixtures::config_map("a"),
        fixtures::config_map("b").with(json!({"kind": "Secret"})),
        fixtures::replica_set("c", 0),
        fixtures::replica_set("d", 0).with(controller),
        fixtures::config_map("e").with(json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role"})),
    ];
    for object in &objects {
        t.create(object.clone()).await?;
    }
    let used = |config_maps, others| {
        json!({
            "configmaps": config_maps, "count/configmaps": config_maps, "secrets": others, "replicationcontrollers": others,
            "count/replicasets.apps": others, "count/roles.rbac.authorization.k8s.io": others, "count/jobs.batch": "0",
        })
    };
    count(&t, "all", json!({}), used("2", "1")).await?;
    for object in &objects {
        t.delete(object["kind"].as_str().unwrap_or_default(), object.name()).await?;
    }
    wait_used(&t, "all", used("1", "0")).await
}

async fn services_are_counted_with_their_ports(t: Context) -> Result<()> {
    let ports = json!([{"name": "a", "port": 1}, {"name": "b", "port": 2}]);
    for (name, spec) in [
        ("plain", json!({})),
        ("node", json!({"type": "NodePort", "ports": ports})),
        ("balanced", json!({"type": "LoadBalancer"})),
        ("direct", json!({"type": "LoadBalancer", "allocateLoadBalancerNodePorts": false})),
    ] {
        t.create(fixtures::service(name).with(json!({"spec": spec}))).await?;
    }
    let used = |[all, ports, balancers]: [&str; 3]| json!({"services": all, "count/services": all, "services.nodeports": ports, "services.loadbalancers": balancers});
    count(&t, "all", json!({}), used(["4", "3", "2"])).await?;
    t.patch("service", "node", json!({"spec": {"type": "ClusterIP", "ports": ports}})).await?;
    wait_used(&t, "all", used(["4", "1", "2"])).await?;
    t.delete("service", "balanced").await?;
    wait_used(&t, "all", used(["3", "0", "1"])).await
}

async fn volume_claims_are_counted_by_class(t: Context) -> Result<()> {
    let claim = |name: &str, size: &str, patch: Value| {
        let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}});
        json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec})
            .with(patch)
    };
    t.create(claim("a", "1Gi", json!({"spec": {"storageClassName": "gold", "volumeAttributesClassName": "fast"}})))
        .await?;
    t.create(claim(
        "b",
        "2Gi",
        json!({"metadata": {"annotations": {"volume.beta.kubernetes.io/storage-class": "gold"}}}),
    ))
    .await?;
    t.create(claim("c", "1Gi", json!({"spec": {"storageClassName": "tin"}}))).await?;
    t.patch_status("pvc", "c", json!({"status": {"allocatedResources": {"storage": "4Gi"}}})).await?;
    let used = |[all, size, gold, gold_size]: [&str; 4]| {
        json!({
            "persistentvolumeclaims": all, "requests.storage": size,
            "gold.storageclass.storage.k8s.io/persistentvolumeclaims": gold,
            "gold.storageclass.storage.k8s.io/requests.storage": gold_size,
        })
    };
    count(&t, "all", json!({}), used(["3", "7Gi", "2", "3Gi"])).await?;
    let fast = json!({"persistentvolumeclaims": "1", "requests.storage": "1Gi"});
    count(&t, "fast", scoped("VolumeAttributesClass", "In", &["fast"]), fast).await?;
    count(&t, "plain", scoped("VolumeAttributesClass", "DoesNotExist", &[]), json!({"persistentvolumeclaims": "2"}))
        .await?;
    t.delete("pvc", "a").await?;
    t.patch("pvc", "a", json!({"metadata": {"finalizers": null}})).await.or_else(|error| {
        match status_code(&error) {
            Some(404) => Ok(Value::Null),
            _ => Err(error),
        }
    })?;
    wait_used(&t, "all", used(["2", "6Gi", "1", "2Gi"])).await?;
    wait_used(&t, "fast", json!({"persistentvolumeclaims": "0"})).await
}

async fn device_claims_are_counted_by_class(t: Context) -> Result<()> {
    let choice = |name: &str, class: &str, count: u32| json!({"name": name, "deviceClassName": class, "count": count});
    let claims = [
        ("exact", json!({"exactly": {"deviceClassName": "gpu", "count": 2}})),
        ("all", json!({"exactly": {"deviceClassName": "nic", "allocationMode": "All"}})),
        ("either", json!({"firstAvailable": [choice("a", "gpu", 1), choice("b", "gpu", 4), choice("c", "nic", 1)]})),
    ];
    for (name, request) in claims {
        let spec = json!({"devices": {"requests": [request.with(json!({"name": "first"}))]}});
        t.create(json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": name}, "spec": spec}))
            .await?;
    }
    let used = |[claims, gpus, nics]: [&str; 3]| {
        json!({
            "count/resourceclaims.resource.k8s.io": claims,
            "gpu.deviceclass.resource.k8s.io/devices": gpus, "nic.deviceclass.resource.k8s.io/devices": nics,
        })
    };
    count(&t, "all", json!({}), used(["3", "6", "33"])).await?;
    t.delete("resourceclaim", "either").await?;
    wait_used(&t, "all", used(["2", "2", "32"])).await
}

/// Counts two widgets of a new kind, and then one.
async fn count_widgets(t: &Context, widgets: &Widgets) -> Result<()> {
    let name = format!("count/{}", widgets.kind());
    count(t, "early", json!({}), json!({"secrets": "0", &name: null})).await?;
    widgets.define(t, "Namespaced").await?;
    // Stock finds a kind within 30 s, and counts it for a quota only when something next makes it look at that.
    let mut limits = 10..;
    eventually("the kind is counted", || {
        let nudge = t.is_stock().then(|| json!({"spec": {"hard": {"secrets": limits.next()}}}));
        async {
            let quota = t.patch("quota", "early", nudge.unwrap_or(json!({}))).await?;
            ensure!(quota["status"]["used"][&name] == "0", "{}", quota["status"]);
            Ok(())
        }
    })
    .await?;
    t.delete("quota", "early").await?;
    for widget in ["a", "b"] {
        t.create(widgets.widget(widget)).await?;
    }
    count(t, "all", json!({}), json!({&name: "2"})).await?;
    t.delete(&widgets.kind(), "a").await?;
    wait_used(t, "all", json!({&name: "1"})).await
}

async fn a_kind_that_comes_later_is_counted(t: Context) -> Result<()> {
    let widgets = Widgets::new(&t);
    count_widgets(&t, &widgets).await?;
    widgets.undefine(&t).await
}

async fn failing_discovery_stops_no_count(t: Context) -> Result<()> {
    let (widgets, group) = (Widgets::new(&t), add_broken_api(&t).await?);
    let counted = async {
        count(&t, "broken", json!({}), json!({"pods": "0", format!("count/things.{group}"): null})).await?;
        count_widgets(&t, &widgets).await
    };
    let counted = counted.await;
    remove_api(&t, &group).await?;
    counted?;
    widgets.undefine(&t).await
}
