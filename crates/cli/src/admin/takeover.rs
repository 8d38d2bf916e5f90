//! `shoal takeover` and `shoal handback`.

use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use shoal_api::{ClusterError, v1};
#[cfg(test)]
use shoal_coordinator::STOCK_LEASE;
use shoal_daemon::FleetFlags;
use shoal_sharding::{LeaseOrder, ManagerLeaseKeeper, Orders};
use tokio::time::{Instant, sleep};

use super::{
    Remote, Waiting,
    cluster::items,
    doctor::{
        StockPod,
        coverage::{NODE_IPAM, missing_controllers},
        parity,
    },
    lease::manager_leases,
    orders::give,
    printable,
    skew::Skew,
    views::Outcome,
};

const POLL: Duration = Duration::from_millis(200);

pub async fn takeover(fleet: &FleetFlags, force: bool, waiting: Waiting) -> Result<()> {
    takeover_unless(fleet, force, waiting, |_| false).await
}

/// A takeover that fails if `binding` holds for the current orders. That is checked within the conditional write, so a
/// concurrent order is not overwritten.
pub async fn takeover_unless(
    fleet: &FleetFlags,
    force: bool,
    waiting: Waiting,
    binding: impl Fn(&Orders) -> bool,
) -> Result<()> {
    let mut remote = Remote::new(fleet).await?;
    let status = remote.status().await?;
    // All that a shadow can take is its own Lease, after a handback.
    ensure!(
        !status.shadow || status.lease_order == "handback",
        "a shadow cannot take over: install a fleet without --shadow"
    );
    let is_synced = |worker: &v1::WorkerStatus| matches!(worker.state.as_str(), "Standby" | "Active" | "Drained");
    ensure!(status.workers.iter().any(is_synced), "no worker is ready to take over: see `shoal workers`");
    if !force {
        check_version(&remote, &status).await?;
        let gaps = gaps(&status, nodes_have_ranges(&remote).await?);
        ensure!(
            gaps.is_empty(),
            "not everything would be served:\n{}\ncorrect the workers' flags, or use --force",
            gaps.join("\n")
        );
        check_flags(&remote, &status).await?;
    }

    let given = give(&remote, |orders| {
        ensure!(!binding(orders), "somebody has called the takeover off");
        orders.lease = Some(LeaseOrder::Takeover(orders.serial));
        Ok(())
    });
    let serial = given.await?.orders.serial;
    let done = remote.until(waiting, |status| {
        if status.orders < serial {
            return Ok(Some("waiting for the leader to read the order".into()));
        }
        ensure!(status.lease_order == "takeover", "somebody has called the takeover off");
        Ok(match status.manager_leases.iter().find(|lease| !lease.held) {
            Some(lease) => Some(format!("waiting until the last holder of Lease {} must have stopped", lease.name)),
            None if status.manager_leases.is_empty() => Some("no worker is ready".into()),
            None => (status.unserved > 0).then(|| format!("{} shards are not served yet", status.unserved)),
        })
    });
    done.await?;
    waiting.format.print(&Outcome::new(if waiting.no_wait {
        "the fleet is taking over"
    } else {
        "the fleet has taken over"
    }))
}

/// Fails if the API servers' version calls for a forced takeover.
async fn check_version(remote: &Remote, status: &v1::FleetStatus) -> Result<()> {
    let servers = match status.oldest_server.parse() {
        Ok(planned) => planned,
        Err(_) => remote.client.version().await?,
    };
    let Some(skew) = Skew::beside(servers, status) else { return Ok(()) };
    bail!("{skew}: to take over anyway, use --force, or the chart's forceTakeover")
}

/// Fails if stock's pods have flags under which the cluster behaves differently than it would under the fleet.
async fn check_flags(remote: &Remote, status: &v1::FleetStatus) -> Result<()> {
    if !parity::replaces_stock(status) {
        return Ok(());
    }
    let stock = match StockPod::list(&remote.cluster()).await {
        Err(ClusterError::Refused(_, said)) => {
            eprintln!("warning: stock's flags are not compared with the fleet's: {}", printable(&said));
            return Ok(());
        }
        listed => listed?,
    };
    let changes = Vec::from_iter(parity::changes(&stock, status)).join("\n");
    ensure!(changes.is_empty(), "behaviour would change:\n{changes}\ncorrect the workers' flags, or use --force");
    Ok(())
}

