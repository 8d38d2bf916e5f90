//! Creates and deletes a workload's pods in batches, with one Event for each batch.

use std::sync::Arc;

use futures::{StreamExt, future::join_all, stream};
use parking_lot::Mutex;
use shoal_runtime::{Cache, Context, Deletion, Error, EventType, Memory, Meta, ObjectKey, Result, Text, kinds::Pod};
use shoal_seams::Instant;

use super::{Workload, holds::Holds, new_pod::NewPod, replacement::ReplacementBackoff};

/// Enough to fill the runtime's own limit on requests, which adapts to the server.
const CONCURRENT_DELETIONS: usize = 64;

/// How many bytes of pods one reconcile builds ahead of the server's answers. A batch of ordinary pods fits whole.
const BYTES_UNDER_WAY: usize = 1 << 20;

/// An Event's message should stay under a kilobyte.
const NAMES_IN_AN_EVENT: usize = 10;

/// Creates pods for the workloads of one controller, and keeps that from becoming a loop.
///
/// An admission rule can rewrite a new pod so that its owner no longer selects it. Stock releases such a pod and makes
/// another, without end. Here it is deleted, and the owner is put on hold. Pods that end at once are replaced with a
/// [`ReplacementBackoff`].
pub(super) struct PodControl {
    pods: Cache<Pod>,
    holds: Holds,
    replacements: Memory<Replacements>,
}

struct Replacements {
    /// An edit of the workload may have fixed the cause, so it resets the back-off.
    generation: i64,
    /// `None` during the first reconcile that creates pods. Those pods seldom fail, so tracking them would only cost
    /// memory.
    backoff: Mutex<Option<ReplacementBackoff>>,
}

impl PodControl {
    pub(super) fn new(pods: Cache<Pod>) -> Self {
        Self { pods, holds: Holds::default(), replacements: Memory::default() }
    }

    /// Notes which of the owner's recent pods have ended. Call it before deleting or creating any.
    pub(super) fn observe(&self, owner: &Meta) {
        if let Some(replacements) = self.replacements_of(owner) {
            let mut backoff = replacements.backoff.lock();
            backoff.get_or_insert_default().observe(|| self.pods.controlled_by(owner), Instant::now());
        }
    }

    /// How many of the pods that are missing in `place` may not be created yet. The owner is woken when one may.
    pub(super) fn backing_off(&self, cx: &Context, owner: &Meta, place: &str) -> usize {
        let Some(replacements) = self.replacements_of(owner) else { return 0 };
        let backoff = replacements.backoff.lock();
        let waits = backoff.iter().flat_map(|backoff| backoff.waits(place, Instant::now()));
        waits.inspect(|&wait| cx.wake_after(wait)).count()
    }

    /// Drops what is remembered of an owner that will create no more.
    pub(super) fn forget(&self, owner: &ObjectKey) {
        self.holds.forget(owner);
        self.replacements.forget(owner);
    }

    /// Creates a pod for each of `items` with a [`slow_start`]. `customise` makes it from a copy of `pattern`, just
    /// before it is sent. A namespace that is being deleted is no error.
    pub(super) async fn create<W: Workload, T>(
        &self,
        cx: &Context,
        owner: &W,
        pattern: &NewPod,
        items: Vec<T>,
        customise: impl Fn(NewPod, T) -> Result<NewPod>,
    ) -> Result {
        if !items.is_empty() {
            self.check_hold(cx, owner.meta())?;
        }
        let customise = &customise;
        let create = |item| async move { self.create_one(cx, owner, customise(pattern.clone(), item)?).await };
        let (created, mut errors) = partition(slow_start(items, pattern.size(), create, Result::is_err).await);
        errors.retain(|error| !error.is_namespace_terminating());
        let names: Vec<_> = created.iter().map(|pod| pod.meta.name.clone()).collect();
        CREATION.report(cx, owner, &names, errors)
    }

