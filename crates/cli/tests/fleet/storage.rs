//! No volume is released, lost, detached, attached twice or left unprotected because a watch is behind.

use shoal_testbed::{
    Fault, Identity, Injection, MemberSpec, Objects, Proxy, Requests, eventually_within, harness::prelude::*,
};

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
        #[long]
        no_disk_is_attached_twice_while_the_first_worker_cannot_store_events,
        #[alone]
        #[long]
        no_disk_is_attached_twice_while_the_second_worker_cannot_store_events,
        #[alone]
        #[long]
        no_disk_is_attached_twice_while_no_worker_can_store_events,
        #[alone]
        #[slow]
        no_disk_is_attached_twice_while_the_second_worker_cannot_read_events,
        #[alone]
        disks_are_attached_while_events_are_refused,
        #[alone]
        #[long]
        a_wait_behind_a_write_that_hangs_is_no_stall,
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
    manage(t, &node).await?;
    Ok(node)
}

async fn manage(t: &Context, node: &str) -> Result<()> {
    let managed = json!({"volumes.kubernetes.io/controller-managed-attach-detach": "true"});
    t.patch("node", node, json!({"metadata": {"annotations": managed}})).await.map(drop)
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
    contend(&t, [None, None]).await
}

fn event_writes() -> Option<Requests> {
    Some(Requests::writes().resource("events"))
}

async fn no_disk_is_attached_twice_while_the_first_worker_cannot_store_events(t: Context) -> Result<()> {
    contend(&t, [event_writes(), None]).await
}

async fn no_disk_is_attached_twice_while_the_second_worker_cannot_store_events(t: Context) -> Result<()> {
    contend(&t, [None, event_writes()]).await
}

async fn no_disk_is_attached_twice_while_no_worker_can_store_events(t: Context) -> Result<()> {
    contend(&t, [event_writes(), event_writes()]).await
}

async fn no_disk_is_attached_twice_while_the_second_worker_cannot_read_events(t: Context) -> Result<()> {
    contend(&t, [None, Some(Requests::all().resource("events"))]).await
}

/// Two workers want one disk, one after the other. Each has these requests refused.
async fn contend(t: &Context, refused: [Option<Requests>; 2]) -> Result<()> {
    let mut options = rig::options(t, 1, 0);
    options.worker_args.push(CONTROLLERS.into());
    let (rig, mut proxies) = (Rig::spawn(t, options).await?, Vec::new());
    for name in ["one", "two"] {
        let proxy = Proxy::start(t.cluster(), &Identity::member(name)).await?;
        rig.add(MemberSpec::worker(name).behind(&proxy))?;
        proxies.push(proxy);
    }
    rig.wait_all_serving().await?;
    let (worker, mut tried) = (rig.locate(t.namespace()).await?.worker, 0);
    while rig.locate(&t.unique(&tried.to_string())).await?.worker == worker {
        tried += 1;
    }
    let elsewhere = t.add_namespace(&tried.to_string()).await?;
    ensure!(rig.locate(elsewhere.namespace()).await?.worker != worker);

    if worker == "two" {
        proxies.reverse();
    }

    // The first worker acts before the second volume exists, and neither hears of the other's attachment.
    let (mut lag, mut refusals) = (Vec::new(), Vec::new());
    // A marker is an attachment too.
    let creates = if refused[0].is_some() { 2 } else { 1 };
    for (proxy, refused) in proxies.iter().zip(refused) {
        lag.push(proxy.inject(Requests::to("watch", "volumeattachments"), Fault::Stall));
        lag.push(stall(proxy, "volumeattachments").await?);
        refusals.extend(refused.map(|requests| proxy.inject(requests, Fault::Status(403))));
    }
    let late = proxies[0].inject_nth(creates, Requests::to("create", "volumeattachments"), Fault::Hold);
    let first = want_disk(t, t, "first").await?;
    late.wait_hits(1).await?;
    let second = want_disk(t, &elsewhere, "second").await?;
    consistently(Duration::from_secs(2), "the first attach is under way", || attached_to(t, &[])).await?;
    late.lift();
    let on_first = [first.as_str()];
    let attachment = eventually("it lands", || attached_to(t, &on_first)).await?.remove(0);

    t.patch("volumeattachment", attachment.name(), json!({"metadata": {"finalizers": ["example.com/attacher"]}}))
        .await?;
    t.delete("pod", "first").await?;
    t.wait_for("volumeattachment", attachment.name(), |it| it["metadata"]["deletionTimestamp"].is_string()).await?;
    consistently(Duration::from_secs(3), "the attachment is leaving", || attached_to(t, &on_first)).await?;
    t.patch("volumeattachment", attachment.name(), json!({"metadata": {"finalizers": null}})).await?;
    drop(lag);
    let on_second = [second.as_str()];
    // A worker that cannot read Events waits for 90 s.
    eventually_within(Duration::from_secs(120), "the disk moves", || attached_to(t, &on_second)).await?;
    ensure!(refusals.iter().all(|refusal| refusal.hits() > 0));
    rig.finish()
}

