//! Beside the real kube-controller-manager: the two never act together.

use shoal_testbed::{Stock, StockOptions, harness::prelude::*};

use crate::rig::{Rig, TIMER, TIMER_FLAGS, expect_repair, options};

pub fn tests() -> Vec<Test> {
    tests![
        #[alone]
        the_fleet_stands_by_while_stock_lives_and_stock_resumes_when_the_fleet_dies
    ]
}

async fn the_fleet_stands_by_while_stock_lives_and_stock_resumes_when_the_fleet_dies(t: Context) -> Result<()> {
    let timers = TIMER_FLAGS.map(String::from).to_vec();
    let stock_options = StockOptions { args: timers.clone(), ..StockOptions::default() };
    let stock = Stock::start(t.cluster(), stock_options.clone()).await?;
    let rig = Rig::spawn(&t, shoal_testbed::FleetOptions { worker_args: timers, ..options(&t, 1, 2) }).await?;
    let standing_by = || async {
        let status = rig.json("status").await?;
        let states = [0, 1].map(|worker| &status["workers"][worker]["state"]);
        ensure!(
            states == ["Standby"; 2] && status["served"] == 0 && status["managerLeases"][0]["held"] == false,
            "{status}"
        );
        Ok(())
    };
    eventually("the fleet stands by", standing_by).await?;
    ensure!(rig.cli().run("status").await?.contains("standing by"));
    let mark = t.cluster().audit()?.mark()?;
    t.create(fixtures::deployment("web", 2)).await?;
    t.wait_rolled_out("web").await?;
    consistently(TIMER * 2, "the fleet stands by", standing_by).await?;
    let by_workers =
        t.cluster().audit()?.events_since(mark, |event| event.is_write() && event.user.contains("worker-"))?;
    ensure!(by_workers.is_empty(), "{by_workers:?}");

    stock.process().kill().await?;
    rig.wait_all_serving().await?;
    let holder =
        t.within("kube-system").get("lease", "kube-controller-manager").await?["spec"]["holderIdentity"].take();
    ensure!(holder == rig.directory.identity(), "{holder}");
    let stock = Stock::spawn(t.cluster(), stock_options)?;
    expect_repair(&t).await?;
    consistently(TIMER * 2, "stock stands by", || async { (!stock.has_led()).then_some(()).context("it leads") })
        .await?;

    // The coordinator lives on, but with no worker it must let the Lease run out.
    for worker in rig.workers() {
        rig.kill(worker.name()).await?;
    }
    t.kubectl("scale deployment/web --replicas=3").await?;
    t.wait_count("pods", "app=web", 3).await?;
    ensure!(stock.has_led() && t.count_writes("create", "pods")? == 3, "a change of manager made a pod");
    rig.finish()
}
