//! Slot labels are only an index: whatever is done to them changes no outcome.

use shoal_sharding::{Shard, Slot};
use shoal_testbed::{Fault, MemberSpec, Requests, harness::prelude::*};

use crate::rig::{Rig, options};

pub fn tests() -> Vec<Test> {
    tests![
        #[alone]
        #[long]
        only_what_the_fleet_creates_is_labelled,
        #[alone]
        wrong_labels_go_with_no_pod_replaced,
        #[alone]
        a_stray_that_no_other_worker_removes_is_not_replaced,
        #[alone]
        labels_can_be_turned_off,
        #[alone]
        a_label_that_is_put_back_in_a_selector_stays,
    ]
}

pub const SLOT_LABEL: &str = "shoal.dev/slot";
const LABELLED: [&str; 2] = ["replicasets", "pods"];
const NETWORK: [&str; 2] = ["endpoints", "endpointslices"];

pub fn slot_label(object: &Value) -> Option<&str> {
    object["metadata"]["labels"][SLOT_LABEL].as_str()
}

pub fn labelled(value: Value) -> Value {
    json!({"metadata": {"labels": {SLOT_LABEL: value}}})
}

/// A slot that the worker of the test's namespace does not hold.
async fn foreign_slot(t: &Context, rig: &Rig) -> Result<Shard> {
    let owners = rig.owners().await?;
    let home = &owners[&Slot::home(t.namespace()).into()];
    Slot::all().map(Shard::from).find(|slot| owners[slot] != *home).context("one worker holds every slot")
}

async fn deploy(t: &Context) -> Result<()> {
    t.create(fixtures::deployment("web", 2)).await?;
    t.create(fixtures::service("web")).await?;
    t.wait_for("endpoints", "web", |_| true).await?;
    t.wait_count("endpointslices", "app=web", 1).await?;
    t.wait_rolled_out("web").await.map(drop)
}

async fn only_what_the_fleet_creates_is_labelled(t: Context) -> Result<()> {
    let rig = Rig::start(&t, options(&t, 1, 2)).await?;
    t.create(fixtures::pod("bare")).await?;
    t.create(fixtures::replica_set("users", 0)).await?;
    deploy(&t).await?;

    let home = format!("{SLOT_LABEL}={}", Slot::home(t.namespace()));
    for (kind, count) in LABELLED.into_iter().zip([1, 2]) {
        ensure!(t.list(kind, &format!("app=web,{home}")).await?.len() == count, "{kind}");
    }
    for kind in NETWORK {
        ensure!(t.list(kind, SLOT_LABEL).await?.is_empty(), "{kind}");
    }
    // As an operator does that owns all of its workload's labels.
    t.kubectl(&format!("label replicasets,pods --all {SLOT_LABEL}-")).await?;
    consistently(Duration::from_secs(6), "nothing is labelled afterwards", || async {
        let labelled = t.kubectl(&format!("get all --output=name --selector={SLOT_LABEL}")).await?;
        ensure!(labelled.is_empty(), "{labelled}");
        Ok(())
    })
    .await?;
    rig.finish()
}

async fn wrong_labels_go_with_no_pod_replaced(t: Context) -> Result<()> {
    let rig = Rig::start(&t, options(&t, 1, 2)).await?;
    deploy(&t).await?;
    let foreign = json!(foreign_slot(&t, &rig).await?);
    t.patch("deployment", "web", labelled(foreign.clone())).await?;
    for kind in LABELLED.into_iter().chain(NETWORK) {
        for object in t.list(kind, "app=web").await? {
            t.patch(kind, object.name(), labelled(foreign.clone())).await?;
        }
        t.wait_count(kind, SLOT_LABEL, 0).await?;
    }
    t.wait_event("pod", t.list("pods", "").await?[0].name(), "WrongSlotLabel").await?;

    // No watch of Deployments heeds the label, so it stays, and does no harm.
    t.patch("deployment", "web", json!({"spec": {"replicas": 3}})).await?;
    ensure!(slot_label(&t.wait_rolled_out("web").await?) == foreign.as_str());
    for (kind, created) in LABELLED.into_iter().chain(NETWORK).zip([1, 3, 1, 1]) {
        ensure!((t.count_writes("create", kind)?, t.count_writes("delete", kind)?) == (created, 0), "{kind}");
    }
    rig.finish()
}

async fn a_stray_that_no_other_worker_removes_is_not_replaced(t: Context) -> Result<()> {
    let (rig, proxy) = Rig::behind_proxy(&t, &[]).await?;
    rig.add(MemberSpec { kubeconfig: Some(proxy.kubeconfig().into()), ..MemberSpec::worker("second") })?;
    rig.wait_all_serving().await?;
    t.create(fixtures::replica_set("web", 2)).await?;
    let pods = t.wait_count("pods", "app=web", 2).await?;

    let _stuck = proxy.inject(Requests::to("patch", "pods"), Fault::Status(403));
    t.patch("pod", pods[0].name(), labelled(json!(foreign_slot(&t, &rig).await?))).await?;
    let grow_to = async |replicas: usize| {
        t.patch("replicaset", "web", json!({"spec": {"replicas": replicas}})).await?;
        t.wait_for("replicaset", "web", |set| set["status"]["readyReplicas"] == replicas).await?;
        ensure!(t.count_writes("create", "pods")? == replicas);
        Ok(())
    };
    // The watch says that the pod is deleted.
    grow_to(3).await?;

    // A list does not show the pod.
    let lists = || proxy.seen(Requests::to("list", "pods").namespace("")).len();
    let (before, expired) = (lists(), proxy.inject(Requests::to("watch", "pods"), Fault::Status(410)));
    proxy.drop_watches(Requests::to("watch", "pods"));
    eventually("the workers list again", || async {
        ensure!(lists() >= before + 4);
        Ok(())
    })
    .await?;
    expired.lift();
    grow_to(4).await?;

    // Nor does any watch of its owner show the pod's end.
    t.nodes().fail_pod(t.namespace(), pods[0].name(), 1).await?;
    t.wait_count("pods", "app=web", 5).await?;
    rig.finish()
}

async fn labels_can_be_turned_off(t: Context) -> Result<()> {
    let mut options = options(&t, 1, 2);
    options.worker_args.push("--label-objects=false".into());
    let rig = Rig::start(&t, options).await?;
    deploy(&t).await?;
    for kind in LABELLED {
        ensure!(t.list(kind, SLOT_LABEL).await?.is_empty(), "{kind}");
    }
    rig.finish()
}

async fn a_label_that_is_put_back_in_a_selector_stays(t: Context) -> Result<()> {
    let rig = Rig::start(&t, options(&t, 1, 1)).await?;
    let by_slot = json!({"spec": {"selector": {SLOT_LABEL: "7"}}});
    t.create(fixtures::service("web").with(by_slot.clone())).await?;
    t.wait_for("service", "web", |service| service["spec"]["selector"] == json!({"app": "web"})).await?;
    t.patch("service", "web", by_slot).await?;
    consistently(Duration::from_secs(1), "the fleet does not fight over it", || async {
        ensure!(t.get("service", "web").await?["spec"]["selector"][SLOT_LABEL] == "7");
        Ok(())
    })
    .await?;
    rig.finish()
}
