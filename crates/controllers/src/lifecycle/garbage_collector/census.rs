//! Finds owners' dependents with live lists of every kind, whichever worker holds them.
//!
//! That is dear, so owners share it. Each signs up, and one round answers all who had signed up before it began. The
//! reconcile that finds a round due makes it, and the others come back later, so they hold up nobody.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use shoal_runtime::{Context, Kind, Meta, ObjectKey, OwnerReference, Query, Result, Text, Uid, kinds::Metadata};
use tokio::time::{Instant, sleep, timeout};

use super::{View, can_own};
use crate::lifecycle::try_all;

/// The least pause between rounds. A slower round earns a pause as long as itself.
const PAUSE: Duration = Duration::from_secs(1);

/// How often an owner looks for its answer. It costs no request.
const POLL: Duration = Duration::from_millis(250);

/// An answer that nobody has fetched by then is for an owner that is gone, or no longer ours.
const ANSWER_LIFETIME: Duration = Duration::from_secs(30);

/// With owners in more namespaces than this, one list of the cluster stands in for a list of each.
const MOST_NAMESPACES: usize = 8;

/// An extension API that fails for this long is passed over, since it must not hold up the deletion of everything
/// else. It is longer than a new kind takes to come up, or a webhook's pod to restart.
const PATIENCE: Duration = Duration::from_secs(10);

/// Having been passed over, it gets one try of this length in each round...
const SHORT_PATIENCE: Duration = Duration::from_secs(2);

/// ...until this long after its last refusal, when it gets the benefit of the doubt again.
const DISGRACE: Duration = Duration::from_secs(300);

const DEFINITIONS: Kind =
    Kind::cluster_scoped("apiextensions.k8s.io", "v1", "CustomResourceDefinition", "customresourcedefinitions");

/// Which kinds to list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Breadth {
    UnsyncedKinds,
    AllKinds,
}

pub(super) struct Dependent {
    pub kind: Arc<Kind>,
    pub meta: Meta,
}

#[derive(Default)]
pub(super) struct Census {
    questions: Mutex<HashMap<Uid, Question>>,
    answers: Mutex<HashMap<Uid, Answer>>,
    /// When the next round may begin. Locked for the length of a round.
    next_round: tokio::sync::Mutex<Option<Instant>>,
    /// The extension APIs that are passed over, and when each last refused.
    broken: Mutex<HashMap<Kind, Instant>>,
}

#[derive(Clone)]
struct Question {
    /// The owner's.
    namespace: Text,
    breadth: Breadth,
}

struct Answer {
    dependents: Vec<Dependent>,
    breadth: Breadth,
    at: Instant,
}

impl Census {
    /// The dependents of a terminating `owner`. `None` means not yet, and the key will run again.
    pub(super) async fn dependents(
        &self,
        owner: &Meta,
        breadth: Breadth,
        view: &View,
        cx: &Context,
    ) -> Result<Option<Vec<Dependent>>> {
        let take = || {
            let answer = self.answers.lock().remove(&owner.uid)?;
            (answer.breadth >= breadth && answer.at.elapsed() < ANSWER_LIFETIME).then_some(answer.dependents)
        };
        if let Some(dependents) = take() {
            return Ok(Some(dependents));
        }
        self.questions.lock().insert(owner.uid.clone(), Question { namespace: owner.namespace.clone(), breadth });
        if let Ok(mut next_round) = self.next_round.try_lock()
            && next_round.is_none_or(|due| due <= Instant::now())
        {
            let began = Instant::now();
            let outcome = self.round(view, cx).await;
            *next_round = Some(Instant::now() + began.elapsed().max(PAUSE));
            outcome?;
        }
        let dependents = take();
        if dependents.is_none() {
            cx.wake_after(POLL);
        }
        Ok(dependents)
    }

    /// Makes `dependents` the next answer for `owner`, which spares it another round.
    pub(super) fn keep(&self, owner: &Meta, breadth: Breadth, dependents: Vec<Dependent>) {
        self.answers.lock().insert(owner.uid.clone(), Answer { dependents, breadth, at: Instant::now() });
    }

