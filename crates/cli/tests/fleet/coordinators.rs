//! Coordinators come and go, and so does the API server. Workers keep their epochs and their shards throughout.

use shoal_testbed::{Identity, MemberSpec, Proxy, Signal, harness::prelude::*};

use crate::rig::{Rig, TIMER, expect_repair, idle_options, metric, options, wait_metric};

pub fn tests() -> Vec<Test> {
    tests![
        a_change_of_leader_moves_nothing,
        a_leader_that_froze_steps_down,
        #[long]
        only_the_worker_that_dies_with_the_leader_is_replaced,
        #[long]
        workers_leave_a_leader_that_has_lost_the_api_server_for_its_successor,
        workers_serve_on_with_every_coordinator_dead,
        a_worker_stops_even_with_nobody_to_hand_off_to,
        #[alone]
        #[long]
        the_fleet_waits_for_the_api_server,
        #[alone]
        #[long]
        controllers_work_with_every_coordinator_dead,
    ]
}

async fn a_change_of_leader_moves_nothing(t: Context) -> Result<()> {
    let rig = Rig::start(&t, idle_options(&t, 2, 2)).await?;
    let (before, owners) = (rig.plan().await?, rig.owners().await?);

    let first = rig.leader().await?;
    ensure!(rig.terminate(first.name()).await?.success());
    let holder = t.get("lease", "shoal-coordinator").await?["spec"]["holderIdentity"].to_string();
    ensure!(!holder.contains(first.name()), "the Lease was not released: {holder}");
    rig.wait_all_serving().await?;

    let second = rig.leader().await?;
    rig.restart(first.name()).await?;
    rig.kill(second.name()).await?;
    rig.wait_all_serving().await?;

    let after = rig.plan().await?;
    ensure!(after.term() == before.term() + 2 && after.members() == before.members(), "{after:?}");
    ensure!(rig.owners().await? == owners);
    rig.finish()
}

async fn a_leader_that_froze_steps_down(t: Context) -> Result<()> {
    let rig = Rig::start(&t, idle_options(&t, 2, 2)).await?;
    let (before, frozen) = (rig.plan().await?, rig.leader().await?);
    frozen.process().signal(Signal::STOP)?;
    rig.wait_all_serving().await?;
    frozen.process().signal(Signal::CONT)?;
    wait_metric(&frozen, "shoal_coordinator_leader", 0.0).await?;
    rig.wait_all_serving().await?;
    ensure!(rig.leader().await?.name() != frozen.name() && rig.plan().await?.members() == before.members());
    rig.finish()
}

async fn only_the_worker_that_dies_with_the_leader_is_replaced(t: Context) -> Result<()> {
    let rig = Rig::start(&t, idle_options(&t, 2, 3)).await?;
    let mut survivors = rig.plan().await?.members().clone();
    survivors.retain(|_, member| member.name != "worker-0");
    for member in [rig.leader().await?, rig.member("worker-0")?] {
        member.process().signal(Signal::STOP)?;
    }
    rig.wait_replaced("worker-0").await?;
    ensure!(*rig.plan().await?.members() == survivors);
    rig.finish()
}

async fn workers_leave_a_leader_that_has_lost_the_api_server_for_its_successor(t: Context) -> Result<()> {
    let rig = Rig::spawn(&t, idle_options(&t, 0, 2)).await?;
    let proxy = Proxy::start(t.cluster(), &Identity::member("cut-off")).await?;
    // It takes itself for the leader until this has passed, and so keeps its streams open.
    let args = ["--leader-elect-lease-duration=1h", "--leader-elect-renew-deadline=30m"].map(String::from).to_vec();
    let spec = MemberSpec { kubeconfig: Some(proxy.kubeconfig().into()), args, ..MemberSpec::coordinator("cut-off") };
    rig.add(spec)?;
    rig.wait_all_serving().await?;
    rig.add(MemberSpec::coordinator("successor"))?;
    let (before, _cut) = (rig.plan().await?, proxy.cut());

    wait_metric(&rig.member("successor")?, "shoal_coordinator_leader", 1.0).await?;
    rig.wait_all_serving().await?;
    ensure!(metric(&rig.member("cut-off")?, "shoal_coordinator_leader").await? == 1.0);
    ensure!(rig.plan().await?.members() == before.members());
    rig.finish()
}

