//! Creates and deletes a workload's pods in batches, with one Event for each batch.

use std::sync::Arc;

use futures::{StreamExt, future::join_all, stream};
use shoal_runtime::{Context, Deletion, Error, EventType, Result, Text, kinds::Pod};

use super::{Workload, holds::Holds, new_pod::NewPod};

/// Enough to fill the runtime's own limit on requests, which adapts to the server.
const CONCURRENT_DELETIONS: usize = 64;

/// An Event's message should stay under a kilobyte.
const NAMES_IN_AN_EVENT: usize = 10;

/// Creates pods for the workloads of one controller.
///
/// An admission rule can rewrite a new pod so that its owner no longer selects it. Stock releases such a pod and makes
/// another, without end. Here it is deleted, and the owner is put on hold.
#[derive(Default)]
pub(super) struct PodControl {
    holds: Holds,
}

impl PodControl {
    /// Creates `pods` with a [`slow_start`]. A namespace that is being deleted is no error.
    pub(super) async fn create<W: Workload>(&self, cx: &Context, owner: &W, pods: Vec<NewPod>) -> Result {
        if let Some(wait) = self.holds.remaining(owner.meta()).filter(|_| !pods.is_empty()) {
            cx.wake_after(wait);
            return Err(rewritten());
        }
        let writes = pods.into_iter().map(|pod| self.create_one(cx, owner, pod)).collect();
        let (created, mut errors) = partition(slow_start(writes, Result::is_err).await);
        errors.retain(|error| !error.is_namespace_terminating());
        let names: Vec<_> = created.iter().map(|pod| pod.meta.name.clone()).collect();
        CREATION.report(cx, owner, &names, errors)
    }

    /// Creates one pod, with the guard against rewriting, and with no Event.
    pub(super) async fn create_one(&self, cx: &Context, owner: &impl Workload, pod: NewPod) -> Result<Arc<Pod>> {
        if let Some(wait) = self.holds.remaining(owner.meta()) {
            cx.wake_after(wait);
            return Err(rewritten());
        }
        let identity = pod.identity();
        let pod = pod.create(cx).await?;
        // One that has merely lost its owner reference will be adopted.
        let taken = pod.meta.controller().is_some_and(|controller| controller.uid != owner.meta().uid);
        if owner.selector().matches(&pod.meta.labels) && !taken && identity.is_kept_by(&pod) && owner.can_use(&pod) {
            return Ok(pod);
        }
        cx.wake_after(self.holds.begin(owner.meta()));
        cx.api::<Pod>().delete(&pod.meta, Deletion::default()).await?;
        Err(rewritten())
    }
}

fn rewritten() -> Error {
    Error::failed(
        "an admission rule rewrote the new pod's metadata or node, so that it was no longer the pod that its \
         controller needs, and it was deleted; correct the rule or the selector",
    )
}

/// Runs `writes` in rounds of 1, 2, 4 and so on, and stops after a round in which one fails. So a quota that refuses
/// them all costs one request.
pub(super) async fn slow_start<F: Future>(writes: Vec<F>, has_failed: fn(&F::Output) -> bool) -> Vec<F::Output> {
    let (mut writes, mut outcomes) = (writes.into_iter(), Vec::new());
    while writes.len() > 0 && !outcomes.iter().any(has_failed) {
        let round = outcomes.len() + 1;
        outcomes.extend(join_all(writes.by_ref().take(round)).await);
    }
    outcomes
}

/// Deletes all of `pods`, also when some fail.
pub(super) async fn delete_pods<W: Workload>(cx: &Context, owner: &W, pods: &[Arc<Pod>]) -> Result {
    let outcomes = delete_each(cx, pods).await;
    let (names, errors) = partition(outcomes.into_iter().map(|(name, result)| result.map(|()| name)));
    DELETION.report(cx, owner, &names, errors)
}

/// Like [`delete_pods`], with no Event. Returns each pod's name, and what became of it.
pub(super) async fn delete_each(cx: &Context, pods: &[Arc<Pod>]) -> Vec<(Text, Result)> {
    let api = &cx.api::<Pod>();
    let mut writes = Vec::with_capacity(pods.len());
    for pod in pods {
        writes.push(async move { (pod.meta.name.clone(), api.delete(&pod.meta, Deletion::default()).await) });
    }
    stream::iter(writes).buffer_unordered(CONCURRENT_DELETIONS).collect().await
}

fn partition<T>(results: impl IntoIterator<Item = Result<T>>) -> (Vec<T>, Vec<Error>) {
    let mut errors = Vec::new();
    let successes = results.into_iter().filter_map(|result| result.map_err(|error| errors.push(error)).ok()).collect();
    (successes, errors)
}

/// Stock's Events, each as a reason and the start of a message.
struct Wording {
    success: (&'static str, &'static str),
    failure: (&'static str, &'static str),
}

const CREATION: Wording =
    Wording { success: ("SuccessfulCreate", "Created pod"), failure: ("FailedCreate", "Error creating") };
const DELETION: Wording =
    Wording { success: ("SuccessfulDelete", "Deleted pod"), failure: ("FailedDelete", "Error deleting") };

impl Wording {
    /// Records a batch's Events, and returns the gravest of its errors.
    fn report<W: Workload>(&self, cx: &Context, owner: &W, names: &[Text], errors: Vec<Error>) -> Result {
        if !names.is_empty() {
            let (reason, lead) = self.success;
            cx.event(W::KIND, owner.meta(), EventType::Normal, reason, format!("{lead}: {}", abridge(names)));
        }
        let Some(error) = errors.into_iter().max_by_key(Error::is_failure) else { return Ok(()) };
        if error.is_failure() {
            let (reason, lead) = self.failure;
            cx.event(W::KIND, owner.meta(), EventType::Warning, reason, format!("{lead}: {error}"));
        }
        Err(error)
    }
}

pub(super) fn abridge(names: &[Text]) -> String {
    match names.split_at(names.len().min(NAMES_IN_AN_EVENT)) {
        (all, []) => all.join(", "),
        (first, rest) => format!("{} and {} more", first.join(", "), rest.len()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_names_the_first_pods_of_a_batch() {
        let names: Vec<Text> = ('a'..='m').map(|name| name.to_string().into()).collect();
        assert_eq!(abridge(&names[..1]), "a");
        assert_eq!(abridge(&names), "a, b, c, d, e, f, g, h, i, j and 3 more");
    }
}
