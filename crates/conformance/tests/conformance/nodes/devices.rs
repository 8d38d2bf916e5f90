//! Eviction for the `NoExecute` taints of devices. Each test has a driver of its own, and plays the scheduler's part.

use std::time::Instant;

use shoal_testbed::harness::prelude::*;

use super::{expect_kept, is_deleted, toleration, wait_message};

const EVENT: &str = "DeviceTaintManagerEviction";

pub fn tests() -> Vec<Test> {
    tests![
        a_driver_s_taint_evicts_after_the_toleration,
        a_rule_taints_the_devices_that_it_selects,
        #[alone]
        a_rule_with_no_selector_taints_nothing,
        deleting_the_rule_calls_the_eviction_off,
    ]
}

fn driver(t: &Context) -> String {
    format!("{}.example.com", t.namespace())
}

fn object(version: &str, kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": format!("resource.k8s.io/{version}"), "kind": kind, "metadata": {"name": name}, "spec": spec})
}

fn taint() -> Value {
    json!({"key": "broken", "effect": "NoExecute"})
}

async fn publish(t: &Context, devices: Value) -> Result<Value> {
    let pool = json!({"name": "pool", "generation": 1, "resourceSliceCount": 1});
    let spec = json!({"driver": driver(t), "pool": pool, "allNodes": true, "devices": devices});
    t.create(object("v1", "ResourceSlice", t.namespace(), spec)).await
}

async fn create_rule(t: &Context, selector: Value) -> Result<Value> {
    let spec = json!({"deviceSelector": selector, "taint": taint()});
    t.create(object("v1alpha3", "DeviceTaintRule", t.namespace(), spec)).await
}

/// Starts a pod whose claim holds the device. It stays in view once it is deleted.
async fn run_pod(t: &Context, name: &str, device: &str, tolerations: &[Value]) -> Result<()> {
    let request = json!({"name": "gpu", "exactly": {"deviceClassName": "any", "tolerations": tolerations}});
    t.create(object("v1", "ResourceClaim", name, json!({"devices": {"requests": [request]}}))).await?;
    let metadata = json!({"annotations": {BEHAVIOR_ANNOTATION: "linger"}});
    let spec = json!({"resourceClaims": [{"name": "gpu", "resourceClaimName": name}]});
    let pod = t.create(fixtures::pod(name).with(json!({"metadata": metadata, "spec": spec}))).await?;
    let held =
        json!({"request": "gpu", "driver": driver(t), "pool": "pool", "device": device, "tolerations": tolerations});
    let user = json!({"resource": "pods", "name": name, "uid": pod.uid()});
    t.wait_for("pod", name, |pod| pod["status"]["phase"] == "Running").await?;
    let status = json!({"allocation": {"devices": {"results": [held]}}, "reservedFor": [user]});
    t.patch_status("resourceclaim", name, json!({"status": status})).await.map(drop)
}

async fn a_driver_s_taint_evicts_after_the_toleration(t: Context) -> Result<()> {
    publish(&t, json!([{"name": "bad"}, {"name": "good"}])).await?;
    run_pod(&t, "intolerant", "bad", &[]).await?;
    run_pod(&t, "brief", "bad", &[toleration("broken", Some(4))]).await?;
    run_pod(&t, "tolerant", "bad", &[toleration("broken", Some(1)), toleration("", None)]).await?;
    run_pod(&t, "bystander", "good", &[]).await?;
    let (devices, tainted) = (json!([{"name": "bad", "taints": [taint()]}, {"name": "good"}]), Instant::now());
    t.patch("resourceslice", t.namespace(), json!({"spec": {"devices": devices}})).await?;

    let pod = t.wait_for("pod", "intolerant", is_deleted).await?;
    let disruption = pod.condition("DisruptionTarget");
    ensure!(disruption["status"] == "True" && disruption["reason"] == "DeletionByDeviceTaintManager", "{disruption}");
    ensure!(disruption["message"] == "Device Taint manager: deleting due to NoExecute taint", "{disruption}");
    let event = wait_message(&t, "pod", "intolerant", EVENT, "Marking for deletion").await?;
    ensure!(event["source"]["component"] == "device-taint-eviction-controller", "{event}");
    t.wait_for("pod", "brief", is_deleted).await?;
    // Stock counts from the taint's date, which is cut to a whole second.
    ensure!(tainted.elapsed() >= Duration::from_secs(3), "evicted after {:?}", tainted.elapsed());
    expect_kept(&t, "tolerant", 1).await?;
    expect_kept(&t, "bystander", 0).await
}

async fn a_rule_taints_the_devices_that_it_selects(t: Context) -> Result<()> {
    let device = |name: &str, model: &str, memory: &str| json!({"name": name, "attributes": {"model": {"string": model}}, "capacity": {"memory": {"value": memory}}});
    let devices = [device("both", "old", "8Gi"), device("large", "old", "80Gi"), device("new", "new", "8Gi")];
    publish(&t, json!(devices)).await?;
    for name in ["both", "large", "new"] {
        run_pod(&t, name, name, &[]).await?;
    }
    let cel = |expression: &str| json!([{"cel": {"expression": expression.replace("DRIVER", &driver(&t))}}]);
    let old = cel("device.driver == 'DRIVER' && device.attributes['DRIVER'].model in ['older', 'old']");
    t.create(object("v1", "DeviceClass", t.namespace(), json!({"selectors": old}))).await?;
    let small = cel("device.capacity['DRIVER'].memory.isLessThan(quantity('10Gi'))");
    create_rule(&t, json!({"deviceClassName": t.namespace(), "selectors": small})).await?;

    t.wait_for("pod", "both", is_deleted).await?;
    expect_kept(&t, "large", 1).await?;
    expect_kept(&t, "new", 0).await
}

async fn deleting_the_rule_calls_the_eviction_off(t: Context) -> Result<()> {
    publish(&t, json!([{"name": "a"}])).await?;
    run_pod(&t, "spared", "a", &[toleration("broken", Some(3600))]).await?;
    run_pod(&t, "witness", "a", &[]).await?;
    create_rule(&t, json!({"driver": driver(&t), "pool": "pool", "device": "a"})).await?;
    t.wait_for("pod", "witness", is_deleted).await?;
    t.delete("devicetaintrule", t.namespace()).await?;
    wait_message(&t, "pod", "spared", EVENT, "Cancelling deletion").await?;
    expect_kept(&t, "spared", 1).await
}

/// The API says so. Stock 1.34 applies such a rule to every device.
async fn a_rule_with_no_selector_taints_nothing(t: Context) -> Result<()> {
    publish(&t, json!([{"name": "a"}])).await?;
    run_pod(&t, "user", "a", &[]).await?;
    create_rule(&t, Value::Null).await?;
    let outcome = match t.is_stock() {
        true => t.wait_for("pod", "user", is_deleted).await.map(drop),
        false => expect_kept(&t, "user", 3).await,
    };
    t.delete("devicetaintrule", t.namespace()).await.and(outcome)
}