async fn disks_are_attached_while_events_are_refused(t: Context) -> Result<()> {
    let (rig, proxy) = Rig::behind_proxy(&t, &[CONTROLLERS]).await?;
    let refusal = proxy.inject(Requests::all().resource("events"), Fault::Status(403));
    let node = want_disk(&t, &t, "web").await?;
    let nodes = [node.as_str()];
    eventually("a disk with one volume needs no Event to be read", || attached_to(&t, &nodes)).await?;
    refusal.lift();

    let _refusal = proxy.inject(Requests::writes().resource("events"), Fault::Status(403));
    let volumes = json!([{"name": "data", "awsElasticBlockStore": {"volumeID": "vol-1"}}]);
    t.create(fixtures::pod("inline").with(json!({"spec": {"nodeName": node, "volumes": volumes}}))).await?;
    eventually("an inline disk is attached", || async {
        let attachments = t.list("volumeattachments", "").await?;
        ensure!(
            attachments.iter().any(|it| it["spec"]["nodeName"] == node && it["spec"]["attacher"] == "ebs.csi.aws.com")
        );
        Ok(())
    })
    .await?;

    // One marker goes with its attachment, and the other with time.
    let markers = async || {
        let mut markers = t.list("volumeattachments", "shoal.dev/reservation").await?;
        markers.retain(|marker| marker["metadata"]["annotations"]["shoal.dev/node"] == node);
        anyhow::Ok(markers)
    };
    ensure!(markers().await?.len() == 2);
    t.delete("pod", "web").await?;
    let left =
        eventually("one is released", || async { <[Value; 1]>::try_from(markers().await?).ok().context("it is not") });
    let ([left], long_ago) = (left.await?, json!({"shoal.dev/since": "2020-01-01T00:00:00Z"}));
    t.patch("volumeattachment", left.name(), json!({"metadata": {"annotations": long_ago}})).await?;
    t.wait_gone("volumeattachment", left.name()).await?;
    rig.finish()
}

/// Both controllers have a lock that one reconcile holds across a write.
async fn a_wait_behind_a_write_that_hangs_is_no_stall(t: Context) -> Result<()> {
    let (rig, proxy) = Rig::behind_proxy(&t, &[CONTROLLERS]).await?;
    let (node, size) = (t.add_node("node").await?, json!({"storage": "1Gi"}));
    manage(&t, &node).await?;
    t.wait_for("serviceaccount", "default", |_| true).await?;
    let common = json!({"storageClassName": t.namespace(), "accessModes": ["ReadWriteOnce"]});
    let spec = common.clone().with(json!({"capacity": size, "fc": {"wwids": ["free"]}}));
    let metadata = json!({"name": t.namespace()});
    t.create(json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec})).await?;
    t.wait_for("pv", t.namespace(), |volume| volume["status"]["phase"] == "Available").await?;

    let hangs =
        ["persistentvolumes", "nodes/status"].map(|it| proxy.inject(Requests::writes().resource(it), Fault::Hold));
    for name in ["a", "b"] {
        let (metadata, spec) = (json!({"name": name}), common.clone().with(json!({"resources": {"requests": size}})));
        t.create(json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}))
            .await?;
        let volumes = json!([{"name": "data", "fc": {"wwids": [name]}}]);
        t.create(fixtures::pod(name).with(json!({"spec": {"nodeName": node, "volumes": volumes}}))).await?;
    }
    for hang in &hangs {
        hang.wait_hits(1).await?;
    }
    consistently(crate::containment::faulty_worker::timers().stall() * 3 / 2, "nothing stalls", || async {
        let status = rig.json("status").await?;
        ensure!(status["stalled"] == json!([]), "{status}");
        Ok(())
    })
    .await?;
    drop(hangs);
    rig.finish()
}
