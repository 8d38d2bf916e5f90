//! Deletes the content of a terminating namespace, and then removes its finalizer.
//!
//! Pods go first, so that none outlives the NetworkPolicies and Secrets that it runs under. Every finding comes from a
//! live list. Nothing can be created in such a namespace, so a kind that was seen empty is not listed again until
//! the last pass, which lists them all.

mod conditions;
mod sweep;

use std::{sync::Arc, time::Duration};

use serde_json::json;
use shoal_runtime::{
    ApiResource, Cache, Change, Context, Controller, Discovery, Error, Kind, Memory, ObjectKey, Registration, Result,
    Scope, kinds::Namespace,
};
use shoal_seams::{HashSet, Instant};

use self::{conditions::Report, sweep::sweep};
use super::gather;

/// The finalizer in a Namespace's spec that stands for its content.
const FINALIZER: &str = "kubernetes";

/// Stock's allowance for every API server to learn of the deletion, and stop admitting new objects.
const DELETION_GRACE_PERIOD: Duration = Duration::from_secs(5);

/// What remains is listed again after a quarter of the time that it has lasted, within these bounds. The longest is
/// stock's period for content that waits on finalizers.
const MIN_POLL: Duration = Duration::from_millis(500);
const MAX_POLL: Duration = Duration::from_secs(8);

pub(crate) fn register() -> Registration {
    Registration::new(|setup| {
        let progress = Arc::<Memory<Progress>>::default();
        let namespaces = setup.watch_with(&progress, |progress, change: Change<&Namespace>, keys| match change {
            Change::Deleted(it) | Change::Vanished(it) => progress.forget(&it.meta.key()),
            Change::Updated { old, .. } if old.meta.is_terminating() => {}
            _ if change.latest().meta.is_terminating() => keys.add(change.latest().meta.key()),
            _ => {}
        });
        Namespaces { namespaces, discovery: setup.discovery(), progress }
    })
}

struct Namespaces {
    namespaces: Cache<Namespace>,
    discovery: Discovery,
    /// Only saves time and requests: a worker that takes over starts afresh.
    progress: Arc<Memory<Progress>>,
}

struct Progress {
    noticed: Instant,
    /// The kinds that were seen empty after the grace period, when nothing more can be created.
    cleared: HashSet<Kind>,
}

impl Controller for Namespaces {
    const NAME: &'static str = "namespace";
    const ACCOUNT: Option<&'static str> = Some("namespace-controller");
    const SCOPE: Scope = Scope::Home;
    const LONGEST_RETRY: Duration = Duration::from_secs(60);
    /// Stock's figure. Each reconcile makes many requests at once.
    const CONCURRENCY: usize = 10;

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let is_due = |it: &Namespace| it.meta.is_terminating() && !it.spec.finalizers.is_empty();
        if !self.namespaces.get(key).is_some_and(|cached| is_due(&cached)) {
            return Ok(());
        }
        // The cache may be showing an earlier namespace of the same name, and this one is in use.
        let Some(namespace) = cx.api::<Namespace>().get(key).await? else { return Ok(()) };
        if !is_due(&namespace) {
            // After a restore it may be deleted again before the cache shows it in use, and that is no trigger.
            return Err(Error::stale("the namespace is not waiting to be emptied"));
        }

        let progress = self.progress.recall(&namespace.meta);
        let noticed = progress.as_ref().map_or_else(Instant::now, |progress| progress.noticed);
        let mut cleared = progress.map(|progress| progress.cleared.clone()).unwrap_or_default();
        let Some(sealed_for) = noticed.elapsed().checked_sub(DELETION_GRACE_PERIOD) else {
            self.progress.keep(cx, &namespace.meta, Progress { noticed, cleared });
            // Pods can use the wait to shut down.
            cx.wake_after(DELETION_GRACE_PERIOD.saturating_sub(noticed.elapsed()));
            return sweep(&sweep::pods(), &key.name, cx).await.map(drop);
        };

        let skips_some = !cleared.is_empty();
        let mut report = self.empty(&key.name, &mut cleared, cx).await?;
        if report.is_clean() && skips_some {
            // What is left when the namespace goes stays for ever, so that must not rest on earlier passes.
            cleared.clear();
            report = self.empty(&key.name, &mut cleared, cx).await?;
        }
        self.progress.keep(cx, &namespace.meta, Progress { noticed, cleared });
        if !report.is_clean() {
            cx.wake_after((sealed_for / 4).clamp(MIN_POLL, MAX_POLL));
        }
        conclude(&namespace, &report, cx).await
    }
}

impl Namespaces {
    /// Deletes what it can. Everything waits for pods that are shutting down. As in stock's `deleteAllContent`, nothing
    /// waits for a deletion that fails: a policy may protect the pods for as long as another object exists.
    async fn empty(&self, namespace: &str, cleared: &mut HashSet<Kind>, cx: &Context) -> Result<Report> {
        let catalog = self.discovery.refresh().await?;
        let mut report = Report { undiscovered: catalog.failed.clone(), ..Report::default() };
        let (pods, others): (Vec<_>, _) = (catalog.resources.iter())
            .filter(|resource| is_content(resource) && !cleared.contains(&resource.kind))
            .partition(|resource| resource.kind.is("", "pods"));
        for stage in [pods, others] {
            let sweeps = stage.into_iter().map(|it| async move { (&it.kind, sweep(it, namespace, cx).await) });
            for (kind, outcome) in gather(sweeps.collect()).await {
                match outcome {
                    Ok(remaining) if remaining.is_empty() => drop(cleared.insert(kind.clone())),
                    Ok(remaining) => report.add_remaining(kind, &remaining),
                    Err(error) if error.is_failure() => report.failures.push(error.to_string()),
                    Err(error) => return Err(error),
                }
            }
            if !report.remaining.is_empty() {
                break;
            }
        }
        Ok(report)
    }
}

/// The two kinds of Event are views of the same objects.
fn is_content(resource: &ApiResource) -> bool {
    resource.kind.namespaced && resource.allows(&["delete"]) && !resource.kind.is("events.k8s.io", "events")
}

/// Writes the report into the status, and removes our finalizer if nothing is left.
async fn conclude(namespace: &Namespace, report: &Report, cx: &Context) -> Result {
    let api = cx.api::<Namespace>();
    let others: Vec<_> = namespace.spec.finalizers.iter().filter(|finalizer| *finalizer != FINALIZER).collect();
    // Nobody would get to read the status of a namespace that the next write removes.
    let will_stay = !report.is_clean() || !others.is_empty() || !namespace.meta.finalizers.is_empty();

    let mut meta = namespace.meta.clone();
    if will_stay && let Some(conditions) = report.applied_to(&namespace.status.conditions, cx.now()) {
        if !report.failures.is_empty() {
            tracing::warn!(failures = ?report.failures, "cannot delete all of the namespace's content; retrying");
        }
        let status = json!({"phase": "Terminating", "conditions": conditions});
        meta = api.update_status(&meta, &status).await?.meta.clone();
    }
    if report.is_clean() && others.len() < namespace.spec.finalizers.len() {
        api.update_subresource(&meta, "finalize", &json!({"spec": {"finalizers": others}})).await?;
    }
    Ok(())
}
