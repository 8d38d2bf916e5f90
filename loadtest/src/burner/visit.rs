//! Jobs that patch, read or delete the objects that a selector finds.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use http::header::CONTENT_TYPE;
use kube::core::params::GetParams;
use serde_json::{Value, json};
use shoal_testbed::fixtures::Json;
use shoal_testbed::{Kind, status_code};
use tokio::time::sleep;

use super::config::{self, ExecutionMode, JobType, PatchType};
use super::{Execution, Item, REQUESTS_IN_FLIGHT};
use crate::bench::{collection_of, namespace_of};
use crate::output::warn;

/// What one of a job's items selects.
struct Selection<'a> {
    item: &'a Item,
    kind: Kind,
    objects: Vec<Value>,
}

impl Execution<'_> {
    pub(super) async fn visit_all(&self) -> Result<()> {
        let settings = &self.job.settings;
        let selections = try_join_all(self.job.items.iter().map(|item| self.select(item))).await?;
        let requests = selections.iter().map(|it| it.objects.len() * settings.job_iterations as usize).sum();
        let progress = self.stage.progress("requests", requests);
        let visit = async |selection: &Selection<'_>, iteration: u32| {
            let objects = progress.wrap_iter(
                selection.objects.iter().filter(|_| selection.item.replicas(self.job, iteration).contains(&1)),
            );
            let paced = stream::iter(objects).then(|object| async move {
                self.pace().await;
                anyhow::Ok(object)
            });
            paced.try_for_each_concurrent(REQUESTS_IN_FLIGHT, |object| self.visit(selection, object, iteration)).await
        };

        let default_mode =
            if settings.job_type == JobType::Delete { ExecutionMode::Sequential } else { ExecutionMode::Parallel };
        if settings.execution_mode.unwrap_or(default_mode) == ExecutionMode::Parallel {
            for selection in &selections {
                for iteration in 0..settings.job_iterations {
                    visit(selection, iteration).await?;
                }
            }
        } else {
            for iteration in 0..settings.job_iterations {
                for selection in &selections {
                    visit(selection, iteration).await?;
                    self.settle(selection, settings.object_wait).await?;
                    sleep(settings.object_delay.0).await;
                }
                sleep(settings.job_iteration_delay.0).await;
            }
        }
        for selection in &selections {
            self.settle(selection, settings.wait_when_finished).await?;
        }
        Ok(())
    }

    async fn select<'a>(&self, item: &'a Item) -> Result<Selection<'a>> {
        let (config::Object { api_version, kind: name, label_selector, .. }, target) =
            (&item.settings, &self.stage.target);
        let kind = target.objects("").kind_of(&json!({"apiVersion": api_version, "kind": name})).await?;
        let mut objects = target.list(&kind, "", &config::selector(label_selector)).await?;
        let found = objects.len();
        objects.retain(|object| self.job.settings.job_type == JobType::Read || target.made(object));
        if objects.len() < found {
            warn(format!(
                "{} objects of kind {name} match, but are not this run's, and are left alone",
                found - objects.len()
            ));
        }
        Ok(Selection { item, kind, objects })
    }

    async fn visit(&self, Selection { item, kind, .. }: &Selection<'_>, object: &Value, iteration: u32) -> Result<()> {
        let target = &self.stage.target;
        let request = match (self.job.settings.job_type, item.settings.patch_type) {
            (JobType::Delete, _) => return target.delete(kind, object).await,
            (JobType::Patch, Some(patch_type)) => {
                let patch = self.plan.fill(self.job, item, iteration, 1, target.run_id())?.pop();
                let manager = if patch_type == PatchType::Apply { "?fieldManager=kube-burner" } else { "" };
                let mut request = collection_of(kind, object).get(object.name(), &GetParams::default())?;
                *request.uri_mut() = format!("{}{manager}", request.uri().path()).parse()?;
                *request.method_mut() = http::Method::PATCH;
                *request.body_mut() = serde_json::to_vec(&patch.context("the patch is empty")?)?;
                request.headers_mut().insert(CONTENT_TYPE, json!(patch_type).as_str().unwrap_or_default().parse()?);
                self.stage.observer.stopwatch.requesting(namespace_of(object), object.name());
                request
            }
            _ => collection_of(kind, object).get(object.name(), &GetParams::default())?,
        };
        match target.send(request).await {
            // As in kube-burner, the load goes on when one object is gone or does not take the patch.
            Err(error) if matches!(status_code(&error), Some(404 | 409 | 422)) => warn(format!("{error:#}")),
            reply => drop(reply?),
        }
        Ok(())
    }

    /// Waits for the deletions to end, if the job does, or with `for_readiness` for the patches to take effect.
    async fn settle(&self, Selection { item, kind, objects }: &Selection<'_>, for_readiness: bool) -> Result<()> {
        let (settings, config::Object { api_version, kind: name, label_selector, .. }) =
            (&self.job.settings, &item.settings);
        match settings.job_type {
            JobType::Delete if settings.wait_for_deletion => {
                self.stage.target.wait_gone(kind, objects, settings.max_wait_timeout.0).await
            }
            JobType::Patch if for_readiness => {
                for namespace in objects.iter().map(namespace_of).collect::<BTreeSet<_>>() {
                    self.wait_for_item(item, (api_version, name), namespace, &config::selector(label_selector)).await?;
                }
                Ok(())
            }
            _ => Ok(()),
        }
    }
}
