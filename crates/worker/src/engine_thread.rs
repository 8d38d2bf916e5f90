//! A thread and a connection for the controllers alone.
//!
//! A reconcile can keep its thread busy, the [executor](shoal_runtime::executor) naps, and a long list fills a
//! connection. Heartbeats and the reads that keep the timer running must wait behind none of them.

use std::io;

use shoal_api::Directory;
use shoal_runtime::{Client, ClientOptions, Health, Permission, PreflightError, executor};
use shoal_sharding::Timers;
use tokio::{runtime::Handle, sync::oneshot};
use tokio_util::task::AbortOnDropHandle;

/// Where a worker's engines run. The thread ends when this is dropped.
pub struct EngineThread {
    /// What to give the [`Worker`](crate::Worker).
    pub executor: Handle,
    /// What to give its engines. The first request on a connection decides which thread drives that, so make none
    /// from another.
    pub client: Client,
    _stop: oneshot::Sender<()>,
}

impl EngineThread {
    /// Starts the thread, and reads the kubeconfig there.
    pub async fn start(options: ClientOptions) -> io::Result<Self> {
        let ((report, started), (stop, stopped)) = (oneshot::channel(), oneshot::channel());
        let run = move || {
            let runtime = match executor() {
                Ok(runtime) => runtime,
                Err(error) => return drop(report.send(Err(error))),
            };
            runtime.block_on(async {
                let client = Client::connect(&options).await.map_err(io::Error::other);
                report.send(client.map(|client| Self { executor: Handle::current(), client, _stop: stop })).ok();
                stopped.await.ok();
            });
        };
        std::thread::Builder::new().name("controllers".into()).spawn(run)?;
        started.await.map_err(io::Error::other)?
    }

    /// [`Client::redial_when_stuck`], on the thread and for as long as that runs.
    pub fn redial_when_stuck(&self, directory: &Directory, timers: Timers) {
        self.executor.spawn(self.client.clone().redial_when_stuck(directory.probe_path(), timers));
    }

    /// [`Client::preflight`], on the thread. That opens the connection which an engine's first lists then share.
    pub async fn preflight(&self, needed: Vec<Permission>, health: &Health) -> Result<(), PreflightError> {
        let (client, health) = (self.client.clone(), health.clone());
        let check = self.executor.spawn(async move { client.preflight(&needed, &health).await });
        // The thread outlives this borrow, so only a panic can end the task early.
        AbortOnDropHandle::new(check).await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    }
}
