//! Giving orders. They go into the plan's Lease, where workers read them, so no coordinator is needed.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use shoal_api::{ClusterError, StoredPlan};
use shoal_controllers::CONTROLLERS;
use shoal_daemon::FleetFlags;
use shoal_sharding::{FleetName, MAX_ORDERS_BYTES, Orders, Plan, Timers};
use tokio::time::{Instant, sleep, timeout_at};

use super::{Remote, Waiting, views::Outcome};

const POLL: Duration = Duration::from_millis(100);

/// The leader writes the same Lease, but seldom twice in a row.
const ATTEMPTS: usize = 20;

/// Orders that have been stored.
pub(super) struct StoredOrders {
    pub orders: Orders,
    /// The plan that they were stored beside, unless it could not be read.
    pub plan: Option<Plan>,
    at: Instant,
}

/// A controller's name, from any of stock's spellings. A fleet of another name may be a custom operator's, whose
/// controllers only its workers know.
pub fn controller(text: &str, fleet: &FleetName) -> Result<String, String> {
    let descriptor = CONTROLLERS.iter().find(|it| it.answers_to(text));
    if descriptor.is_none() && *fleet != FleetName::default() {
        return Ok(text.to_owned());
    }
    let choices = || CONTROLLERS.iter().map(|it| it.name).collect::<Vec<_>>().join(", ");
    descriptor.map(|it| it.name.to_owned()).ok_or_else(|| format!("choose from: {}", choices()))
}

pub async fn pause(fleet: &FleetFlags, controller: Option<String>, waiting: Waiting) -> Result<()> {
    let mut remote = Remote::new(fleet).await?;
    if let Some(name) = controller.as_ref().filter(|name| CONTROLLERS.iter().all(|it| it.name != *name)) {
        let run: BTreeSet<_> =
            remote.status().await?.workers.into_iter().flat_map(|worker| worker.controllers).collect();
        ensure!(run.contains(name), "no worker runs {name:?}; they run: {}", Vec::from_iter(run).join(", "));
    }
    let given = give(&remote, |orders| {
        orders.paused.insert(controller.clone().unwrap_or(Orders::ALL.into()));
        ensure!(
            controller.is_none() || serde_json::to_string(orders)?.len() <= MAX_ORDERS_BYTES,
            "the orders may take {MAX_ORDERS_BYTES} bytes: resume some controllers, or pause them all with no name"
        );
        Ok(())
    });
    announce(given.await?, &mut remote, waiting, controller.as_deref(), "paused").await
}

pub async fn resume(fleet: &FleetFlags, controller: Option<String>, waiting: Waiting) -> Result<()> {
    let mut remote = Remote::new(fleet).await?;
    if controller.is_none()
        && let Some(StoredPlan { orders: None, version, .. }) = remote.directory.read_plan().await?
    {
        eprintln!("warning: replacing damaged orders; repeat any takeover or handback");
        remote.directory.write_parts(None, Some(&Orders::default()), Some(&version)).await?;
    }
    let given = give(&remote, |orders| {
        match &controller {
            Some(_) if orders.paused.contains(Orders::ALL) => {
                bail!("the whole fleet is paused: resume it with no name")
            }
            Some(name) => drop(orders.paused.remove(name)),
            None => orders.paused.clear(),
        }
        Ok(())
    });
    announce(given.await?, &mut remote, waiting, controller.as_deref(), "resumed").await
}

async fn announce(
    given: StoredOrders,
    remote: &mut Remote,
    waiting: Waiting,
    who: Option<&str>,
    state: &str,
) -> Result<()> {
    if !waiting.no_wait {
        given.followed(remote).await;
    }
    waiting.format.print(&Outcome::new(format!("{} is {state}", who.unwrap_or("every controller"))))
}

/// Stores the orders as `change` leaves them.
pub(super) async fn give(remote: &Remote, change: impl Fn(&mut Orders) -> Result<()>) -> Result<StoredOrders> {
    let directory = &remote.directory;
    for _ in 0..ATTEMPTS {
        let Some(StoredPlan { plan, orders, version }) = directory.read_plan().await? else {
            let (fleet, namespace) = (directory.fleet(), directory.namespace());
            ensure!(
                !matches!(directory.read_former_plan().await, Ok(Some(_))),
                "fleet {fleet} still keeps its plan in a ConfigMap: use the `shoal` of its release, or wait until a \
                 coordinator of this one leads"
            );
            bail!("there is no fleet {fleet} in namespace {namespace}: check --fleet and --namespace");
        };
        let plan = plan.ok();
        let mut orders = orders.context("the stored orders are damaged: `shoal resume` replaces them")?;
        // The resourceVersion, unlike a counter, exceeds the serial of any orders that were lost, which workers may
        // still report.
        orders.serial = version.parse().unwrap_or(0).max(orders.serial.saturating_add(1));
        change(&mut orders)?;
        match directory.write_parts(None, Some(&orders), Some(&version)).await {
            Err(ClusterError::Conflict(_)) => {}
            written => return Ok(written.map(|_| StoredOrders { orders, plan, at: Instant::now() })?),
        }
    }
    bail!("the plan keeps changing: try again")
}

impl StoredOrders {
    /// Returns once no worker acts on earlier orders: when the leader says so, or else when every timer has run out,
    /// since a worker may write only for so long after reading them.
    pub async fn followed(&self, remote: &mut Remote) {
        let timer = self.plan.as_ref().and_then(Plan::longest_timer).unwrap_or(Timers::default().permit());
        let confirmed = async {
            while !remote.status().await.is_ok_and(|status| {
                let mut serials = status.workers.iter().map(|worker| worker.orders).chain([status.orders]);
                serials.all(|serial| serial >= self.orders.serial)
                    && status.shards.iter().all(|it| it.state != "Waiting")
            }) {
                sleep(POLL).await;
            }
        };
        timeout_at(self.at + Timers::outlasting(timer), confirmed).await.ok();
    }
}
