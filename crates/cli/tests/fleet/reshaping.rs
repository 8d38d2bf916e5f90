//! Splitting and merging on a live cluster.

use std::collections::BTreeSet;

use futures::future::try_join_all;
use shoal_sharding::{Class, Layout, Namespaces, Slot};
use shoal_testbed::{MemberSpec, Objects, Rewriter, harness::prelude::*};

use crate::{
    labels::slot_label,
    rig::{Rig, idle_options, options},
};

pub fn tests() -> Vec<Test> {
    tests![
        a_needless_split_or_merge_says_so_and_a_deleted_namespace_leaves_no_trace,
        sharding_by_object_outlasts_a_coordinator_that_lacks_the_flag,
        #[alone]
        a_namespace_is_split_and_merged_in_mid_rollout_while_processes_crash,
        #[alone]
        a_namespace_that_grows_is_split,
        #[alone]
        #[long]
        a_split_that_admission_holds_up_says_so_and_can_be_finished_or_abandoned,
    ]
}

const DEPLOYMENTS: usize = 8;
const REPLICAS: usize = 2;

fn names() -> impl Iterator<Item = String> {
    (0..DEPLOYMENTS).map(|index| format!("web{index}"))
}

async fn wait_shape(rig: &Rig, split: &[&str]) -> Result<()> {
    eventually(&format!("just {split:?} are split, and that is done"), || async {
        let status = rig.json("status").await?;
        ensure!(status["splitNamespaces"] == json!(split) && status["reshaping"] == json!([]), "{status}");
        Ok(())
    })
    .await
}

async fn deploy(namespace: &Objects) -> Result<()> {
    try_join_all(names().map(|name| namespace.create(fixtures::deployment(&name, REPLICAS as u32)))).await?;
    rolled_out(namespace).await
}

async fn rolled_out(namespace: &Objects) -> Result<()> {
    for name in names() {
        namespace.wait_rolled_out(&name).await?;
    }
    namespace.wait_count("pods", "", DEPLOYMENTS * REPLICAS).await.map(drop)
}

async fn a_needless_split_or_merge_says_so_and_a_deleted_namespace_leaves_no_trace(t: Context) -> Result<()> {
    let rig = Rig::start(&t, idle_options(&t, 1, 2)).await?;
    let before = rig.plan().await?;
    rig.expect_refusal("split nowhere", "\"nowhere\" does not exist").await?;
    rig.expect_refusal("merge default", "\"default\" is not split").await?;
    rig.expect_refusal("merge --all", "does not shard by object").await?;
    ensure!(rig.plan().await? == before);

    let doomed = t.unique("doomed");
    t.create(fixtures::namespace(&doomed)).await?;
    rig.cli().run(&format!("split {doomed} --no-wait")).await?;
    // No controller runs here to finalize it.
    crate::rig::force_away(&t, &doomed).await?;
    t.wait_for("lease", "shoal-plan", |stored| !stored["metadata"]["annotations"].to_string().contains(&doomed))
        .await?;
    rig.finish()
}

async fn sharding_by_object_outlasts_a_coordinator_that_lacks_the_flag(t: Context) -> Result<()> {
    let rig = Rig::start(&t, idle_options(&t, 1, 2)).await?;
    rig.add(MemberSpec { args: vec!["--shard-by=object".into()], ..MemberSpec::coordinator("by-object") })?;
    rig.terminate("coordinator-0").await?;
    wait_shape(&rig, &[Namespaces::ALL]).await?;
    rig.expect_refusal("merge --all", "--shard-by=object").await?;
    rig.expect_refusal("merge default", "every namespace is split").await?;

    rig.terminate("by-object").await?;
    rig.restart("coordinator-0").await?;
    rig.wait_all_serving().await?;
    ensure!(rig.plan().await?.layout().split().is_all());
    rig.cli().run("merge --all").await?;
    wait_shape(&rig, &[]).await?;
    rig.finish()
}

