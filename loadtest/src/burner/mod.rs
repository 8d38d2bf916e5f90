//! Runs kube-burner's own configuration files.

mod additions;
mod config;
mod create;
mod plan;
mod readiness;
mod source;
mod sprig;
mod template;
mod visit;

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::{sleep, sleep_until, timeout};

use self::config::{DeletionStrategy, JobType};
use self::plan::{Item, Job};
pub use self::plan::{Plan, PlanOptions};
pub use self::readiness::{Readiness, wait_until_ready};
use crate::bench::Stage;

/// With the observer's watches, within the streams that an API server allows on one connection.
const REQUESTS_IN_FLIGHT: usize = 64;

/// One job, as it runs.
struct Execution<'a> {
    plan: &'a Plan,
    job: &'a Job,
    stage: &'a Stage<'a>,
    /// When the job's token bucket will be full again.
    full_at: Mutex<Instant>,
    sent: Mutex<Vec<create::Tally>>,
}

impl Plan {
    pub async fn run(&self, stage: &Stage<'_>) -> Result<()> {
        if let Some(limit) = self.global.request_timeout {
            stage.target.set_request_timeout(limit.0);
        }
        self.check_kinds(stage).await?;
        match self.global.timeout {
            Some(limit) => timeout(limit.0, self.run_jobs(stage)).await.context("gave up at `global.timeout`")?,
            None => self.run_jobs(stage).await,
        }
    }

    /// Finds a kind that the server lacks before anything is created.
    async fn check_kinds(&self, stage: &Stage<'_>) -> Result<()> {
        for (origin, api_version, kind) in self.kinds_needed() {
            let object = json!({"apiVersion": api_version, "kind": kind});
            stage.target.objects("").kind_of(&object).await.with_context(|| origin.clone())?;
        }
        Ok(())
    }

    async fn run_jobs(&self, stage: &Stage<'_>) -> Result<()> {
        let execute =
            |job| Execution { plan: self, job, stage, full_at: Mutex::new(Instant::now()), sent: Mutex::default() };
        let executions: Vec<_> = self.jobs.iter().map(execute).collect();
        for execution @ Execution { job, .. } in &executions {
            let settings = &job.settings;
            match settings.job_type {
                JobType::Create => stage.phase(&settings.name, execution.create_all()).await?,
                _ => stage.phase(&settings.name, execution.visit_all()).await?,
            }
            if let Some(churn) = &job.churn {
                stage.phase(&format!("{}-churn", settings.name), execution.churn(churn)).await?;
            }
            sleep(settings.job_pause.0).await;
            if settings.gc {
                let is_its =
                    |object: &serde_json::Value| object["metadata"]["labels"][create::JOB_LABEL] == settings.name;
                let collect = async {
                    execution.prepare_clean_up().await?;
                    stage.target.clean_up(is_its).await
                };
                stage.phase(&format!("{}-gc", settings.name), collect).await?;
            }
        }
        if self.global.wait_when_finished {
            let wait = async {
                for execution in executions.iter().filter(|it| it.job.settings.job_type == JobType::Create) {
                    execution.wait_for(0..execution.job.settings.job_iterations).await?;
                }
                Ok(())
            };
            stage.phase("wait", wait).await?;
        }
        if self.global.gc {
            let collect = async {
                for execution in &executions {
                    execution.prepare_clean_up().await?;
                }
                stage.target.clean_up(|_| true).await
            };
            stage.phase("gc", collect).await?;
        }
        Ok(())
    }
}

impl Execution<'_> {
    /// Takes the job's objects out of the run's namespaces, if they are to go before those.
    async fn prepare_clean_up(&self) -> Result<()> {
        if self.plan.global.deletion_strategy == DeletionStrategy::Gvr {
            let is_doomed = |_, namespace: &str| self.stage.target.made_namespace(namespace);
            self.remove_objects(0..self.job.settings.job_iterations, is_doomed).await?;
        }
        Ok(())
    }

    /// Waits until the job's rate allows one more request.
    async fn pace(&self) {
        let interval = Duration::from_secs_f64(1.0 / self.job.settings.qps());
        let departure = {
            let mut full_at = self.full_at.lock();
            *full_at = Instant::now().max(*full_at) + interval;
            full_at.checked_sub(interval.saturating_mul(self.job.settings.burst()))
        };
        sleep_until(departure.unwrap_or_else(Instant::now).into()).await;
    }

    /// Waits for the objects of one item, or for what its `waitOptions` name instead.
    async fn wait_for_item(&self, item: &Item, kind: (&str, &str), namespace: &str, selector: &str) -> Result<()> {
        let (options, target) = (&item.settings.wait_options, &self.stage.target);
        let (api_version, kind) = match options.kind.as_deref() {
            Some(other) => (options.api_version.as_deref().unwrap_or(kind.0), other),
            None => kind,
        };
        let readiness = item.readiness.clone().unwrap_or_else(|| Readiness::of_kind(kind));
        if !item.settings.wait || readiness == Readiness::Always {
            return Ok(());
        }
        let kind = target.objects("").kind_of(&json!({"apiVersion": api_version, "kind": kind})).await?;
        let chosen = Some(config::selector(&options.label_selector)).filter(|chosen| !chosen.is_empty());
        let selector = chosen.as_deref().unwrap_or(if options.kind.is_some() { "" } else { selector });
        wait_until_ready(target, &kind, namespace, selector, &readiness, self.job.settings.max_wait_timeout.0).await
    }
}
