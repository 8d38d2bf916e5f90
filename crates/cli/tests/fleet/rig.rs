//! A test's own fleet, with short timers, and ways to look inside it.

use std::{
    collections::BTreeMap,
    ops::Deref,
    process::Command,
    sync::atomic::{AtomicUsize, Ordering},
};

use shoal_api::Directory;
use shoal_sharding::{FleetName, Plan};
use shoal_testbed::{Fleet, FleetOptions, Identity, Member, MemberSpec, Objects, Process, Proxy, harness::prelude::*};
use tokio::sync::{Semaphore, SemaphorePermit};

pub const SHOAL: &str = env!("CARGO_BIN_EXE_shoal");

/// The timer that [`TIMER_FLAGS`] give.
pub const TIMER: Duration = Duration::from_secs(4);
pub const TIMER_FLAGS: [&str; 3] = shoal_testbed::SHORT_TIMERS;

pub const NO_CONTROLLERS: &str = "--controllers=";

/// Each fleet is several processes with deadlines to meet.
static FLEETS: Semaphore = Semaphore::const_new(4);

/// Dereferences to its [`Fleet`], and prints the fleet's logs if it is dropped before [`Rig::finish`].
pub struct Rig {
    fleet: Fleet,
    pub directory: Directory,
    finished: bool,
    _turn: SemaphorePermit<'static>,
}

impl Deref for Rig {
    type Target = Fleet;

    fn deref(&self) -> &Fleet {
        &self.fleet
    }
}

/// A fleet that runs every controller, under a manager Lease named after the test's namespace.
pub fn options(t: &Context, coordinators: usize, workers: usize) -> FleetOptions {
    let timers = TIMER_FLAGS.map(String::from);
    let lease = format!("--leader-elect-resource-name={}", t.namespace());
    FleetOptions {
        coordinators,
        workers,
        namespace: t.namespace().into(),
        coordinator_args: timers.to_vec(),
        worker_args: timers.into_iter().chain([lease]).collect(),
        ..FleetOptions::new(SHOAL)
    }
}

/// The same with no controllers, so that it disturbs no other test.
pub fn idle_options(t: &Context, coordinators: usize, workers: usize) -> FleetOptions {
    let mut options = options(t, coordinators, workers);
    options.worker_args.push(NO_CONTROLLERS.into());
    options
}

/// The objects of the test's fleet, which need not be running.
pub fn directory(t: &Context) -> Directory {
    Directory::new(t.client(), t.namespace().into(), FleetName::default(), Duration::from_secs(30))
}

/// Starts `shoal` with just these arguments, as an administrator unless they name a kubeconfig.
pub fn spawn(t: &Context, arguments: &[&str]) -> Result<Process> {
    static SPAWNED: AtomicUsize = AtomicUsize::new(0);
    let mut command = Command::new(SHOAL);
    command.args(arguments);
    if !arguments.iter().any(|argument| argument.starts_with("--kubeconfig")) {
        command.arg("--kubeconfig").arg(t.cluster().kubeconfig());
    }
    // A log of its own.
    t.cluster().spawn(&t.unique(&SPAWNED.fetch_add(1, Ordering::Relaxed).to_string()), &mut command)
}

/// Waits for a process to fail without a panic, and to say each of `phrases`.
pub async fn expect_failure(process: &Process, phrases: &[&str]) -> Result<()> {
    let status = eventually("it exits", || async { process.exit_status().with_context(|| process.log()) }).await?;
    let log = process.log();
    ensure!(matches!(status.code(), Some(1 | 2)), "it ended with {status}: {log}");
    ensure!(log.contains("error: ") && phrases.iter().all(|phrase| log.contains(phrase)), "no {phrases:?} in: {log}");
    Ok(())
}

/// Deletes a namespace's default ServiceAccount, and waits for a manager to make another.
pub async fn expect_repair(namespace: &Objects) -> Result<()> {
    let old = namespace.wait_for("serviceaccount", "default", |_| true).await?;
    namespace.delete("serviceaccount", "default").await?;
    namespace.wait_for("serviceaccount", "default", |new| new.uid() != old.uid()).await.map(drop)
}

