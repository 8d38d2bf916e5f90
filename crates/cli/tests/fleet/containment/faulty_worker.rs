//! A worker whose one controller misbehaves on request. This test program becomes it when it is given [`FLAG`].
//!
//! The controller reconciles the ConfigMaps whose label [`FLEET`] names its fleet. Unless their label [`FAULT`] has
//! it misbehave, it writes the worker's name into their label [`SEEN_BY`].

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::Context as _;
use clap::Parser;
use rustix::process::{Resource, Rlimit, Signal, getpid, kill_process, setrlimit};
use serde_json::json;
use shoal_api::Directory;
use shoal_runtime::{
    Cache, Change, Client, ClientOptions, Context, Controller, Engine, Health, Kind, Meta, Object, ObjectKey, Patch,
    Reach, Registration, Scope,
};
use shoal_sharding::{FleetName, Timers};
use shoal_worker::{EngineThread, Worker};
use tokio::sync::watch;

pub const FLAG: &str = "--faulty-worker";

pub const FLEET: &str = "fleet";
/// `die`, `spin` or `hang`.
pub const FAULT: &str = "fault";
/// If it is given, the fault strikes only on this worker.
pub const ONLY_ON: &str = "only-on";
pub const SEEN_BY: &str = "seen-by";

/// Those of [`shoal_testbed::SHORT_TIMERS`].
pub fn timers() -> Timers {
    Timers::new(Duration::from_secs(6), Duration::from_secs(4), Duration::from_millis(400)).expect("they are in order")
}

const CONFIG_MAP: Kind = Kind::namespaced("", "v1", "ConfigMap", "configmaps");

/// What the testbed gives an operator.
#[derive(Parser)]
struct Flags {
    #[arg(long)]
    faulty_worker: bool,
    #[arg(long)]
    kubeconfig: PathBuf,
    #[arg(long)]
    name: String,
    #[arg(long)]
    namespace: String,
    #[arg(long)]
    metrics_listen: String,
    /// How many bytes more than at its start the process may allocate.
    #[arg(long)]
    spare_memory: Option<u64>,
}

/// Unlike the runtime's own `Metadata`, it keeps the labels.
#[derive(serde::Deserialize)]
struct ConfigMap {
    #[serde(rename = "metadata")]
    meta: Meta,
}

impl Object for ConfigMap {
    fn meta(&self) -> &Meta {
        &self.meta
    }
}

struct Faulty {
    worker: String,
    objects: Cache<ConfigMap>,
}

impl Controller for Faulty {
    const NAME: &'static str = "faulty";
    const ACCOUNT: Option<&'static str> = None;
    const SCOPE: Scope = Scope::Home;

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> shoal_runtime::Result {
        let Some(object) = self.objects.get(key) else { return Ok(()) };
        let label = |name| object.meta.labels.get(name);
        let strikes = label(ONLY_ON).is_none_or(|worker| *worker == *self.worker);
        match label(FAULT).filter(|_| strikes).map(|fault| fault.to_string()).as_deref() {
            // As the OOM killer does.
            Some("die") => kill_process(getpid(), Signal::KILL).expect("a process may end itself"),
            Some("spin") => loop {
                std::thread::park();
            },
            Some("hang") => std::future::pending().await,
            _ if label(SEEN_BY).is_some() => {}
            _ => {
                let patch = Patch::Merge(json!({"metadata": {"labels": {SEEN_BY: self.worker}}}));
                cx.api_for(&CONFIG_MAP).patch(&object.meta, patch).await?;
            }
        }
        Ok(())
    }
}

pub fn main() -> anyhow::Result<()> {
    shoal_runtime::executor()?.block_on(serve(Flags::parse()))
}

/// An allocation beyond the limit fails, and that aborts the process.
fn limit_memory(spare: u64) -> anyhow::Result<()> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let data = status.lines().find_map(|line| line.strip_prefix("VmData:")?.strip_suffix("kB"));
    let used = data.context("the kernel does not tell")?.trim().parse::<u64>()? << 10;
    for (resource, limit) in [(Resource::Core, 0), (Resource::Data, used + spare)] {
        setrlimit(resource, Rlimit { current: Some(limit), maximum: Some(limit) })?;
    }
    Ok(())
}

async fn serve(Flags { kubeconfig, name, namespace, spare_memory, .. }: Flags) -> anyhow::Result<()> {
    let options = ClientOptions { kubeconfig: Some(kubeconfig), context: None, server: None, user_agent: name.clone() };
    let (client, thread) = (Client::connect(&options).await?, EngineThread::start(options).await?);
    let directory = Directory::new(client.kube(), namespace.clone(), FleetName::default(), timers().permit() / 2);
    let worker = name.clone();
    let controller = Registration::new(move |setup| {
        let objects = setup.watch_kind(CONFIG_MAP, Reach::Share, move |change: Change<&ConfigMap>, keys| {
            let meta = &change.latest().meta;
            keys.add_all(meta.labels.get(FLEET).is_some_and(|fleet| *fleet == *namespace).then(|| meta.key()));
        });
        Faulty { worker, objects }
    });
    let health = Health::default();
    let engine = Engine::start(thread.client.clone(), Default::default(), vec![controller], health.clone());
    let worker = Worker {
        name,
        manager_lease: directory.namespace().into(),
        directory,
        timers: timers(),
        controllers: watch::Sender::new(engine.into()),
        executor: thread.executor.clone(),
        weight: 1,
        canary: Default::default(),
        flags: BTreeMap::new(),
        health,
    };
    spare_memory.into_iter().try_for_each(limit_memory)?;
    Ok(worker.run_fencing(Vec::new(), std::future::pending()).await?)
}