/// What stock, with its usual flags, does and this fleet would not.
fn gaps(status: &v1::FleetStatus, nodes_have_ranges: bool) -> Vec<String> {
    let missing = missing_controllers(status, nodes_have_ranges).into_iter();
    let missing = missing.map(|(name, lacking)| format!("{name} does not run on {}", lacking.join(", ")));
    let vacant = status.vacant_roles.iter().map(|vacancy| format!("{}: {}", vacancy.role, vacancy.reason));
    let paused =
        status.paused.iter().map(|name| format!("{} is paused", if name == Orders::ALL { "the fleet" } else { name }));
    missing.chain(vacant).chain(paused).collect()
}

/// Whether something hands out pod ranges, as far as the first few Nodes tell.
async fn nodes_have_ranges(remote: &Remote) -> Result<bool> {
    let nodes = remote.cluster().get("/api/v1/nodes?limit=20").await;
    let nodes = nodes.map_err(|error| anyhow!("cannot tell whether {NODE_IPAM} is needed: {error}; use --force"))?;
    Ok(items(&nodes.unwrap_or_default()["items"]).iter().any(|node| node["spec"]["podCIDR"].is_string()))
}

pub async fn handback(fleet: &FleetFlags, waiting: Waiting) -> Result<()> {
    let mut remote = Remote::new(fleet).await?;
    let given = give(&remote, |orders| {
        orders.lease = Some(LeaseOrder::Handback);
        Ok(())
    });
    let given = given.await?;
    if waiting.no_wait {
        return waiting.format.print(&Outcome::new("the fleet is stopping, and will let its Lease run out"));
    }
    given.followed(&mut remote).await;

    let leases = manager_leases(given.plan.as_ref());
    let mut outcome = Outcome::new("the fleet stands by");
    for lease in leases.into_iter().filter(|lease| *lease != remote.directory.private_lease()) {
        match release(&remote, lease, given.plan.is_some()).await? {
            Some(holder) => outcome = outcome.with_holder(lease, holder),
            None => eprintln!(
                "warning: no other manager has taken Lease {}, so nothing is reconciled: start one, or run `shoal takeover`",
                printable(lease)
            ),
        }
    }
    waiting.format.print(&outcome)
}

/// Spares the next manager the wait for the Lease to run out, if the fleet is known to have stopped. Returns who takes
/// it, if anybody soon does.
async fn release(remote: &Remote, key: &str, has_stopped: bool) -> Result<Option<String>> {
    let (directory, started) = (&remote.directory, Instant::now());
    let (lease, identity) = (directory.manager_lease(key), directory.identity());
    loop {
        let Some(seen) = lease.read().await? else { return Ok(None) };
        let holder = &seen.record.holder;
        let mut patience = seen.record.duration;
        if *holder == identity && has_stopped {
            let orders = directory.read_plan().await?.and_then(|stored| stored.orders);
            ensure!(orders.is_some_and(|orders| orders.hand_back()), "somebody has called the handback off");
            match lease.release(&seen).await {
                Ok(()) | Err(ClusterError::Conflict(_)) => {}
                Err(error) => return Err(error.into()),
            }
        } else if ManagerLeaseKeeper::is_fleet(&identity, holder) {
            // A worker may still be writing, so the Lease has to expire by itself.
            patience *= 2;
        } else if !holder.is_empty() {
            return Ok(Some(holder.clone()));
        }
        if started.elapsed() > patience {
            return Ok(None);
        }
        sleep(POLL).await;
    }
}

#[test]
fn a_takeover_is_held_to_what_stock_would_run() {
    let all = || shoal_controllers::CONTROLLERS.iter().map(|it| it.name.to_owned()).filter(|name| name != NODE_IPAM);
    let worker = |name: &str, controllers| v1::WorkerStatus { name: name.into(), controllers, ..Default::default() };
    let mut status = v1::FleetStatus {
        manager_leases: vec![v1::ManagerLease { name: STOCK_LEASE.into(), ..Default::default() }],
        workers: vec![worker("a", all().collect()), worker("b", all().filter(|name| name != "job").collect())],
        ..Default::default()
    };
    assert_eq!(gaps(&status, true), ["job does not run on b", "node-ipam does not run on a, b"]);
    status.workers = vec![worker("a", vec!["job".into()])];
    assert!(gaps(&status, false).contains(&"deployment does not run on a".to_owned()));
    status.manager_leases[0].name = "beside-stock".into();
    assert!(gaps(&status, true).is_empty());
}
