//! Slot labels under attack, on every kind that may bear one, while shards change hands.

use std::collections::BTreeSet;

use futures::future::try_join_all;
use shoal_sharding::Slot;
use shoal_testbed::{MemberSpec, Objects, harness::prelude::*};

use crate::{
    labels::{labelled, slot_label},
    rig::{Rig, options},
};

pub fn tests() -> Vec<Test> {
    tests![
        #[alone]
        #[long]
        no_label_fault_makes_or_ends_a_pod_or_an_attachment,
        #[alone]
        objects_restored_under_another_name_settle,
    ]
}

/// The kinds that are watched by their labels.
const FILTERED: [&str; 4] = ["pods", "replicasets", "controllerrevisions", "jobs"];
const OTHERS: [&str; 7] =
    ["replicationcontrollers", "deployments", "statefulsets", "daemonsets", "cronjobs", "endpoints", "endpointslices"];
const PODS: usize = 7;

/// One workload of each kind, a Service, an attached volume, and a pod that is terminating.
async fn populate(t: &Context) -> Result<()> {
    let (node, volume, size) = (t.add_node("a").await?, t.unique("disk"), json!({"storage": "1Gi"}));
    let managed =
        json!({"metadata": {"annotations": {"volumes.kubernetes.io/controller-managed-attach-detach": "true"}}});
    t.patch("node", &node, managed).await?;
    let csi = json!({"driver": "disks.example.com", "volumeHandle": volume});
    let spec = json!({"accessModes": ["ReadWriteOnce"], "capacity": size, "csi": csi});
    t.create(json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": volume}, "spec": spec}))
        .await?;
    let claim = json!({"volumeName": volume, "accessModes": ["ReadWriteOnce"], "resources": {"requests": size}});

    let pinned = json!({"spec": {"nodeName": node}});
    let once = |name| fixtures::template(name).with(json!({"spec": {"restartPolicy": "Never"}}));
    let named = |kind: &str, name: &str, spec| json!({"apiVersion": "batch/v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
    let lingering = json!({"metadata": {"annotations": {BEHAVIOR_ANNOTATION: "linger"}}});
    for object in [
        fixtures::service("web"),
        fixtures::deployment("web", 1),
        fixtures::replica_set("slow", 1).with(json!({"spec": {"template": lingering}})),
        fixtures::deployment("old", 1)
            .with(json!({"apiVersion": "v1", "kind": "ReplicationController", "spec": {"selector": null}})),
        fixtures::deployment("db", 1).with(json!({"kind": "StatefulSet", "spec": {
            "template": pinned,
            "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": claim}],
        }})),
        fixtures::deployment("agent", 0)
            .with(json!({"kind": "DaemonSet", "spec": {"replicas": null, "template": pinned}})),
        named("Job", "task", json!({"template": once("task")})),
        named(
            "CronJob",
            "yearly",
            json!({"schedule": "@yearly", "suspend": true, "jobTemplate": {"spec": {"template": once("yearly")}}}),
        ),
    ] {
        t.create(object).await?;
    }
    let slow = t.wait_count("pods", "app=slow", 1).await?;
    t.wait_for("pod", slow[0].name(), |pod| pod["status"]["phase"] == "Running").await?;
    t.delete("pod", slow[0].name()).await?;
    eventually("everything runs", || async {
        let pods = t.list("pods", "").await?;
        ensure!(
            pods.len() == PODS && pods.iter().all(|pod| pod["status"]["phase"] == "Running"),
            "{} pods",
            pods.len()
        );
        ensure!(
            t.list("volumeattachments", "").await?.iter().any(|it| it["spec"]["nodeName"] == node),
            "no attachment"
        );
        Ok(())
    })
    .await?;
    t.wait_rolled_out("web").await.map(drop)
}

async fn wait_labels_right(namespace: &Objects) -> Result<()> {
    let home = Slot::home(namespace.namespace()).to_string();
    eventually("no label hides an object", || async {
        for kind in FILTERED {
            let objects = namespace.list(kind, "").await?;
            let mut slots = objects.iter().filter_map(slot_label).filter(|label| Slot::from_label(label).is_some());
            ensure!(slots.all(|slot| slot == home), "{kind}");
        }
        Ok(())
    })
    .await
}

async fn no_label_fault_makes_or_ends_a_pod_or_an_attachment(t: Context) -> Result<()> {
    let rig = Rig::start(&t, options(&t, 1, 3)).await?;
    populate(&t).await?;
    let mut objects = Vec::new();
    for kind in FILTERED.into_iter().chain(OTHERS) {
        let listed = t.list(kind, "").await?;
        ensure!(!listed.is_empty(), "there are no {kind}");
        objects.extend(listed.iter().map(|object| (kind, object.name().to_owned())));
    }
    let mark = t.cluster().audit()?.mark()?;

    // Most of the slots that it names are some other worker's, whoever has the namespace just then.
    let gitops = async {
        for round in 0_u32.. {
            let label = match round % 6 {
                0 => Value::Null,
                3 => json!("nonsense"),
                _ => json!((round * 37 % 256).to_string()),
            };
            for (kind, name) in &objects {
                t.patch(kind, name, labelled(label.clone())).await?;
            }
            tokio::time::sleep(Duration::from_millis(700)).await;
        }
        anyhow::Ok(())
    };
    let handoffs = async {
        tokio::time::sleep(Duration::from_secs(5)).await;
        for round in 0..3 {
            let owner = rig.locate(t.namespace()).await?.worker;
            if round == 1 {
                rig.kill(&owner).await?;
                rig.wait_settled().await?;
                rig.add(MemberSpec::worker(owner))?;
            } else {
                rig.cli().run(&format!("drain {owner}")).await?;
                tokio::time::sleep(Duration::from_secs(2)).await;
                rig.cli().run(&format!("undrain {owner}")).await?;
            }
            rig.wait_all_serving().await?;
        }
        anyhow::Ok(())
    };
    tokio::select! {
        result = gitops => result?,
        result = handoffs => result?,
    }

    wait_labels_right(&t).await?;
    let harm = t.cluster().audit()?.events_since(mark, |event| {
        let is_ours = event.namespace == t.namespace() || event.uri.contains("/volumeattachments");
        // The leader probes the fence with a dry run, which stores nothing.
        let matters = event.resource != "events" && !event.is_question();
        is_ours
            && matters
            && event.is_from_manager()
            && event.succeeded()
            && ["create", "delete"].contains(&event.verb.as_str())
    })?;
    ensure!(harm.is_empty(), "{harm:#?}");
    t.wait_count("endpointslices", "kubernetes.io/service-name=web", 1).await?;
    t.kubectl(&format!("annotate pods --selector=app=slow {BEHAVIOR_ANNOTATION}-")).await?;
    t.wait_count("pods", "app=slow", 1).await?;
    rig.finish()
}

async fn objects_restored_under_another_name_settle(t: Context) -> Result<()> {
    let rig = Rig::start(&t, options(&t, 1, 2)).await?;
    t.create(fixtures::service("web")).await?;
    t.create(fixtures::deployment("web", 2)).await?;
    t.create(fixtures::deployment("db", 2).with(json!({"kind": "StatefulSet"}))).await?;
    t.wait_rolled_out("web").await?;
    t.wait_for("statefulset", "db", |set| set["status"]["readyReplicas"] == 2).await?;
    wait_labels_right(&t).await?;

    let owners = rig.owners().await?;
    let worker = |namespace: &str| &owners[&Slot::home(namespace).into()];
    let suffix = (0..50).map(|n| n.to_string()).find(|suffix| worker(&t.unique(suffix)) != worker(t.namespace()));
    let copy = t.add_namespace(&suffix.context("one worker has every namespace")?).await?;
    copy.wait_for("serviceaccount", "default", |_| true).await?;
    // As Velero does it: dependents first, and with no owner references.
    for kind in ["pods", "controllerrevisions", "replicasets", "deployments", "statefulsets", "endpoints", "services"] {
        let blank = json!({
            "metadata": {"namespace": null, "uid": null, "resourceVersion": null, "ownerReferences": null, "managedFields": null},
            "status": null,
        });
        let unallocated =
            if kind == "services" { json!({"spec": {"clusterIP": null, "clusterIPs": null}}) } else { json!({}) };
        let objects =
            t.list(kind, "").await?.into_iter().map(|object| object.with(blank.clone()).with(unallocated.clone()));
        try_join_all(objects.map(|object| copy.create(object))).await?;
    }

    copy.wait_rolled_out("web").await?;
    copy.wait_for("statefulset", "db", |set| set["status"]["readyReplicas"] == 2).await?;
    wait_labels_right(&copy).await?;
    copy.wait_for("endpoints", "web", |it| it["subsets"][0]["addresses"].as_array().map(Vec::len) == Some(2)).await?;
    for kind in ["pods", "replicasets", "controllerrevisions"] {
        let names = async |namespace: &Objects| {
            let objects = namespace.list(kind, "").await?;
            let owned = objects.iter().filter(|object| object["metadata"]["ownerReferences"][0]["controller"] == true);
            anyhow::Ok(owned.map(|object| object.name().to_owned()).collect::<BTreeSet<_>>())
        };
        ensure!(names(&copy).await? == names(&t).await?, "{kind}");
    }
    rig.finish()
}