/// Deletes a namespace and forces its finalizer off, which leaves its objects behind.
pub async fn force_away(t: &Context, namespace: &str) -> Result<()> {
    t.delete("namespace", namespace).await?;
    let finalized = t.get("namespace", namespace).await?.with(json!({"spec": {"finalizers": []}}));
    let finalize = http::Request::put(format!("/api/v1/namespaces/{namespace}/finalize"));
    let finalize = finalize.header("content-type", "application/json").body(serde_json::to_vec(&finalized)?)?;
    t.client().request_text(finalize).await?;
    t.wait_gone("namespace", namespace).await
}

pub async fn metric(member: &Member, name: &str) -> Result<f64> {
    member.metrics().await?.sum(name, &[]).with_context(|| format!("{} has no metric {name}", member.name()))
}

pub async fn wait_metric(member: &Member, name: &str, wanted: f64) -> Result<()> {
    eventually(&format!("{name} is {wanted} on {}", member.name()), || async {
        let value = metric(member, name).await?;
        ensure!(value == wanted, "it is {value}");
        Ok(())
    })
    .await
}

impl Rig {
    /// Starts a fleet, and does not wait.
    pub async fn spawn(t: &Context, options: FleetOptions) -> Result<Self> {
        let turn = FLEETS.acquire().await?;
        Ok(Self { fleet: Fleet::spawn(t.cluster(), options)?, directory: directory(t), finished: false, _turn: turn })
    }

    /// Starts a fleet, and waits until every worker serves.
    pub async fn start(t: &Context, options: FleetOptions) -> Result<Self> {
        let rig = Self::spawn(t, options).await?;
        rig.wait_all_serving().await?;
        Ok(rig)
    }

    /// Starts a coordinator, and one worker with these further `flags` whose requests pass through a fault proxy.
    pub async fn behind_proxy(t: &Context, flags: &[&str]) -> Result<(Self, Proxy)> {
        let proxy = Proxy::start(t.cluster(), &Identity::member("proxied")).await?;
        let rig = Self::spawn(t, options(t, 1, 0)).await?;
        let args = flags.iter().map(ToString::to_string).collect();
        rig.add(MemberSpec { kubeconfig: Some(proxy.kubeconfig().into()), args, ..MemberSpec::worker("proxied") })?;
        rig.wait_all_serving().await?;
        Ok((rig, proxy))
    }

    /// Ends a test that has passed, unless a process has exited by itself.
    pub fn finish(mut self) -> Result<()> {
        self.members().iter().try_for_each(|member| member.process().check())?;
        self.finished = true;
        Ok(())
    }

    /// What an admin command prints as JSON.
    pub async fn json(&self, line: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.cli().run(&format!("{line} -o json")).await?)?)
    }

    /// Runs an admin command that must fail, and say `cause`.
    pub async fn expect_refusal(&self, line: &str, cause: &str) -> Result<()> {
        let output = self.cli().output(&line.split(' ').collect::<Vec<_>>()).await?;
        ensure!(!output.status.success() && output.stderr.contains(cause), "`shoal {line}` said {output:?}");
        Ok(())
    }

    /// The stored plan.
    pub async fn plan(&self) -> Result<Plan> {
        Ok(self.directory.read_plan().await?.context("there is no plan")?.plan?)
    }

    /// Waits until the stored plan gives every shard to others than `worker`.
    pub async fn wait_replaced(&self, worker: &str) -> Result<()> {
        eventually(&format!("{worker} is replaced"), || async {
            let (owners, waiting) = (self.owners().await?, self.plan().await?.waiting());
            ensure!(owners.values().all(|owner| owner != worker) && waiting.is_empty(), "{owners:?}");
            Ok(())
        })
        .await
    }

    /// The name of the worker that the stored plan gives each shard to.
    pub async fn owners(&self) -> Result<BTreeMap<shoal_sharding::Shard, String>> {
        let plan = self.plan().await?;
        let members = plan.members().iter();
        Ok(members
            .flat_map(|(epoch, member)| plan.shards_of(*epoch).iter().map(|shard| (shard, member.name.clone())))
            .collect())
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        for member in self.members().iter().filter(|_| !self.finished) {
            eprintln!("--- {} of {} ---\n{}", member.name(), self.directory.namespace(), member.process().log_tail(""));
        }
    }
}
