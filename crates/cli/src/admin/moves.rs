//! The commands that have the leader move shards or namespaces.

use anyhow::{Result, ensure};
use shoal_api::v1;
use shoal_daemon::FleetFlags;
use shoal_sharding::Namespaces;

use super::{
    Format, Remote, Waiting,
    views::{Outcome, RebalanceView},
};

/// What keeps the shards from being where they belong.
fn why_unsettled(status: &v1::FleetStatus) -> Option<String> {
    let count = |state: &str| status.shards.iter().filter(|shard| shard.state == state).count();
    // A fleet that stands by serves nothing, wherever its shards are.
    let acts = status.manager_leases.iter().any(|lease| lease.held) && status.lease_order != "handback";
    let (moving, waiting, listing) = (count("Moving"), count("Waiting"), if acts { count("Granted") } else { 0 });
    (moving + waiting + listing > 0).then(|| {
        format!("{moving} shards are moving, {waiting} wait for a former owner, and {listing} are being listed")
    })
}

pub async fn drain(fleet: &FleetFlags, name: String, waiting: Waiting) -> Result<()> {
    let mut remote = Remote::new(fleet).await?;
    remote.change(async |mut admin| admin.drain(v1::WorkerName { name: name.clone() }).await).await?;
    let worker = |status: &v1::FleetStatus| status.workers.iter().find(|worker| worker.name == name).cloned();
    let status = remote.until(waiting, |status| {
        ensure!(status.drained.contains(&name), "{name} was undrained meanwhile");
        let slots =
            worker(status).map_or(0, |worker| worker.shards as usize - worker.roles.len().min(worker.shards as usize));
        Ok(why_unsettled(status).or((slots > 0).then(|| format!("{name} still has {slots} slots"))))
    });
    let kept = worker(&status.await?).map(|worker| worker.roles).unwrap_or_default();
    waiting.format.print(&Outcome::new(match kept.join(", ") {
        _ if waiting.no_wait => format!("worker {name} is being drained"),
        roles if roles.is_empty() => format!("worker {name} is drained"),
        roles => format!("worker {name} is drained, but for the roles that no other worker can run: {roles}"),
    }))
}

pub async fn undrain(fleet: &FleetFlags, name: String, waiting: Waiting) -> Result<()> {
    let mut remote = Remote::new(fleet).await?;
    remote.change(async |mut admin| admin.undrain(v1::WorkerName { name: name.clone() }).await).await?;
    remote.until(waiting, |status| Ok(why_unsettled(status))).await?;
    waiting.format.print(&Outcome::new(format!("worker {name} takes shards again")))
}

pub async fn retry(fleet: &FleetFlags, name: String, format: Format) -> Result<()> {
    let remote = Remote::new(fleet).await?;
    remote.change(async |mut admin| admin.retry(v1::NamespaceName { name: name.clone() }).await).await?;
    format.print(&Outcome::new(format!("namespace {name} is served again; one more failure isolates it")))
}

pub async fn rebalance(fleet: &FleetFlags, dry_run: bool, waiting: Waiting) -> Result<()> {
    let (mut remote, request) = (Remote::new(fleet).await?, v1::RebalanceRequest { dry_run });
    let rebalancing = if dry_run {
        remote.ask(async |admin| admin.rebalance(request).await).await?
    } else {
        let rebalancing = remote.change(async |mut admin| admin.rebalance(request).await).await?;
        remote.until(waiting, |status| Ok(why_unsettled(status))).await?;
        rebalancing.into_inner()
    };
    waiting.format.print(&RebalanceView::new(rebalancing, dry_run))
}

pub async fn split(fleet: &FleetFlags, name: String, waiting: Waiting) -> Result<()> {
    let mut remote = Remote::new(fleet).await?;
    remote.change(async |mut admin| admin.split(v1::NamespaceName { name: name.clone() }).await).await?;
    reshaped(&mut remote, &name, true, waiting).await
}

/// With no name, ends sharding by object.
pub async fn merge(fleet: &FleetFlags, name: Option<String>, waiting: Waiting) -> Result<()> {
    let (mut remote, name) = (Remote::new(fleet).await?, name.unwrap_or(Namespaces::ALL.into()));
    remote.change(async |mut admin| admin.merge(v1::NamespaceName { name: name.clone() }).await).await?;
    reshaped(&mut remote, &name, false, waiting).await
}

async fn reshaped(remote: &mut Remote, name: &str, split: bool, waiting: Waiting) -> Result<()> {
    let subject = if name == Namespaces::ALL { "every namespace".to_owned() } else { format!("namespace {name}") };
    let outcome = if split { "split" } else { "merged" };
    let done = remote.until(waiting, |status| {
        let Some(change) = status.reshaping.iter().find(|change| change.namespace == name) else {
            let is_split = status.split_namespaces.iter().any(|it| it == name);
            ensure!(
                is_split == split,
                "{subject} is not {outcome}: it was deleted, or somebody asked for the opposite"
            );
            return Ok(None);
        };
        // A fleet that stands by corrects no slot labels, so the command does not wait for that.
        let acts = status.manager_leases.iter().any(|lease| lease.held) && !status.paused.iter().any(|it| it == "*");
        Ok(match change.step.as_str() {
            "Relabelling" => {
                acts.then(|| format!("{subject} is served again; {} labels are left to correct", change.mislabelled))
            }
            "Halting" => Some(format!("the workers are finishing their writes in {subject}")),
            _ => Some("waiting for every slot to have a healthy owner".to_owned()),
        })
    });
    done.await?;
    waiting
        .format
        .print(&Outcome::new(format!("{subject} is {}{outcome}", if waiting.no_wait { "being " } else { "" })))
}
