//! A settled cluster gets no writes from the fleet but Lease renewals.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use shoal_conformance::{Rig, SLOT_LABEL, Space, Step, all_of};
use shoal_testbed::fixtures::Json;
use shoal_testbed::{AuditEvent, AuditMark, Manager, ManagerKind, consistently, eventually};

use crate::scenarios;

/// Longer than a worker takes to look at every object that it has gained, than the 5 s after which it would label one,
/// and than the periods at which nodes and autoscalers are looked at.
const WATCH: Duration = Duration::from_secs(7);
const LABELLED_KINDS: [&str; 10] = [
    "ControllerRevision",
    "CronJob",
    "DaemonSet",
    "Deployment",
    "EndpointSlice",
    "Job",
    "Pod",
    "ReplicaSet",
    "ReplicationController",
    "StatefulSet",
];

#[tokio::test(flavor = "multi_thread")]
async fn a_settled_cluster_gets_only_lease_renewals_even_after_restarts() -> Result<()> {
    let rig = Rig::start().await?;
    let Manager::Shoal(fleet) = rig.start_manager(ManagerKind::Shoal).await? else { bail!("there is no fleet") };
    wait_labelled(&furnish(&rig).await?).await?;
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
async fn a_cluster_that_stock_settled_gets_only_labels() -> Result<()> {
    let rig = Rig::start().await?;
    let stock = rig.start_manager(ManagerKind::Stock).await?;
    let spaces = furnish(&rig).await?;
    rig.stop_manager(stock).await?;

    let mark = rig.cluster().audit()?.mark()?;
    let _fleet = rig.start_manager(ManagerKind::Shoal).await?;
    wait_labelled(&spaces).await?;
    let is_label = |write: &AuditEvent| write.verb == "patch" && write.impersonated_user.is_none();
    // The last request that stock sent may be logged after the mark.
    let is_stocks = |write: &AuditEvent| !write.user.starts_with("shoal:");
    let is_allowed =
        |write: &AuditEvent| is_lease(write) || is_housekeeping(write) || is_label(write) || is_stocks(write);
    expect_only(&rig, mark, is_allowed).await
}

/// Plays the scenario of every controller that keeps something.
async fn furnish(rig: &Rig) -> Result<Vec<Space<'_>>> {
    let runs = scenarios::chosen(scenarios::KEEPERS).into_iter().map(|scenario| async {
        let space = Space::create(rig, scenario.controller).await?;
        rig.explain(space.name(), space.play(&(scenario.steps)()).await)?;
        Ok(space)
    });
    all_of(runs.len(), runs).await
}

/// Also waits for the Events and the log of the last writes.
async fn wait_labelled(spaces: &[Space<'_>]) -> Result<()> {
    let labelled = spaces.iter().map(|space| async move {
        eventually("every object has its slot label", || async {
            let view = space.view();
            for object in LABELLED_KINDS.iter().flat_map(|kind| view.all(kind)) {
                let metadata = &object["metadata"];
                let is_due = metadata["labels"][SLOT_LABEL].is_null() && metadata["deletionTimestamp"].is_null();
                ensure!(!is_due, "{} {}/{} has none", object["kind"], space.name(), object.name());
            }
            Ok(())
        })
        .await?;
        space.take(&Step::of([])).await
    });
    all_of(spaces.len(), labelled).await.map(drop)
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
