//! No volume is released, lost, detached, attached twice or left unprotected because a watch is behind.

use shoal_testbed::{Fault, Identity, Injection, MemberSpec, Objects, Proxy, Requests, harness::prelude::*};

use crate::rig::{self, Rig};

pub fn tests() -> Vec<Test> {
    tests![
        #[alone]
        #[long]
        a_lagging_watch_costs_no_pod_its_volume,
        #[alone]
        #[long]
        no_late_write_or_lagging_watch_attaches_a_disk_twice,
        #[alone]
        a_disk_with_one_volume_is_attached_while_events_are_refused,
    ]
}

const CONTROLLERS: &str = "--controllers=persistentvolume-binder,attachdetach,pvc-protection,serviceaccount";

async fn stall(proxy: &Proxy, resource: &str) -> Result<Injection> {
    eventually(&format!("the watch of {resource} is stalled"), || async {
        let stall = proxy.stall_watches(Requests::to("watch", resource));
        Some(stall).filter(|stall| stall.hits() > 0).context("none is open")
    })
    .await
}

/// Creates a bound claim, a volume from `source`, a node, and a pod there. Returns the node's name.
async fn run_pod(t: &Context, namespace: &Objects, name: &str, source: Value) -> Result<String> {
    let (volume, node) = (t.unique(name), t.add_node(name).await?);
    let size = json!({"storage": "1Gi"});
    let claim = json!({
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": name},
        "spec": {"volumeName": volume, "accessModes": ["ReadWriteOnce"], "resources": {"requests": size}},
    });
    let reference =
        json!({"namespace": namespace.namespace(), "name": name, "uid": namespace.create(claim).await?.uid()});
    let spec = json!({"claimRef": reference, "accessModes": ["ReadWriteOnce"], "capacity": size}).with(source);
    t.create(json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": volume}, "spec": spec}))
        .await?;
    namespace
        .patch("pvc", name, json!({"metadata": {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}}}))
        .await?;
    let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": name}}]);
    namespace.create(fixtures::pod(name).with(json!({"spec": {"nodeName": node, "volumes": volumes}}))).await?;
    Ok(node)
}

/// The same with the node's entry for the volume, as another manager would leave them.
async fn plant(t: &Context, name: &str) -> Result<String> {
    let node = run_pod(t, t, name, json!({"fc": {"wwids": [name]}})).await?;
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

/// Runs a pod that wants the test's one CSI disk, on a node that leaves attaching to the manager.
async fn want_disk(t: &Context, namespace: &Objects, name: &str) -> Result<String> {
    namespace.wait_for("serviceaccount", "default", |_| true).await?;
    let node = run_pod(t, namespace, name, json!({"csi": {"driver": t.namespace(), "volumeHandle": "disk"}})).await?;
    let managed = json!({"volumes.kubernetes.io/controller-managed-attach-detach": "true"});
    t.patch("node", &node, json!({"metadata": {"annotations": managed}})).await?;
    Ok(node)
}

/// The attachments of that disk, if they are on just these nodes.
async fn attached_to(t: &Context, nodes: &[&str]) -> Result<Vec<Value>> {
    let mut attachments = t.list("volumeattachments", "").await?;
    attachments.retain(|attachment| attachment["spec"]["attacher"] == t.namespace());
    let found: Vec<_> = attachments.iter().filter_map(|attachment| attachment["spec"]["nodeName"].as_str()).collect();
    ensure!(found == nodes, "it is on {found:?}");
    Ok(attachments)
}

async fn no_late_write_or_lagging_watch_attaches_a_disk_twice(t: Context) -> Result<()> {
    let mut options = rig::options(&t, 1, 0);
    options.worker_args.push(CONTROLLERS.into());
    let (rig, proxy) = (Rig::spawn(&t, options).await?, Proxy::start(t.cluster(), &Identity::member("proxied")).await?);
    for name in ["one", "two"] {
        rig.add(MemberSpec { kubeconfig: Some(proxy.kubeconfig().into()), ..MemberSpec::worker(name) })?;
    }
    rig.wait_all_serving().await?;
    let (worker, mut tried) = (rig.locate(t.namespace()).await?.worker, 0);
    while rig.locate(&t.unique(&tried.to_string())).await?.worker == worker {
        tried += 1;
    }
    let elsewhere = t.add_namespace(&tried.to_string()).await?;
    ensure!(rig.locate(elsewhere.namespace()).await?.worker != worker);

    // The first worker acts before the second volume exists, and neither hears of the other's attachment.
    let lag = (
        proxy.inject(Requests::to("watch", "volumeattachments"), Fault::Stall),
        stall(&proxy, "volumeattachments").await?,
    );
    let late = proxy.inject_first(1, Requests::to("create", "volumeattachments"), Fault::Hold);
    let first = want_disk(&t, &t, "first").await?;
    late.wait_hits(1).await?;
    let second = want_disk(&t, &elsewhere, "second").await?;
    consistently(Duration::from_secs(2), "the first attach is under way", || attached_to(&t, &[])).await?;
    late.lift();
    let on_first = [first.as_str()];
    let attachment = eventually("it lands", || attached_to(&t, &on_first)).await?.remove(0);

    t.patch("volumeattachment", attachment.name(), json!({"metadata": {"finalizers": ["example.com/attacher"]}}))
        .await?;
    t.delete("pod", "first").await?;
    t.wait_for("volumeattachment", attachment.name(), |it| it["metadata"]["deletionTimestamp"].is_string()).await?;
    consistently(Duration::from_secs(3), "the attachment is leaving", || attached_to(&t, &on_first)).await?;
    t.patch("volumeattachment", attachment.name(), json!({"metadata": {"finalizers": null}})).await?;
    drop(lag);
    let on_second = [second.as_str()];
    eventually("the disk moves", || attached_to(&t, &on_second)).await?;
    rig.finish()
}

async fn a_disk_with_one_volume_is_attached_while_events_are_refused(t: Context) -> Result<()> {
    let (rig, proxy) = Rig::behind_proxy(&t, &[CONTROLLERS]).await?;
    let refusal = proxy.inject(Requests::writes().resource("events"), Fault::Status(403));
    let node = want_disk(&t, &t, "web").await?;
    let nodes = [node.as_str()];
    eventually("the disk is attached", || attached_to(&t, &nodes)).await?;
    ensure!(refusal.hits() > 0);
    rig.finish()
}
