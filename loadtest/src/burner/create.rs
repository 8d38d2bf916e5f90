//! Jobs that create objects, and churn them.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use serde_json::{Value, json};
use shoal_testbed::fixtures::{self, Json};
use shoal_testbed::{Kind, eventually};
use tokio::time::sleep;

use super::config::{Churn, ChurnMode, DeletionStrategy};
use super::{Execution, REQUESTS_IN_FLIGHT};
use crate::bench::{RUN_LABEL, namespace_of};
use crate::output::warn;

pub const JOB_LABEL: &str = "kube-burner.io/job";
const INDEX_LABEL: &str = "kube-burner.io/index";
const ITERATION_LABEL: &str = "kube-burner.io/job-iteration";

/// An object that is ready to be sent.
struct Order {
    /// Which of the job's items it comes from.
    index: usize,
    kind: Kind,
    /// Empty if its kind has none.
    namespace: String,
    object: Value,
}

/// The objects of one kind that one of a job's items has sent.
#[derive(Clone)]
pub(super) struct Tally {
    index: usize,
    kind: Kind,
    count: usize,
}

impl Execution<'_> {
    pub(super) async fn create_all(&self) -> Result<()> {
        let (settings, all) = (&self.job.settings, 0..self.job.settings.job_iterations);
        self.create_and_wait(all, |_| true).await?;
        let sent = self.sent.lock().clone();
        for Tally { index, kind, count: expected } in sent.into_iter().filter(|_| settings.verify_objects) {
            let found = self.stage.target.list(&kind, "", &self.selector(index)).await?.len();
            let miss =
                format!("{expected} objects were sent to {}, and {found} of them are there", kind.collection(""));
            ensure!(found == expected || !settings.error_on_verify, miss);
            if found != expected {
                warn(miss);
            }
        }
        Ok(())
    }

    pub(super) async fn churn(&self, churn: &Churn) -> Result<()> {
        let (settings, target, start) = (&self.job.settings, &self.stage.target, Instant::now());
        let (iterations, by_namespace) = (settings.job_iterations, churn.mode == ChurnMode::Namespaces);
        let count = ((u64::from(iterations) * u64::from(churn.percent) / 100) as u32).max(1);
        let goes_on = |cycle: &u32| {
            (churn.cycles == 0 || *cycle < churn.cycles)
                && (churn.duration.0.is_zero() || start.elapsed() < churn.duration.0)
        };
        for _ in (0..).take_while(goes_on) {
            let first = fastrand::u32(..=iterations - count);
            // A namespace goes with all of its iterations.
            let unit = if by_namespace { settings.iterations_per_namespace } else { 1 };
            let chosen = first - first % unit..(first + count).div_ceil(unit).saturating_mul(unit).min(iterations);
            let doomed: BTreeSet<_> = chosen
                .clone()
                .map(|iteration| settings.namespace_of(iteration))
                .filter(|name| target.made_namespace(name))
                .collect();
            let churns = |index: usize, namespace: &str| match by_namespace {
                true => doomed.contains(namespace),
                false => self.job.items[index].settings.churn,
            };
            if !by_namespace || settings.churn_deletion_strategy == DeletionStrategy::Gvr {
                self.remove_objects(chosen.clone(), churns).await?;
            }
            if by_namespace {
                target.remove_namespaces(|name| doomed.contains(name)).await?;
            }
            self.create_and_wait(chosen, |order| churns(order.index, &order.namespace)).await?;
            sleep(churn.delay.0).await;
        }
        Ok(())
    }

    /// Deletes what some iterations made, if it is `wanted` by the index of its item and its namespace.
    pub(super) async fn remove_objects(
        &self,
        iterations: Range<u32>,
        wanted: impl Fn(usize, &str) -> bool,
    ) -> Result<()> {
        let (sent, mut kinds) = (self.sent.lock().clone(), Vec::new());
        for Tally { kind, .. } in &sent {
            if !kinds.contains(kind) {
                kinds.push(kind.clone());
            }
        }
        let is_chosen = |kind: &Kind, object: &Value| {
            let label = |key: &str| object["metadata"]["labels"][key].as_str().unwrap_or_default();
            // A workload's pods bear its labels too, and are left to the garbage collector.
            let tally = sent.iter().find(|it| it.kind == *kind && label(INDEX_LABEL).parse() == Ok(it.index));
            label(JOB_LABEL) == self.job.settings.name
                && label(ITERATION_LABEL).parse().is_ok_and(|iteration| iterations.contains(&iteration))
                && tally.is_some_and(|tally| wanted(tally.index, namespace_of(object)))
        };
        self.stage.target.remove(&kinds, is_chosen).await
    }

    fn count(&self, index: usize, kind: Kind) {
        let mut sent = self.sent.lock();
        match sent.iter_mut().find(|tally| tally.index == index && tally.kind == kind) {
            Some(tally) => tally.count += 1,
            None => sent.push(Tally { index, kind, count: 1 }),
        }
    }

    async fn create_and_wait(&self, iterations: Range<u32>, wanted: impl Fn(&Order) -> bool) -> Result<()> {
        let settings = &self.job.settings;
        let progress = self.stage.progress("iterations", iterations.len());
        let namespaces = Mutex::new(BTreeSet::new());
        let begin = async |iteration: u32| {
            if iteration > iterations.start {
                sleep(settings.job_iteration_delay.0).await;
            }
            let (mut orders, namespace) = (self.orders(iteration).await?, settings.namespace_of(iteration));
            orders.retain(&wanted);
            if orders.iter().any(|order| order.kind.namespaced && order.namespace == namespace)
                && namespaces.lock().insert(namespace.clone())
            {
                self.create_namespace(&namespace).await?;
            }
            progress.inc(1);
            anyhow::Ok(stream::iter(orders).then(|order| async {
                self.pace().await;
                anyhow::Ok(order)
            }))
        };
        let send = async |Order { index, kind, namespace, object }: Order| {
            self.count(index, kind);
            let name =
                Some(object.name()).filter(|name| !name.is_empty()).or(object["metadata"]["generateName"].as_str());
            let name = name.unwrap_or_default().to_owned();
            self.stage.observer.stopwatch.requesting(&namespace, &name);
            if !self.stage.target.create(&namespace, object).await? {
                warn(format!("{name} exists already in {namespace:?}"));
            }
            Ok(())
        };

        let waits_for_each = settings.pod_wait && !settings.wait_when_finished;
        let stride = if waits_for_each { 1 } else { iterations.len().max(1) };
        for first in iterations.clone().step_by(stride) {
            let round = first..iterations.end.min(first.saturating_add(stride as u32));
            let orders = stream::iter(round.clone()).then(&begin).try_flatten();
            orders.try_for_each_concurrent(REQUESTS_IN_FLIGHT, &send).await?;
            if waits_for_each || settings.wait_when_finished {
                self.wait_for(round).await?;
            }
        }
        Ok(())
    }

    /// Waits until what some iterations made is ready.
    pub(super) async fn wait_for(&self, iterations: Range<u32>) -> Result<()> {
        let (progress, mut seen) = (self.stage.progress("iterations ready", iterations.len()), BTreeSet::new());
        for iteration in progress.wrap_iter(iterations) {
            for Order { index, namespace, object, .. } in self.orders(iteration).await? {
                let kind = ["apiVersion", "kind"].map(|key| object[key].as_str().unwrap_or_default().to_owned());
                if seen.insert((index, namespace.clone(), kind.clone())) {
                    let item = &self.job.items[index];
                    self.wait_for_item(item, (&kind[0], &kind[1]), &namespace, &self.selector(index)).await?;
                }
            }
        }
        Ok(())
    }

    async fn create_namespace(&self, name: &str) -> Result<()> {
        let settings = &self.job.settings;
        let own =
            json!({"metadata": {"labels": settings.namespace_labels, "annotations": settings.namespace_annotations}});
        let namespace = fixtures::namespace(name).with(json!({"metadata": {"labels": self.labels()}})).with(own);
        let target = &self.stage.target;
        if !target.create("", namespace).await? && settings.cleanup {
            let found = target.objects("").get("namespace", name).await?;
            let run = found["metadata"]["labels"][RUN_LABEL].as_str().filter(|_| !target.made(&found));
            if let Some(run) = run {
                bail!(
                    "namespace {name} is an earlier run's, and `cleanup` deletes nothing of another's: use `kubectl delete namespaces -l {RUN_LABEL}={run}`"
                );
            }
        }
        Ok(())
    }

    /// The objects of one iteration.
    async fn orders(&self, iteration: u32) -> Result<Vec<Order>> {
        let (settings, objects, mut orders) = (&self.job.settings, self.stage.target.objects(""), Vec::new());
        for (index, item) in self.job.items.iter().enumerate() {
            for replica in item.replicas(self.job, iteration) {
                let numbers = [
                    ("kube-burner-index", index as u32),
                    (INDEX_LABEL, index as u32),
                    (ITERATION_LABEL, iteration),
                    ("kube-burner.io/replica", replica),
                ];
                let labels = self.labels().with(numbers.into_iter().map(|(key, it)| (key, it.to_string())).collect());
                for object in self.plan.fill(self.job, item, iteration, replica, self.stage.target.run_id())? {
                    // An earlier job may only just have defined it.
                    let kind = eventually("the API server has the kind", || objects.kind_of(&object)).await?;
                    let namespace = match namespace_of(&object) {
                        _ if !kind.namespaced => String::new(),
                        "" => {
                            ensure!(
                                !settings.namespace.is_empty(),
                                "the job needs a `namespace` for {}",
                                object.name()
                            );
                            settings.namespace_of(iteration)
                        }
                        own => own.to_owned(),
                    };
                    orders.push(Order { index, kind, namespace, object: labelled(object, &labels) });
                }
            }
        }
        Ok(orders)
    }

    /// In the spellings of both releases, as configurations select by either.
    fn labels(&self) -> Value {
        let (job, uuid, run) = (&self.job.settings.name, &self.plan.uuid, self.stage.target.run_id());
        json!({
            JOB_LABEL: job, "kube-burner.io/uuid": uuid, RUN_LABEL: run,
            "kube-burner-job": job, "kube-burner-uuid": uuid, "kube-burner-runid": run,
        })
    }

    fn selector(&self, index: usize) -> String {
        format!("{},{JOB_LABEL}={},{INDEX_LABEL}={index}", self.stage.target.selector(), self.job.settings.name)
    }
}

/// Gives an object the labels, and its pods too.
fn labelled(mut object: Value, labels: &Value) -> Value {
    if let Some(own) = object.pointer_mut("/spec/template/metadata/labels") {
        *own = labels.clone().with(own.take());
    }
    let own = object["metadata"]["labels"].clone();
    object.with(json!({"metadata": {"labels": if own.is_null() { labels.clone() } else { labels.clone().with(own) }}}))
}
