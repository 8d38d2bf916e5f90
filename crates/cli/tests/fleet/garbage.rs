//! Garbage collection where an owner and its dependents are on different workers, or change hands.

use futures::future::try_join_all;
use shoal_sharding::{Layout, Plan};
use shoal_testbed::harness::prelude::*;

use crate::rig::{self, Rig};

pub fn tests() -> Vec<Test> {
    tests![
        #[alone]
        #[long]
        each_cascade_crosses_the_slots_of_a_split_namespace,
        #[alone]
        a_new_worker_finishes_the_deletions_that_it_never_saw_begin,
    ]
}

const CASCADES: [(&str, Cascade); 3] =
    [("bg", Cascade::Background), ("fg", Cascade::Foreground), ("orphan", Cascade::Orphan)];

/// Creates owners of three kinds, each with dependents of the same three kinds. Returns the owners.
async fn create_families(t: &Context, family: &str) -> Result<Vec<Value>> {
    let kinds: [fn(&str) -> Value; 3] = [fixtures::config_map, fixtures::pod, |name| fixtures::replica_set(name, 0)];
    let mut owners = Vec::new();
    for (i, make) in kinds.iter().enumerate() {
        let owner = t.create(make(&format!("{family}-owner{i}"))).await?;
        let reference = fixtures::owner_reference(&owner).with(json!({"controller": true}));
        let metadata = json!({"metadata": {"labels": {"family": family}, "ownerReferences": [reference]}});
        // A ReplicaSet would release a pod that it controls but does not select.
        let children = (0..9).map(|n| kinds[n % 3](&format!("{family}-child{i}{n}")).with(metadata.clone()));
        let children = children.filter(|child| !(child["kind"] == "Pod" && owner["kind"] == "ReplicaSet"));
        try_join_all(children.map(|child| t.create(child))).await?;
        owners.push(owner);
    }
    Ok(owners)
}

async fn children(t: &Context, family: &str) -> Result<Vec<Value>> {
    let selector = format!("family={family}");
    Ok(try_join_all(["configmaps", "pods", "replicasets"].map(|kind| t.list(kind, &selector))).await?.concat())
}

fn kind(object: &Value) -> &str {
    object["kind"].as_str().unwrap_or_default()
}

async fn delete_families(t: &Context) -> Result<Vec<Vec<Value>>> {
    let families = try_join_all(CASCADES.map(|(family, _)| create_families(t, family))).await?;
    for ((_, cascade), owners) in CASCADES.into_iter().zip(&families) {
        try_join_all(owners.iter().map(|owner| t.delete_cascading(kind(owner), owner.name(), cascade))).await?;
    }
    Ok(families)
}

async fn expect_outcome(t: &Context, families: &[Vec<Value>]) -> Result<()> {
    try_join_all(families.iter().flatten().map(|owner| t.wait_gone(kind(owner), owner.name()))).await?;
    ensure!(children(t, "fg").await?.is_empty(), "an owner went before its dependents");
    eventually("the dependents are deleted", || async {
        let left = children(t, "bg").await?;
        ensure!(left.is_empty(), "{:?} remain", left.iter().map(Json::name).collect::<Vec<_>>());
        Ok(())
    })
    .await?;
    consistently(Duration::from_secs(2), "the orphans stay", || async {
        let orphans = children(t, "orphan").await?;
        ensure!(orphans.len() == 24 && orphans.iter().all(|orphan| orphan["metadata"]["ownerReferences"].is_null()));
        Ok(())
    })
    .await
}

async fn each_cascade_crosses_the_slots_of_a_split_namespace(t: Context) -> Result<()> {
    rig::directory(&t).write_plan(&Plan::new(Layout::splitting([t.namespace()])), None).await?;
    let rig = Rig::start(&t, rig::options(&t, 1, 3)).await?;
    expect_outcome(&t, &delete_families(&t).await?).await?;
    a_pod_goes_while_its_slot_is_unserved(&t, &rig).await?;
    rig.finish()
}

async fn a_pod_goes_while_its_slot_is_unserved(t: &Context, rig: &Rig) -> Result<()> {
    let owned_by = |owner: &Value| json!({"metadata": {"ownerReferences": [fixtures::owner_reference(owner).with(json!({"controller": true}))]}});
    let (root, home) = (t.create(fixtures::config_map("root")).await?, rig.locate(t.namespace()).await?.worker);
    // The home worker then has every pod, and no cause to doubt that this one is there.
    t.create(fixtures::service("anchor")).await?;
    for name in (0..30).map(|index| format!("pod{index}")) {
        let pod = t.create(fixtures::pod(&name).with(owned_by(&root))).await?;
        let located = rig.json(&format!("locate pod/{name} --in {}", t.namespace())).await?;
        if let Some(worker) = located["worker"].as_str().filter(|worker| *worker != home) {
            t.wait_for("endpoints", "anchor", |_| true).await?;
            t.create(fixtures::config_map("of-the-pod").with(owned_by(&pod))).await?;
            rig.kill(worker).await?;
            t.delete("pod", &name).await?;
            return t.wait_gone("configmap", "of-the-pod").await;
        }
    }
    bail!("every pod is on the home worker")
}

async fn a_new_worker_finishes_the_deletions_that_it_never_saw_begin(t: Context) -> Result<()> {
    let families = delete_families(&t).await?;
    let rig = Rig::start(&t, rig::options(&t, 1, 2)).await?;
    expect_outcome(&t, &families).await?;
    rig.finish()
}
