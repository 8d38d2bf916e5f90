//! Creating, rolling and deleting Deployments with their Services.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};

use super::Scene;
use crate::workload::{App, for_each, running};

impl Scene<'_> {
    /// Creates the shared apps, unless they run.
    pub(super) async fn populate(&mut self) -> Result<()> {
        if self.apps.is_empty() {
            let apps = self.size.apps();
            self.prepare(&apps).await?;
            self.stage.phase("create", self.create(&apps, &self.images[0])).await?;
            self.confirm(&apps, &self.images[0])?;
            self.apps = apps;
        }
        Ok(())
    }

    pub(super) async fn rolling_update(&mut self) -> Result<()> {
        self.images.reverse();
        self.stage.phase("roll", self.roll(&self.apps, &self.images[0])).await?;
        self.confirm(&self.apps, &self.images[0])
    }

    pub(super) async fn large_service(&self) -> Result<()> {
        let (namespace, replicas) = ("load-large".to_owned(), self.options.service_pods.get());
        let apps = [App { namespace, name: "large".to_owned(), replicas, has_service: true }];
        self.prepare(&apps).await?;
        self.stage.phase("large-service", self.create(&apps, &self.images[0])).await?;
        self.stage.phase("large-service-roll", self.roll(&apps, &self.images[1])).await?;
        self.confirm(&apps, &self.images[1])
    }

    pub(super) async fn namespace_deletion(&mut self) -> Result<()> {
        let apps = std::mem::take(&mut self.apps);
        let doomed = namespaces(&apps);
        self.stage.phase("namespace-deletion", self.stage.target.remove_namespaces(|it| doomed.contains(it))).await
    }

    /// Creates the namespaces of `apps`, outside any measurement.
    pub(super) async fn prepare(&self, apps: &[App]) -> Result<()> {
        for_each(namespaces(apps), |namespace| self.stage.target.create_namespace(namespace)).await?;
        self.stage.wait_quiet().await
    }

    pub(super) async fn create(&self, apps: &[App], image: &str) -> Result<()> {
        let requests = for_each(apps, |app| async move {
            self.stage.observer.stopwatch.requesting(&app.namespace, &app.name);
            for manifest in app.manifests(image) {
                ensure!(self.stage.target.create(&app.namespace, manifest).await?, "{} exists already", app.name);
            }
            Ok(())
        });
        tokio::try_join!(requests, self.wait_running(apps, image)).map(drop)
    }

    pub(super) async fn roll(&self, apps: &[App], image: &str) -> Result<()> {
        let requests = for_each(apps, |App { namespace, name, .. }| async move {
            self.stage.observer.stopwatch.requesting(namespace, name);
            self.stage.target.objects(namespace).patch("deployment", name, running(name, image)).await.map(drop)
        });
        tokio::try_join!(requests, self.wait_running(apps, image)).map(drop)
    }

    pub(super) async fn wait_running(&self, apps: &[App], image: &str) -> Result<()> {
        self.stage.wait_for_each("Deployments", apps, |app| self.stage.observer.check(app, image)).await
    }

    pub(super) fn confirm(&self, apps: &[App], image: &str) -> Result<()> {
        let check = |app| self.stage.observer.check(app, image);
        apps.iter().try_for_each(check).context("an app was finished, and then came undone")
    }
}

pub(super) fn namespaces(apps: &[App]) -> BTreeSet<&str> {
    apps.iter().map(|app| app.namespace.as_str()).collect()
}
