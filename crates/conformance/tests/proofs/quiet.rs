//! A settled cluster gets no writes from the fleet but Lease renewals.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use shoal_conformance::{Rig, Space, Step, all_of};
use shoal_testbed::{AuditEvent, AuditMark, Manager, ManagerKind, consistently};

use crate::scenarios;

/// Longer than a worker takes to look at every object that it has gained, and than the period at which nodes are.
const WATCH: Duration = Duration::from_secs(7);

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it takes long"]
async fn a_settled_cluster_gets_only_lease_renewals_even_after_restarts() -> Result<()> {
    let rig = Rig::start().await?;
    let Manager::Shoal(fleet) = rig.start_manager(ManagerKind::Shoal).await? else { bail!("there is no fleet") };
    furnish(&rig).await?;
    let audit = rig.cluster().audit()?;
    expect_only(&rig, audit.mark()?, is_lease).await?;

    // Each worker's shards move twice, first in a handoff or after a failure, and so every object is looked at anew.
    let mark = audit.mark()?;
    for (index, worker) in fleet.workers().iter().enumerate() {
        if index == 0 {
            fleet.kill(worker.name()).await?;
        }
        fleet.restart(worker.name()).await?;
        fleet.wait_all_serving().await?;
    }
    expect_only(&rig, mark, |write| is_lease(write) || is_housekeeping(write)).await
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it takes long"]
async fn a_cluster_that_stock_settled_gets_only_lease_renewals() -> Result<()> {
    let rig = Rig::start().await?;
    let stock = rig.start_manager(ManagerKind::Stock).await?;
    furnish(&rig).await?;
    rig.stop_manager(stock).await?;

    let mark = rig.cluster().audit()?.mark()?;
    let _fleet = rig.start_manager(ManagerKind::Shoal).await?;
    // The last request that stock sent may be logged after the mark.
    let is_stocks = |write: &AuditEvent| !write.user.starts_with("shoal:");
    let is_allowed = |write: &AuditEvent| is_lease(write) || is_housekeeping(write) || is_stocks(write);
    expect_only(&rig, mark, is_allowed).await
}

/// Plays the scenario of every controller that keeps something, and waits for the Events and the log of the last writes.
async fn furnish(rig: &Rig) -> Result<()> {
    let runs = scenarios::chosen(scenarios::KEEPERS).into_iter().map(|scenario| async {
        let space = Space::create(rig, scenario.controller).await?;
        rig.explain(space.name(), space.play(&(scenario.steps)()).await)?;
        space.take(&Step::of([])).await
    });
    all_of(runs.len(), runs).await.map(drop)
}

async fn expect_only(rig: &Rig, since: AuditMark, allowed: impl Fn(&AuditEvent) -> bool) -> Result<()> {
    let audit = rig.cluster().audit()?;
    consistently(WATCH, "the fleet writes nothing that it need not", || async {
        let writes = audit.events_since(since, |write| write.is_from_manager() && !allowed(write))?;
        let lines: String =
            writes.iter().map(|write| format!("\n  {} {} ({})", write.verb, write.uri, write.code)).collect();
        ensure!(writes.is_empty(), "it wrote:{lines}");
        Ok(())
    })
    .await?;
    ensure!(!audit.events_since(since, |write| write.is_from_manager() && is_lease(write))?.is_empty(), "it is dead");
    Ok(())
}

fn is_lease(write: &AuditEvent) -> bool {
    write.resource == "leases"
}

/// What it takes for a process to join or be fenced off: the fleet's own objects, and questions that store nothing.
fn is_housekeeping(write: &AuditEvent) -> bool {
    let is_the_fleets = ["kube-system", ""].contains(&write.namespace.as_str()) && write.name.starts_with("shoal");
    is_the_fleets || write.is_question()
}
