//! No volume is released, lost, detached or left unprotected because a watch is behind.

use shoal_testbed::{Injection, Proxy, Requests, harness::prelude::*};

use crate::rig::Rig;

pub fn tests() -> Vec<Test> {
    tests![
        #[alone]
        a_lagging_watch_costs_no_pod_its_volume
    ]
}

const CONTROLLERS: &str = "--controllers=persistentvolume-binder,attachdetach,pvc-protection";

async fn stall(proxy: &Proxy, resource: &str) -> Result<Injection> {
    eventually(&format!("the watch of {resource} is stalled"), || async {
        let stall = proxy.stall_watches(Requests::to("watch", resource));
        Some(stall).filter(|stall| stall.hits() > 0).context("none is open")
    })
    .await
}

/// Creates a bound claim and volume, a pod, and its node's entry for the volume, as another manager would leave them.
async fn plant(t: &Context, name: &str) -> Result<String> {
    let (volume, node) = (t.unique(name), t.add_node(name).await?);
    let size = json!({"storage": "1Gi"});
    let claim = json!({
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": name},
        "spec": {"volumeName": volume, "accessModes": ["ReadWriteOnce"], "resources": {"requests": size}},
    });
    let reference = json!({"namespace": t.namespace(), "name": name, "uid": t.create(claim).await?.uid()});
    let spec =
        json!({"claimRef": reference, "accessModes": ["ReadWriteOnce"], "capacity": size, "fc": {"wwids": [name]}});
    t.create(json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": volume}, "spec": spec}))
        .await?;
    t.patch("pvc", name, json!({"metadata": {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}}})).await?;
    let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": name}}]);
    t.create(fixtures::pod(name).with(json!({"spec": {"nodeName": node, "volumes": volumes}}))).await?;
    let entry = json!({"name": format!("kubernetes.io/fc/[{name}]"), "devicePath": ""});
    t.patch_status("node", &node, json!({"status": {"volumesAttached": [entry]}})).await?;
    Ok(node)
}

async fn a_lagging_watch_costs_no_pod_its_volume(t: Context) -> Result<()> {
    let (rig, proxy) = Rig::behind_proxy(&t, &[CONTROLLERS]).await?;
    let is_listed = |node: &Value| node["status"]["volumesAttached"][0].is_object();
    for resource in ["pods", "persistentvolumeclaims", "persistentvolumes"] {
        let lag = stall(&proxy, resource).await?;
        let node = plant(&t, resource).await?;
        t.delete("pvc", resource).await?;
        consistently(Duration::from_secs(2), &format!("the watch of {resource} is behind"), || async {
            ensure!(is_listed(&t.get("node", &node).await?), "the volume is detached");
            ensure!(t.get("pv", &t.unique(resource)).await?["status"]["phase"] != "Released");
            t.get("pvc", resource).await
        })
        .await?;
        ensure!(t.get("pvc", resource).await?["status"]["phase"] != "Lost");

        lag.lift();
        t.wait_for("pvc", resource, |claim| claim["status"]["phase"] == "Bound").await?;
        t.delete("pod", resource).await?;
        t.wait_for("node", &node, |node| !is_listed(node)).await?;
        t.wait_for("pv", &t.unique(resource), |volume| volume["status"]["phase"] == "Released").await?;
    }
    rig.finish()
}