async fn workers_serve_on_with_every_coordinator_dead(t: Context) -> Result<()> {
    let rig = Rig::start(&t, idle_options(&t, 1, 3)).await?;
    let (before, keeper) = (rig.plan().await?, rig.locate(t.namespace()).await?.worker);
    rig.kill("coordinator-0").await?;
    consistently(TIMER * 2, "every worker is active and ready", || async {
        for worker in rig.workers() {
            ensure!(metric(&worker, "shoal_worker_active").await? == 1.0, "{} paused", worker.name());
            ensure!(worker.get("/readyz").await?.0 == 200);
        }
        Ok(())
    })
    .await?;
    ensure!(metric(&rig.member(&keeper)?, "shoal_worker_lease_renewals_total").await? > 0.0);

    // With the keeper dead too nobody renews the Lease, and the others must stop before stock could begin.
    rig.kill(&keeper).await?;
    for worker in rig.workers() {
        wait_metric(&worker, "shoal_worker_active", 0.0).await?;
    }
    rig.restart("coordinator-0").await?;
    rig.wait_all_serving().await?;
    ensure!(rig.plan().await?.newest_epoch() == before.newest_epoch(), "a paused worker lost its epoch");
    rig.finish()
}

async fn controllers_work_with_every_coordinator_dead(t: Context) -> Result<()> {
    let rig = Rig::start(&t, options(&t, 1, 2)).await?;
    rig.kill("coordinator-0").await?;
    // Past any permit that the coordinator's renewals gave.
    tokio::time::sleep(TIMER * 3 / 2).await;
    for index in 0..6 {
        expect_repair(&t.add_namespace(&index.to_string()).await?).await?;
    }
    rig.finish()
}

async fn a_worker_stops_even_with_nobody_to_hand_off_to(t: Context) -> Result<()> {
    let rig = Rig::start(&t, idle_options(&t, 1, 1)).await?;
    rig.kill("coordinator-0").await?;
    ensure!(rig.terminate("worker-0").await?.success());
    ensure!(rig.member("worker-0")?.process().log().contains("without a handoff"));
    rig.finish()
}

async fn the_fleet_waits_for_the_api_server(t: Context) -> Result<()> {
    let rig = Rig::start(&t, idle_options(&t, 1, 2)).await?;
    let before = rig.plan().await?;
    t.cluster().stop_api_server().await?;
    let outage = async {
        rig.add(MemberSpec::worker("late"))?;
        for member in rig.members() {
            eventually("/readyz says that the API server is down", || async {
                let (code, text) = member.get("/readyz").await?;
                ensure!(code == 503 && text.contains("[-]api-server"), "{}: {code} {text}", member.name());
                ensure!(member.get("/healthz").await?.0 == 200);
                Ok(())
            })
            .await?;
        }
        wait_metric(&rig.member("worker-0")?, "shoal_worker_active", 0.0).await?;
        let output = rig.cli().output(&["status"]).await?;
        ensure!(!output.status.success() && output.stderr.contains("API server"), "{}", output.stderr);
        Ok(())
    };
    let outage = outage.await;
    t.cluster().start_api_server().await?;
    outage?;

    rig.wait_all_serving().await?;
    let after = rig.plan().await?;
    ensure!(before.members().keys().all(|epoch| after.members().contains_key(epoch)), "{after:?}");
    for member in rig.members() {
        let ready =
            || async { member.get("/readyz").await.and_then(|page| (page.0 == 200).then_some(()).context(page.1)) };
        eventually("it is ready again", ready).await?;
    }
    rig.finish()
}
