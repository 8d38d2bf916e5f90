//! What the Helm chart runs around an install and an uninstall. Its image has no shell and no kubectl.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use clap::Subcommand;
use shoal_api::{ClusterError, Directory, LeaseHandle, StoredPlan};
use shoal_coordinator::STOCK_LEASE;
use shoal_daemon::FleetFlags;
use shoal_sharding::{LeaseOrder, ManagerLeaseKeeper, Orders};
use tokio::time::{Instant, sleep};

use crate::admin::{self, Waiting};

/// A minute less than Helm waits for a hook, so that the cause is in the log by then.
const HOOK_TIMEOUT: Duration = Duration::from_secs(4 * 60);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(200);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Subcommand)]
pub enum Hook {
    /// Take over as soon as the fleet is fit to, unless it has been told to hand back
    Takeover {
        /// As for `shoal takeover`
        #[arg(long)]
        force: bool,
        /// The manager Lease's name
        #[arg(long, value_name = "NAME", default_value = STOCK_LEASE)]
        lease: String,
        #[command(flatten)]
        waiting: Waiting,
    },
    /// Hand back, but carry on as before and fail if kube-controller-manager does not resume
    Handback {
        /// The manager Lease's name
        #[arg(long, value_name = "NAME", default_value = STOCK_LEASE)]
        lease: String,
        #[command(flatten)]
        waiting: Waiting,
    },
    /// Once no coordinator runs, delete the objects that the fleet made for itself
    Purge {
        /// The fleet was a shadow, and so has no fence
        #[arg(long)]
        shadow: bool,
    },
}

impl Hook {
    pub async fn run(self, fleet: &FleetFlags) -> Result<()> {
        let client = fleet.client().await?;
        let directory = fleet.directory(&client, REQUEST_TIMEOUT);
        match self {
            Self::Takeover { force, lease, waiting } => {
                // A fleet that is in control has passed the checks, or was forced past them.
                let force = force || is_fleet(&directory, &holder(&directory, &lease).await?);
                persist(async || take_over(fleet, &directory, force, waiting).await).await
            }
            Self::Handback { lease, waiting } => hand_back(fleet, &directory, &lease, waiting).await,
            Self::Purge { shadow } => persist(async || purge(&client.kube(), &directory, shadow).await).await,
        }
    }
}

/// Repeats `attempt` while pods come and go, and says what stands in its way.
async fn persist(attempt: impl AsyncFn() -> Result<()>) -> Result<()> {
    let (started, mut said) = (Instant::now(), String::new());
    loop {
        let obstacle = match attempt().await {
            Err(error) if started.elapsed() < HOOK_TIMEOUT => error.to_string(),
            outcome => return outcome,
        };
        if obstacle != said {
            eprintln!("waiting: {}", obstacle.lines().map(admin::printable).collect::<Vec<_>>().join("\n    "));
            said = obstacle;
        }
        sleep(RETRY_PAUSE).await;
    }
}

async fn holder(directory: &Directory, lease: &str) -> Result<String> {
    Ok(directory.manager_lease(lease).read().await?.map(|seen| seen.record.holder).unwrap_or_default())
}

/// Whether `holder` is the fleet, under this release or under the one that it is being upgraded from.
fn is_fleet(directory: &Directory, holder: &str) -> bool {
    [directory.identity(), directory.former_identity()].iter().any(|it| ManagerLeaseKeeper::is_fleet(it, holder))
}

/// Argo CD runs this on every sync, and Helm on every upgrade. Neither may undo a person's handback.
async fn take_over(fleet: &FleetFlags, directory: &Directory, force: bool, waiting: Waiting) -> Result<()> {
    if directory.read_plan().await?.and_then(|stored| stored.orders).is_some_and(|orders| orders.hand_back()) {
        println!("the fleet was told to hand back, and stands by until `shoal takeover`");
        return Ok(());
    }
    admin::takeover_unless(fleet, force, waiting, Orders::hand_back).await
}

async fn hand_back(fleet: &FleetFlags, directory: &Directory, name: &str, waiting: Waiting) -> Result<()> {
    let (lease, was_acting) = (directory.manager_lease(name), is_fleet(directory, &holder(directory, name).await?));
    // A fleet that never started has no plan.
    let stored = directory.read_plan().await?;

    let attempt = async {
        if stored.is_some() {
            admin::handback(fleet, waiting).await?;
        }
        // Under another Lease the fleet ran beside stock, and nobody is waiting for that one.
        if name != STOCK_LEASE {
            return Ok(());
        }
        let successor = holder(directory, name).await?;
        if successor.is_empty() || is_fleet(directory, &successor) || !is_renewed(&lease).await? {
            bail!(
                "no kube-controller-manager has taken Lease {name}, so the cluster would have no manager: start one, \
                 and uninstall again"
            );
        }
        Ok(())
    };
    let outcome = attempt.await;
    if let (Err(_), Some(stored)) = (&outcome, stored) {
        let earlier = stored.orders.and_then(|orders| orders.lease);
        persist(async || call_off(directory, earlier, was_acting).await).await?;
    }
    outcome
}

/// Withdraws the order to hand back. A fleet that was acting needs a takeover, as it leaves a free Lease alone.
async fn call_off(directory: &Directory, earlier: Option<LeaseOrder>, was_acting: bool) -> Result<()> {
    let Some(StoredPlan { orders: Some(mut orders), version, .. }) = directory.read_plan().await? else {
        return Ok(());
    };
    orders.serial = orders.serial.saturating_add(1);
    orders.lease = if was_acting { Some(LeaseOrder::Takeover(orders.serial)) } else { earlier };
    directory.write_parts(None, Some(&orders), Some(&version)).await?;
    Ok(())
}

async fn purge(client: &kube::Client, directory: &Directory, is_shadow: bool) -> Result<()> {
    if is_renewed(&directory.coordinator_lease()).await? {
        bail!("a coordinator still runs, and would make the fleet's objects again");
    }
    let (fleet, namespace) = (directory.fleet(), directory.namespace());
    let fence = ["validatingadmissionpolicybindings", "validatingadmissionpolicies"]
        .map(|resource| format!("/apis/admissionregistration.k8s.io/v1/{resource}/{}", directory.fence().name()));
    let secrets = directory.secret_names().map(|name| format!("/api/v1/namespaces/{namespace}/secrets/{name}"));
    // The coordinators' Lease goes last. While it exists, a new fleet takes a missing plan for a lost one, and waits
    // out the timer.
    let leases = ["plan", "manager", "coordinator"].map(|name| directory.lease_path(&fleet.object_name(name)));
    let former_plan = format!("/api/v1/namespaces/{namespace}/configmaps/{}", directory.plan_name());
    for path in fence.into_iter().filter(|_| !is_shadow).chain(secrets).chain([former_plan]).chain(leases) {
        match client.request_text(http::Request::delete(&path).body(Vec::new())?).await {
            Ok(_) => println!("deleted {path}"),
            Err(kube::Error::Api(status)) if status.is_not_found() => {}
            Err(error) => return Err(anyhow!("cannot delete {path}: {error}")),
        }
    }
    Ok(())
}

/// Whether anybody renews or takes a Lease, in the time that it needs to run out and a standby to notice.
async fn is_renewed(lease: &LeaseHandle) -> Result<bool, ClusterError> {
    let Some(first) = lease.read().await? else { return Ok(false) };
    let started = Instant::now();
    while started.elapsed() < first.record.duration.mul_f64(1.5) {
        sleep(POLL).await;
        if lease.read().await?.is_some_and(|seen| seen.record.renewal != first.record.renewal) {
            return Ok(true);
        }
    }
    Ok(false)
}
