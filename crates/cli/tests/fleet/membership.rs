//! Workers join, leave, crash and freeze.

use std::time::Instant;

use shoal_sharding::Placement;
use shoal_testbed::{Identity, MemberSpec, Proxy, Signal, harness::prelude::*};

use crate::rig::{self, Rig, TIMER, expect_failure, idle_options, metric, wait_metric};

pub fn tests() -> Vec<Test> {
    tests![
        a_joiner_takes_its_share_and_nothing_else_moves,
        a_worker_hands_off_before_it_exits,
        with_no_policy_a_crashed_workers_shards_wait_out_the_timer,
        a_frozen_worker_is_replaced_and_rejoins,
        #[long]
        a_worker_that_loses_only_the_api_server_is_replaced_and_rejoins,
        a_second_worker_with_the_same_name_is_refused,
        standalone_processes_form_a_fleet,
    ]
}

async fn a_joiner_takes_its_share_and_nothing_else_moves(t: Context) -> Result<()> {
    let rig = Rig::start(&t, idle_options(&t, 1, 3)).await?;
    let before = rig.owners().await?;
    rig.add(MemberSpec::worker("joiner"))?;
    rig.wait_all_serving().await?;
    let after = rig.owners().await?;
    let moved: Vec<_> = after.iter().filter(|(shard, owner)| before[shard] != **owner).collect();
    ensure!(moved.len() == 64 && moved.iter().all(|(_, owner)| *owner == "joiner"), "{moved:?}");
    rig.finish()
}

async fn a_worker_hands_off_before_it_exits(t: Context) -> Result<()> {
    let rig = Rig::start(&t, idle_options(&t, 1, 2)).await?;
    let all = rig.owners().await?.len();
    ensure!(rig.terminate("worker-0").await?.success());
    let owners = rig.owners().await?;
    ensure!(owners.len() == all && owners.values().all(|owner| owner == "worker-1"), "{owners:?}");

    ensure!(rig.terminate("worker-1").await?.success());
    let plan = rig.plan().await?;
    ensure!(plan.members().is_empty() && plan.select(|placement| placement != Placement::Free).is_empty());
    ensure!(metric(&rig.leader().await?, "shoal_worker_revocations_total").await? == 0.0);
    rig.finish()
}

async fn with_no_policy_a_crashed_workers_shards_wait_out_the_timer(t: Context) -> Result<()> {
    let mut options = idle_options(&t, 1, 3);
    options.coordinator_args.push("--fence=timer".into());
    let rig = Rig::start(&t, options).await?;
    let (before, leader) = (rig.owners().await?, rig.leader().await?);
    let lost = before.values().filter(|owner| *owner == "worker-1").count();
    let killed = Instant::now();
    rig.kill("worker-1").await?;
    wait_metric(&leader, "shoal_shards_waiting", lost as f64).await?;
    ensure!(metric(&leader, "shoal_shards_unserved").await? == lost as f64);
    let status = rig.json("status").await?;
    ensure!(status["settled"] == false && status["unserved"] == lost, "{status}");

    rig.wait_settled().await?;
    ensure!(killed.elapsed() > TIMER, "the shards were granted while their owner could still write");
    let after = rig.owners().await?;
    ensure!(before.iter().all(|(shard, owner)| (after[shard] == *owner) == (owner != "worker-1")));
    wait_metric(&leader, "shoal_shards_unserved", 0.0).await?;
    rig.finish()
}

async fn a_frozen_worker_is_replaced_and_rejoins(t: Context) -> Result<()> {
    let rig = Rig::start(&t, idle_options(&t, 1, 2)).await?;
    let (frozen, newest) = (rig.member("worker-0")?, rig.plan().await?.newest_epoch());
    let all = rig.owners().await?.len();
    frozen.process().signal(Signal::STOP)?;
    wait_metric(&rig.member("worker-1")?, "shoal_worker_shards", all as f64).await?;
    frozen.process().signal(Signal::CONT)?;
    rig.wait_all_serving().await?;
    ensure!(metric(&frozen, "shoal_worker_epoch").await? > newest.0 as f64);
    rig.finish()
}

async fn a_worker_that_loses_only_the_api_server_is_replaced_and_rejoins(t: Context) -> Result<()> {
    let rig = Rig::start(&t, idle_options(&t, 1, 2)).await?;
    let proxy = Proxy::start(t.cluster(), &Identity::member("cut-off")).await?;
    rig.add(MemberSpec { kubeconfig: Some(proxy.kubeconfig().into()), ..MemberSpec::worker("cut-off") })?;
    rig.wait_all_serving().await?;
    let cut = proxy.cut();
    rig.wait_replaced("cut-off").await?;
    cut.lift();
    rig.wait_all_serving().await?;
    ensure!(rig.owners().await?.values().any(|owner| owner == "cut-off"));
    ensure!(metric(&rig.leader().await?, "shoal_worker_revocations_total").await? == 1.0);
    rig.finish()
}

async fn a_second_worker_with_the_same_name_is_refused(t: Context) -> Result<()> {
    let options = idle_options(&t, 1, 1);
    let rig = Rig::start(&t, options.clone()).await?;
    let before = rig.plan().await?;
    let mut arguments = vec!["worker", "--name=worker-0", "--namespace", t.namespace()];
    arguments.extend(options.worker_args.iter().map(String::as_str));
    expect_failure(&rig::spawn(&t, &arguments)?, &["already named \"worker-0\"", "--name"]).await?;
    ensure!(rig.plan().await? == before);
    rig.finish()
}

async fn standalone_processes_form_a_fleet(t: Context) -> Result<()> {
    let options = idle_options(&t, 0, 0);
    let rig = Rig::spawn(&t, options.clone()).await?;
    let mut arguments = vec!["standalone", "--secure-port=0", "--namespace", t.namespace()];
    arguments.extend(options.worker_args.iter().map(String::as_str));
    let serving = async |count: usize| {
        let check = || async {
            let status = rig.status().await?;
            ensure!(status.settled && status.workers.len() == count, "{status:?}");
            Ok(())
        };
        eventually("the fleet settles", check).await
    };
    let first = rig::spawn(&t, &arguments)?;
    serving(1).await?;
    let second = rig::spawn(&t, &arguments)?;
    serving(2).await?;

    // The leader hands off its shards, and only then resigns.
    ensure!(first.terminate().await?.success());
    ensure!(rig.plan().await?.members().len() == 1, "{}", first.log());
    serving(1).await?;
    ensure!(second.terminate().await?.success());
    rig.finish()
}