    async fn round(&self, view: &View, cx: &Context) -> Result {
        let questions = self.questions.lock().clone();
        let breadth = questions.values().map(|question| question.breadth).max().unwrap_or(Breadth::AllKinds);
        let catalog = view.discovery.refresh().await?;
        let kinds = (catalog.resources.iter())
            .filter(|resource| resource.allows(&["list", "watch", "delete"]))
            .filter(|resource| !resource.kind.is("", "events") && !resource.kind.is("events.k8s.io", "events"))
            .map(|resource| Arc::new(resource.kind.clone()))
            .filter(|kind| breadth == Breadth::AllKinds || !view.objects.is_synced(kind));
        let lists = lists(kinds, questions.values().map(|question| &question.namespace));

        let searches = lists.into_iter().map(|(kind, namespace)| self.search(kind, namespace, &questions, view, cx));
        let mut found = HashMap::<_, Vec<_>>::new();
        for (owner, dependent) in try_all(searches.collect()).await?.into_iter().flatten() {
            found.entry(owner).or_default().push(dependent);
        }

        self.questions.lock().retain(|uid, _| !questions.contains_key(uid));
        let (mut answers, at) = (self.answers.lock(), Instant::now());
        answers.retain(|_, answer| answer.at.elapsed() < ANSWER_LIFETIME);
        for uid in questions.keys() {
            answers.insert(uid.clone(), Answer { dependents: found.remove(uid).unwrap_or_default(), breadth, at });
        }
        Ok(())
    }

    /// The dependents in one list, each with the owner that asked for it.
    async fn search(
        &self,
        kind: Arc<Kind>,
        namespace: Text,
        questions: &HashMap<Uid, Question>,
        view: &View,
        cx: &Context,
    ) -> Result<Vec<(Uid, Dependent)>> {
        let mut found = Vec::new();
        for Metadata { meta } in self.list(&kind, &Query::in_namespace(namespace), view, cx).await? {
            for OwnerReference { uid, .. } in &meta.owner_references {
                if questions.get(uid).is_some_and(|owner| can_own(&owner.namespace, &meta)) {
                    found.push((uid.clone(), Dependent { kind: kind.clone(), meta: meta.clone() }));
                }
            }
        }
        Ok(found)
    }

    /// Lists one kind. A broken extension API counts as empty.
    async fn list(&self, kind: &Kind, query: &Query, view: &View, cx: &Context) -> Result<Vec<Metadata>> {
        let api = cx.api_for(kind);
        if !is_extension(kind, view) {
            return api.list(query).await;
        }
        let began = Instant::now();
        let is_broken = self.broken.lock().get(kind).is_some_and(|refused| refused.elapsed() < DISGRACE);
        let error = loop {
            let outcome = match is_broken {
                true => timeout(SHORT_PATIENCE, api.list(query)).await.unwrap_or_else(|_| Ok(Vec::new())),
                false => api.list(query).await,
            };
            match outcome {
                Err(error) if error.is_failure() && (is_broken || began.elapsed() > PATIENCE) => break error,
                Err(error) if error.is_failure() => sleep(PAUSE).await,
                outcome => return outcome,
            }
        };
        if self.broken.lock().insert(kind.clone(), Instant::now()).is_none() {
            tracing::warn!(%kind, %error, "cannot list this kind, so deletions pass it over; repair its API");
        }
        Ok(Vec::new())
    }
}

/// The kinds and namespaces to list for owners in `namespaces`, where the empty one stands for the cluster.
fn lists<'a>(
    kinds: impl Iterator<Item = Arc<Kind>>,
    namespaces: impl Iterator<Item = &'a Text>,
) -> Vec<(Arc<Kind>, Text)> {
    let mut namespaces: BTreeSet<_> = namespaces.cloned().collect();
    let cluster_scoped_owner = namespaces.contains("");
    if cluster_scoped_owner || namespaces.len() > MOST_NAMESPACES {
        namespaces = [Text::default()].into();
    }
    let kinds = kinds.filter(|kind| kind.namespaced || cluster_scoped_owner);
    kinds.flat_map(|kind| namespaces.iter().map(move |namespace| (kind.clone(), namespace.clone()))).collect()
}

/// Whether a kind is a custom resource or an aggregated API's, and so can fail while the API server is well.
fn is_extension(kind: &Kind, view: &View) -> bool {
    let is_defined = || view.objects.get(&DEFINITIONS, &ObjectKey::cluster_scoped(kind.to_string())).is_some();
    kind.group.contains('.') && (!kind.group.ends_with(".k8s.io") || is_defined())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lists_for(namespaces: &[Text]) -> Vec<String> {
        let kinds = [Kind::namespaced("", "v1", "Pod", "pods"), Kind::cluster_scoped("", "v1", "Node", "nodes")];
        let lists = lists(kinds.into_iter().map(Arc::new), namespaces.iter());
        lists.iter().map(|(kind, namespace)| format!("{namespace}/{kind}")).collect()
    }

    #[test]
    fn owners_share_their_lists() {
        assert_eq!(lists_for(&["a", "b", "a"].map(Text::from)), ["a/pods", "b/pods"]);
        assert_eq!(lists_for(&(0..1000).map(|n| n.to_string().into()).collect::<Vec<_>>()), ["/pods"]);
    }

    #[test]
    fn a_cluster_scoped_owner_may_own_anything() {
        assert_eq!(lists_for(&["a", ""].map(Text::from)), ["/pods", "/nodes"]);
    }
}
