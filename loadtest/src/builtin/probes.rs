//! Takes pods away from running apps, and times what the manager does about it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

use super::Scene;
use crate::workload::App;

/// The first of the three zones that the nodes are dealt out to.
const DOOMED_ZONE: &str = "zone-0";
const ZONES: usize = 3;

/// Lets the writes that follow one probe end before the next.
const REST: Duration = Duration::from_millis(50);

/// About what stock needs to come to rest after a probe. Were a faster manager probed faster, one garbage collection in
/// the API server would hit more of its samples, and so set its p99.
const PACE: Duration = Duration::from_secs(1);

impl Scene<'_> {
    pub(super) async fn quiet(&self) -> Result<()> {
        let (observer, nodes) = (&self.stage.observer, &self.stage.local()?.nodes);
        let probes = async {
            let progress = self.stage.progress("probes", self.options.samples.get());
            let mut turns = interval(PACE);
            turns.set_missed_tick_behavior(MissedTickBehavior::Delay);
            for app in progress.wrap_iter(self.apps.iter().cycle().take(self.options.samples.get())) {
                turns.tick().await;
                self.until(|| observer.check(app, &self.images[0]).is_ok()).await?;
                let pod = self.any_pod(app)?;
                sleep(REST).await;

                let withdrawn = self.until(|| !observer.publishes(app, |name, _| name == pod));
                self.time("endpoint-withdrawn", nodes.set_ready(&app.namespace, &pod, false), withdrawn).await?;
                sleep(REST).await;

                let objects = self.stage.target.objects(&app.namespace);
                let replaced = self.until(|| self.has_replaced(app, &pod));
                self.time("pod-replaced", objects.delete("pod", &pod), replaced).await?;
                self.until(|| observer.pods(app).iter().all(|pod| pod.is_ready)).await?;
            }
            self.wait_running(&self.apps, &self.images[0]).await
        };
        self.stage.phase("quiet", probes).await
    }

    pub(super) async fn zone_outage(&self) -> Result<()> {
        let (observer, nodes) = (&self.stage.observer, &self.stage.local()?.nodes);
        ensure!(self.size.nodes.get() as usize >= ZONES, "a zone outage needs {ZONES} nodes");
        let doomed: Vec<_> = (0..self.size.nodes.get()).step_by(ZONES).map(|index| format!("node-{index}")).collect();
        let outage = async {
            doomed.iter().try_for_each(|node| nodes.silence(node))?;
            let is_withdrawn = |app: &App| {
                ensure!(!observer.publishes(app, |_, zone| zone == DOOMED_ZONE), "{} sends traffic there", app.name);
                Ok(())
            };
            self.stage.wait_for_each("Services", &self.apps, is_withdrawn).await
        };
        self.stage.phase("zone-outage", outage).await?;

        let recovery = async {
            crate::workload::for_each(&doomed, |node| nodes.resume(node)).await?;
            self.wait_running(&self.apps, &self.images[0]).await
        };
        self.stage.phase("zone-recovery", recovery).await
    }

    pub(super) fn any_pod(&self, app: &App) -> Result<String> {
        self.stage.observer.pods(app).pop().map(|pod| pod.name).with_context(|| format!("{} has no pod", app.name))
    }

    pub(super) fn has_replaced(&self, app: &App, pod: &str) -> bool {
        self.stage.observer.pods(app).iter().filter(|other| other.name != pod).count() == app.replicas as usize
    }

    /// Waits until `holds`. A Deployment's status wakes nothing, so this also looks now and then.
    pub(super) async fn until(&self, holds: impl Fn() -> bool) -> Result<()> {
        let wait = async { while timeout(REST, self.stage.observer.until(&holds)).await.is_err() {} };
        timeout(self.stage.timeout(), wait).await.context("gave up at --timeout")
    }

    /// Records the time from just before `cause` is asked for until `effect` shows.
    async fn time(
        &self,
        latency: &'static str,
        cause: impl Future<Output = Result<()>>,
        effect: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let start = Instant::now();
        let timed = async { effect.await.map(|()| self.stage.observer.stopwatch.probed(latency, start.elapsed())) };
        tokio::try_join!(cause, timed).map(drop)
    }
}
