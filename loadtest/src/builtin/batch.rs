//! Jobs and DaemonSets, each in namespaces of their own.

use anyhow::Result;
use serde_json::{Value, json};
use shoal_testbed::fixtures::Json;

use super::{Scene, apps::namespaces};
use crate::burner::{Readiness, wait_until_ready};
use crate::workload::{App, for_each, running};

/// A simulated node ends such a pod as soon as it has started it.
const FINISHING_IMAGE: &str = "sim/exit-0";

impl Scene<'_> {
    pub(super) async fn jobs(&self) -> Result<()> {
        let jobs = self.spread("jobs", self.size.apps());
        let manifest = |App { name, replicas, .. }: &App| {
            let once = json!({"spec": {"restartPolicy": "Never"}});
            let spec = json!({"completions": replicas, "parallelism": replicas, "template": once});
            running(name, FINISHING_IMAGE)
                .with(json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}))
        };
        self.prepare(&jobs).await?;
        self.stage.phase("jobs", self.launch(&jobs, manifest)).await
    }

    pub(super) async fn daemon_sets(&self) -> Result<()> {
        let mut sets = self.spread("daemons", self.size.apps());
        sets.truncate(self.size.pods.get().div_ceil(self.size.nodes.get()) as usize);
        let manifest = |App { name, .. }: &App| {
            let strategy = json!({"rollingUpdate": {"maxUnavailable": "10%"}});
            let spec = json!({"selector": {"matchLabels": {"app": name}}, "updateStrategy": strategy});
            running(name, &self.images[0])
                .with(json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": name}, "spec": spec}))
        };
        self.prepare(&sets).await?;
        self.stage.phase("daemonsets", self.launch(&sets, manifest)).await?;

        let roll = async {
            for_each(&sets, |App { namespace, name, .. }| async move {
                self.stage.observer.stopwatch.requesting(namespace, name);
                let objects = self.stage.target.objects(namespace);
                objects.patch("daemonset", name, running(name, &self.images[1])).await.map(drop)
            })
            .await?;
            self.wait_ready(&sets, manifest).await
        };
        self.stage.phase("daemonsets-roll", roll).await
    }

    fn spread(&self, suffix: &str, apps: Vec<App>) -> Vec<App> {
        apps.into_iter().map(|app| App { namespace: format!("{}-{suffix}", app.namespace), ..app }).collect()
    }

    async fn launch(&self, workloads: &[App], manifest: impl Fn(&App) -> Value) -> Result<()> {
        for_each(workloads, |workload| async {
            self.stage.observer.stopwatch.requesting(&workload.namespace, &workload.name);
            self.stage.target.create(&workload.namespace, manifest(workload)).await.map(drop)
        })
        .await?;
        self.wait_ready(workloads, manifest).await
    }

    async fn wait_ready(&self, workloads: &[App], manifest: impl Fn(&App) -> Value) -> Result<()> {
        let (target, Some(sample)) = (&self.stage.target, workloads.first().map(manifest)) else { return Ok(()) };
        let kind = target.objects("").kind_of(&sample).await?;
        let readiness = Readiness::of_kind(sample["kind"].as_str().unwrap_or_default());
        let progress = self.stage.progress("namespaces", namespaces(workloads).len());
        for namespace in progress.wrap_iter(namespaces(workloads).into_iter()) {
            wait_until_ready(target, &kind, namespace, "", &readiness, self.stage.timeout()).await?;
        }
        Ok(())
    }
}