    /// Creates one pod, with the guard against rewriting, and with no Event.
    pub(super) async fn create_one<W: Workload>(&self, cx: &Context, owner: &W, pod: NewPod) -> Result<Arc<Pod>> {
        self.check_hold(cx, owner.meta())?;
        let identity = pod.identity();
        let pod = pod.create(cx).await?;
        // One that has merely lost its owner reference will be adopted.
        let taken = pod.meta.controller().is_some_and(|controller| controller.uid != owner.meta().uid);
        if owner.selector().matches(&pod.meta.labels) && !taken && identity.is_kept_by(&pod) && owner.can_use(&pod) {
            if let Some(place) = W::place_of(&pod) {
                self.follow(cx, owner.meta(), &pod, place);
            }
            return Ok(pod);
        }
        self.holds.begin(cx, owner.meta());
        cx.api::<Pod>().delete(&pod.meta, Deletion::default()).await?;
        Err(rewritten())
    }

    fn check_hold(&self, cx: &Context, owner: &Meta) -> Result {
        let Some(wait) = self.holds.remaining(owner) else { return Ok(()) };
        cx.wake_after(wait);
        Err(rewritten())
    }

    fn follow(&self, cx: &Context, owner: &Meta, pod: &Pod, place: Text) {
        let Some(replacements) = self.replacements_of(owner) else {
            let first = Replacements { generation: owner.generation, backoff: Mutex::default() };
            return self.replacements.keep(cx, owner, first);
        };
        if let Some(backoff) = &mut *replacements.backoff.lock() {
            backoff.record_creation(pod.meta.uid.clone(), place, Instant::now());
        }
    }

    fn replacements_of(&self, owner: &Meta) -> Option<Arc<Replacements>> {
        self.replacements.recall(owner).filter(|replacements| replacements.generation == owner.generation)
    }
}

fn rewritten() -> Error {
    Error::failed(
        "an admission rule rewrote the new pod's metadata or node, so that it was no longer the pod that its \
         controller needs, and it was deleted; correct the rule or the selector",
    )
}

/// Writes `items` in rounds of 1, 2, 4 and so on, and starts no more once one has failed, as stock's `slowStartBatch`
/// does. So a quota that refuses them all costs one request. Each has about `size` bytes, and huge ones go a few at a
/// time.
pub(super) async fn slow_start<T, F: Future>(
    items: Vec<T>,
    size: usize,
    write: impl Fn(T) -> F,
    has_failed: fn(&F::Output) -> bool,
) -> Vec<F::Output> {
    let largest_round = (BYTES_UNDER_WAY / size.max(1)).max(1);
    let (mut items, mut outcomes) = (items.into_iter(), Vec::new());
    while items.len() > 0 && !outcomes.iter().any(has_failed) {
        let round = largest_round.min(outcomes.len() + 1);
        outcomes.extend(join_all(items.by_ref().take(round).map(&write).collect::<Vec<_>>()).await);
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
struct EventTexts {
    success: (&'static str, &'static str),
    failure: (&'static str, &'static str),
}

const CREATION: EventTexts =
    EventTexts { success: ("SuccessfulCreate", "Created pod"), failure: ("FailedCreate", "Error creating") };
const DELETION: EventTexts =
    EventTexts { success: ("SuccessfulDelete", "Deleted pod"), failure: ("FailedDelete", "Error deleting") };

impl EventTexts {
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
    use std::cell::Cell;

    use super::*;

    /// How many of 500 writes of `size` bytes are begun, and the most at once, if those from `first_refused` fail.
    async fn begun(size: usize, first_refused: usize) -> (usize, usize) {
        let (under_way, most) = (&Cell::new(0), &Cell::new(0));
        let write = |item| async move {
            under_way.set(under_way.get() + 1);
            most.set(most.get().max(under_way.get()));
            tokio::time::sleep(std::time::Duration::from_millis(1)).await;
            under_way.set(under_way.get() - 1);
            item >= first_refused
        };
        (slow_start((0..500).collect(), size, write, |&refused| refused).await.len(), most.get())
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_start_ends_at_a_refusal_and_keeps_few_huge_pods_under_way() {
        assert_eq!([begun(1000, 0).await, begun(1000, 2).await], [(1, 1), (3, 2)]);
        assert_eq!([begun(1000, 500).await, begun(300_000, 500).await], [(500, 245), (500, 3)]);
    }

    #[test]
    fn an_event_names_the_first_pods_of_a_batch() {
        let names: Vec<Text> = ('a'..='m').map(|name| name.to_string().into()).collect();
        assert_eq!(abridge(&names[..1]), "a");
        assert_eq!(abridge(&names), "a, b, c, d, e, f, g, h, i, j and 3 more");
    }
}
