//! The same work under more and more workers.

use std::time::Duration;

use anyhow::{Result, ensure};
use shoal_testbed::Manager;
use tokio::time::sleep;

use super::Scene;
use crate::workload::{App, for_each};

/// A shard's load includes the work of most of the last minute. After this long, that of the last phase has left it.
const LOAD_MEMORY: Duration = Duration::from_secs(30);

impl Scene<'_> {
    pub(super) async fn scale_out(&self) -> Result<()> {
        let manager = self.stage.local()?.manager()?;
        let Manager::Shoal(fleet) = &*manager else {
            eprintln!("Stock has no workers, and so sits out scale-out");
            return Ok(());
        };
        for workers in &self.options.scale {
            fleet.resize(workers.get()).await?;
            if workers.get() > 1 {
                sleep(LOAD_MEMORY).await;
            }
            fleet.cli().run("rebalance").await?;
            fleet.wait_settled().await?;
            self.stage.wait_quiet().await?;
            self.stage.phase(&format!("workers-{workers}"), self.replace_a_pod_of_each()).await?;
        }
        Ok(())
    }

    async fn replace_a_pod_of_each(&self) -> Result<()> {
        let victims: Vec<_> = self.apps.iter().map(|app| Ok((app, self.any_pod(app)?))).collect::<Result<_>>()?;
        for_each(&victims, |(app, pod)| async move {
            self.stage.observer.stopwatch.requesting(&app.namespace, &app.name);
            self.stage.target.objects(&app.namespace).delete("pod", pod).await
        })
        .await?;
        let is_whole = |(app, pod): &(&App, String)| {
            ensure!(self.has_replaced(app, pod), "{} lacks a pod", app.name);
            self.stage.observer.check(app, &self.images[0])
        };
        self.stage.wait_for_each("Deployments", &victims, is_whole).await
    }
}