async fn a_namespace_is_split_and_merged_in_mid_rollout_while_processes_crash(t: Context) -> Result<()> {
    let rig = Rig::start(&t, options(&t, 2, 3)).await?;
    deploy(&t).await?;
    let rounds = [("split", None), ("merge", None), ("split", Some(true)), ("merge", Some(false))];
    for (round, (command, crash_the_leader)) in rounds.into_iter().enumerate() {
        let change = json!({"spec": {"template": {"metadata": {"annotations": {"round": round.to_string(), BEHAVIOR_ANNOTATION: "ready-after:1s"}}}}});
        for name in names() {
            t.patch("deployment", &name, change.clone()).await?;
        }
        let wait = if crash_the_leader.is_some() { "--no-wait" } else { "" };
        rig.cli().run(&format!("{command} {} {wait}", t.namespace())).await?;
        if let Some(leader) = crash_the_leader {
            let victim =
                if leader { rig.leader().await?.name().to_owned() } else { rig.locate(t.namespace()).await?.worker };
            rig.kill(&victim).await?;
            rig.restart(&victim).await?;
        }
        wait_shape(&rig, &[t.namespace()][..usize::from(command == "split")]).await?;
        rolled_out(&t).await?;

        let plan = rig.plan().await?;
        for name in names() {
            let slot = plan.layout().workload_slot(Class::Workload, t.namespace(), &name).to_string();
            let pods = t.list("pods", &format!("app={name}")).await?;
            ensure!(pods.iter().all(|pod| slot_label(pod).is_none_or(|label| label == slot)), "{name} after {command}");
        }
        let created = t.count_writes("create", "pods")?;
        ensure!(created == DEPLOYMENTS * REPLICAS * (round + 2), "{created} pods were made by round {round}");
        rig.wait_all_serving().await?;
    }
    rig.finish()
}

async fn a_namespace_that_grows_is_split(t: Context) -> Result<()> {
    let mut options = options(&t, 1, 2);
    options.coordinator_args.push(format!("--split-above={}", DEPLOYMENTS * REPLICAS - 1));
    let rig = Rig::start(&t, options).await?;
    deploy(&t).await?;
    eventually("it is split", || async {
        let plan = rig.plan().await?;
        ensure!(plan.layout().is_split(t.namespace()) && plan.splits().relabelling().is_empty());
        Ok(())
    })
    .await?;
    let pods = t.list("pods", "").await?;
    ensure!(pods.iter().filter_map(slot_label).collect::<BTreeSet<_>>().len() > DEPLOYMENTS / 2);
    let why = rig.json(&format!("locate pod/{} --in {}", pods[0].name(), t.namespace())).await?["reason"].to_string();
    ensure!(why.contains("follows its controller web0-") && why.contains(&format!("{}/web0", t.namespace())), "{why}");
    ensure!(t.count_writes("create", "pods")? == DEPLOYMENTS * REPLICAS);
    rig.finish()
}

/// Creates a ReplicaSet that a split must relabel, and then a rule that would rewrite it.
async fn obstruct(t: &Context, space: &Objects) -> Result<(String, Rewriter)> {
    let namespace = space.namespace();
    let (home, split) = (Slot::home(namespace), Layout::splitting([namespace]));
    let name = names().find(|name| split.workload_slot(Class::ReplicaSet, namespace, name) != home);
    let name = name.context("no workload would move")?;
    let labelled = json!({"metadata": {"labels": {"shoal.dev/slot": home.to_string()}}});
    space.create(fixtures::replica_set(&name, 1).with(labelled)).await?;
    let mirror = json!([{"op": "add", "path": "/spec/template/spec/containers/0/image", "value": "mirror"}]);
    Ok((name, Rewriter::install(t.cluster(), namespace, "replicasets", mirror).await?))
}

async fn a_split_that_admission_holds_up_says_so_and_can_be_finished_or_abandoned(t: Context) -> Result<()> {
    let doomed = t.add_namespace("doomed").await?;
    let ((name, rule), (doomed_name, doomed_rule)) = (obstruct(&t, &t).await?, obstruct(&t, &doomed).await?);
    let rig = Rig::start(&t, options(&t, 1, 2)).await?;
    for namespace in [t.namespace(), doomed.namespace()] {
        rig.cli().run(&format!("split {namespace} --no-wait")).await?;
    }
    t.wait_event("replicaset", &name, "SlotLabelBlocked").await?;
    doomed.wait_event("replicaset", &doomed_name, "SlotLabelBlocked").await?;

    t.delete("namespace", doomed.namespace()).await?;
    rule.remove().await?;
    // Any change has it tried again at once.
    t.patch("replicaset", &name, json!({"spec": {"replicas": 2}})).await?;
    wait_shape(&rig, &[t.namespace()]).await?;
    t.wait_for("lease", "shoal-plan", |stored| {
        !stored["metadata"]["annotations"].to_string().contains(doomed.namespace())
    })
    .await?;
    let set = t.wait_for("replicaset", &name, |set| set["status"]["readyReplicas"] == 2).await?;
    ensure!(set["spec"]["template"]["spec"]["containers"][0]["image"] == fixtures::IMAGE, "{set}");

    let slot = rig.plan().await?.layout().workload_slot(Class::ReplicaSet, t.namespace(), &name);
    let residents = rig.json("shards").await?[usize::from(slot.0)]["namespaces"].take();
    ensure!(residents.as_array().is_some_and(|names| names.contains(&t.namespace().into())), "{residents}");
    doomed_rule.remove().await?;
    rig.finish()
}
