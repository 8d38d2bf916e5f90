//! `pause` and `resume`.

use shoal_api::ORDERS_KEY;
use shoal_testbed::harness::prelude::*;

use crate::rig::{Rig, TIMER, expect_repair, options};

pub fn tests() -> Vec<Test> {
    tests![
        #[alone]
        #[long]
        pausing_stops_writes_and_loses_no_work_even_with_no_coordinator
    ]
}

async fn expect_pods(t: &Context, count: usize) -> Result<()> {
    consistently(TIMER / 2, "no pod is made", || async {
        ensure!(t.list("pods", "app=web").await?.len() == count);
        Ok(())
    })
    .await
}

async fn pausing_stops_writes_and_loses_no_work_even_with_no_coordinator(t: Context) -> Result<()> {
    let rig = Rig::start(&t, options(&t, 1, 2)).await?;
    rig.expect_refusal("pause replicasets", "choose from").await?;
    rig.cli().run("pause replicaset-controller").await?;
    ensure!(rig.json("status").await?["paused"] == json!(["replicaset"]));
    t.create(fixtures::deployment("web", 1)).await?;
    t.wait_count("replicasets", "app=web", 1).await?;
    expect_repair(&t).await?;
    expect_pods(&t, 0).await?;

    // The order outlives the plan.
    t.delete("lease", "shoal-plan").await?;
    t.wait_for("lease", "shoal-plan", |stored| {
        stored["metadata"]["annotations"][ORDERS_KEY].to_string().contains("replicaset")
    })
    .await?;
    rig.wait_all_serving().await?;
    rig.cli().run("resume replicaset").await?;
    t.wait_count("pods", "app=web", 1).await?;

    rig.kill("coordinator-0").await?;
    rig.cli().run("pause").await?;
    let mark = t.cluster().audit()?.mark()?;
    t.kubectl("scale deployment/web --replicas=2").await?;
    expect_pods(&t, 1).await?;
    let writes = t.cluster().audit()?.events_since(mark, |event| event.is_write() && event.is_from_manager())?;
    ensure!(!writes.is_empty() && writes.iter().all(|write| write.resource == "leases"), "{writes:?}");
    rig.expect_refusal("resume job", "the whole fleet is paused").await?;
    rig.cli().run("resume").await?;
    t.wait_count("pods", "app=web", 2).await?;
    rig.finish()
}
