//! StatefulSets and DaemonSets whose namespace is spread over several workers.

use futures::future::try_join_all;
use shoal_sharding::{Class, Layout, Plan, Shard};
use shoal_testbed::harness::prelude::*;

use crate::rig::{self, Rig};

pub fn tests() -> Vec<Test> {
    tests![
        #[alone]
        sets_roll_and_are_adopted_in_a_split_namespace
    ]
}

const SETS: [&str; 6] = ["a", "b", "c", "d", "e", "f"];

/// A StatefulSet of two pods with claims, and a DaemonSet that keeps to `node`.
fn pair(name: &str, node: &str) -> [Value; 2] {
    let storage = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    let stateful = json!({"kind": "StatefulSet", "spec": {
        "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": storage}],
        "persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Delete"},
    }});
    let daemon = json!({"kind": "DaemonSet", "spec": {"replicas": null, "template": {"spec": {"nodeName": node}}}});
    [fixtures::deployment(name, 2).with(stateful), fixtures::deployment(&format!("{name}-agent"), 0).with(daemon)]
}

fn kind(set: &Value) -> &str {
    set["kind"].as_str().unwrap_or_default()
}

/// Waits until every set runs its template, and returns the UIDs of what they have made.
async fn rolled_out(t: &Context, sets: &[Value]) -> Result<Vec<String>> {
    for set in sets {
        let (fields, count) = match kind(set) {
            "StatefulSet" => (["readyReplicas", "updatedReplicas"], 2),
            _ => (["numberReady", "updatedNumberScheduled"], 1),
        };
        t.wait_for(kind(set), set.name(), |set| {
            set["status"]["observedGeneration"] == set["metadata"]["generation"]
                && fields.iter().all(|field| set["status"][field] == count)
        })
        .await?;
    }
    t.wait_count("pods", "", 3 * SETS.len()).await?;
    let made = try_join_all(["pods", "controllerrevisions", "pvc"].map(|kind| t.list(kind, ""))).await?;
    Ok(made.iter().flatten().map(|object| object.uid().to_owned()).collect())
}

async fn sets_roll_and_are_adopted_in_a_split_namespace(t: Context) -> Result<()> {
    let layout = Layout::splitting([t.namespace()]);
    rig::directory(&t).write_plan(&Plan::new(layout.clone()), None).await?;
    let rig = Rig::start(&t, rig::options(&t, 1, 3)).await?;
    let owners = rig.owners().await?;
    let worker = |set: &Value| &owners[&Shard::from(layout.workload_slot(Class::Workload, t.namespace(), set.name()))];

    let node = t.add_node("a").await?;
    let mut sets: Vec<_> = SETS.iter().flat_map(|name| pair(name, &node)).collect();
    ensure!(sets.iter().any(|set| worker(set) != worker(&sets[0])), "one worker has every set");
    try_join_all(sets.iter().map(|set| t.create(set.clone()))).await?;
    rolled_out(&t, &sets).await?;

    for set in &mut sets {
        set["spec"]["template"]["spec"]["containers"][0]["image"] = json!("app:2");
        t.patch(kind(set), set.name(), json!({"spec": {"template": set["spec"]["template"]}})).await?;
    }
    let made = rolled_out(&t, &sets).await?;
    ensure!(t.list("controllerrevisions", "").await?.len() == 2 * sets.len());
    ensure!(t.list("pvc", "").await?.len() == 2 * SETS.len());

    // Orphans pass to the home slot, and must be found from the slots of the new sets.
    try_join_all(sets.iter().map(|set| t.delete_cascading(kind(set), set.name(), Cascade::Orphan))).await?;
    for set in &sets {
        t.wait_gone(kind(set), set.name()).await?;
        t.create(set.clone()).await?;
    }
    ensure!(rolled_out(&t, &sets).await? == made, "something was made anew");
    eventually("every claim has its owner back", || async {
        ensure!(t.list("pvc", "").await?.iter().all(|claim| claim["metadata"]["ownerReferences"].is_array()));
        Ok(())
    })
    .await?;
    rig.finish()
}
