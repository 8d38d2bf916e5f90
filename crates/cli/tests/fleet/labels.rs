//! Slot labels are only an index: whatever is done to them changes no outcome.

use shoal_sharding::{Shard, Slot};
use shoal_testbed::{Fault, MemberSpec, Requests, Rewriter, harness::prelude::*};

use crate::rig::{Rig, options};

pub fn tests() -> Vec<Test> {
    tests![
        #[alone]
        labels_are_stamped_and_repaired_with_no_pod_replaced,
        #[alone]
        a_stray_that_no_other_worker_removes_is_not_replaced,
        #[alone]
        labels_can_be_turned_off,
        #[alone]
        an_object_whose_spec_admission_would_rewrite_is_not_stamped,
    ]
}

pub const SLOT_LABEL: &str = "shoal.dev/slot";
const STAMPED: [&str; 5] = ["deployments", "replicasets", "pods", "endpoints", "endpointslices"];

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

async fn wait_stamped(t: &Context) -> Result<()> {
    let home = Slot::home(t.namespace()).to_string();
    eventually("every object bears its slot", || async {
        for kind in STAMPED {
            let objects = t.list(kind, "app=web").await?;
            ensure!(!objects.is_empty() && objects.iter().all(|object| slot_label(object) == Some(&home)), "{kind}");
        }
        Ok(())
    })
    .await
}

async fn deploy(t: &Context) -> Result<()> {
    t.create(fixtures::deployment("web", 2)).await?;
    t.create(fixtures::service("web")).await?;
    t.wait_rolled_out("web").await.map(drop)
}

async fn labels_are_stamped_and_repaired_with_no_pod_replaced(t: Context) -> Result<()> {
    let rig = Rig::start(&t, options(&t, 1, 2)).await?;
    deploy(&t).await?;
    wait_stamped(&t).await?;
    ensure!(t.count_writes("patch", "pods")? == 0, "children are labelled as they are created");
    ensure!(slot_label(&t.get("service", "web").await?).is_none());
    ensure!(slot_label(&t.get("deployment", "web").await?["spec"]["template"]).is_none());

    let made_or_removed = || {
        let writes = t.manager_writes()?.into_iter().filter(|write| STAMPED.contains(&write.resource.as_str()));
        anyhow::Ok(writes.filter(|write| write.verb == "create" || write.verb == "delete").count())
    };
    let before = made_or_removed()?;
    for damage in [json!(foreign_slot(&t, &rig).await?), json!("nonsense"), Value::Null] {
        for kind in STAMPED {
            for object in t.list(kind, "app=web").await? {
                t.patch(kind, object.name(), labelled(damage.clone())).await?;
            }
        }
        wait_stamped(&t).await?;
        ensure!(made_or_removed()? == before, "after setting the labels to {damage}");
    }
    t.wait_event("deployment", "web", "WrongSlotLabel").await?;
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
    t.wait_count("endpointslices", "app=web", 1).await?;
    // Longer than a stamp waits.
    consistently(Duration::from_secs(6), "nothing is labelled", || async {
        for kind in STAMPED {
            ensure!(t.list(kind, SLOT_LABEL).await?.is_empty(), "{kind}");
        }
        Ok(())
    })
    .await?;
    rig.finish()
}

async fn an_object_whose_spec_admission_would_rewrite_is_not_stamped(t: Context) -> Result<()> {
    t.create(fixtures::deployment("web", 1)).await?;
    t.create(fixtures::replica_set("later", 0)).await?;
    let mirror = json!([{"op": "add", "path": "/spec/template/spec/containers/0/image", "value": "mirror"}]);
    let rule = Rewriter::install(t.cluster(), t.namespace(), "deployments", mirror).await?;
    let rig = Rig::start(&t, options(&t, 1, 1)).await?;

    t.wait_for("replicaset", "later", |set| slot_label(set).is_some()).await?;
    eventually("the stamp has been tried", || async {
        ensure!(t.count_writes("patch", "deployments")? > 0);
        Ok(())
    })
    .await?;
    let deployment = t.wait_rolled_out("web").await?;
    ensure!(deployment["metadata"]["generation"] == 1 && slot_label(&deployment).is_none(), "{deployment}");
    rule.remove().await?;
    rig.finish()
}
