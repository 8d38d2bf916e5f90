//! Finds a terminating owner's dependents with live lists, in the kinds whose caches on this worker may be incomplete.
//!
//! Owners share those lists. Each owner's reconcile registers a request, and one round of lists answers all requests
//! that were registered before it began. The reconcile that finds a round due sends the lists. The others return, and
//! are queued again later.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use shoal_runtime::{Catalog, Context, Error, Kind, Meta, Query, Result, Text, Uid, kinds::Metadata};
use shoal_seams::{HashMap, HashSet, Instant};
use shoal_sharding::{Class, Layout};
use tokio::time::timeout;

use super::{View, can_own, memory::UntilRestore, orphans_dependents};
use crate::lifecycle::gather;

/// How often an owner looks for its answer, which costs no request, and the least pause between rounds. After a slower
/// round, the pause is as long as that round was.
const POLL: Duration = Duration::from_millis(250);

/// Caps that pause. A round may be slow because one kind hangs, and the other kinds should not wait for that twice.
const MAX_PAUSE: Duration = Duration::from_secs(5);

/// How long a list that has failed waits for its next try.
const RETRY: Duration = Duration::from_secs(1);

/// An answer that nobody has fetched by then is for an owner that is gone, or no longer ours.
const ANSWER_LIFETIME: Duration = Duration::from_secs(30);

/// With owners in more namespaces than this, one list of the cluster stands in for a list of each.
const MAX_NAMESPACES: usize = 32;

/// A kind that fails for this long holds up no more deletions, as in stock. It is longer than a new kind takes to come
/// up, or a webhook's pod to restart. The dependents that are missed so are released when they turn up.
const OUTAGE_TIMEOUT: Duration = Duration::from_secs(10);

/// The same where other workers would have to release them. It is how long stock waits for a kind when it starts.
const OUTAGE_TIMEOUT_ACROSS_WORKERS: Duration = Duration::from_secs(30);

/// After that the kind gets only this long to answer...
const SHORT_TIMEOUT: Duration = Duration::from_secs(2);

/// ...until this long after its last error.
const OUTAGE_LIFETIME: Duration = Duration::from_secs(300);

/// Which kinds to list. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum SearchScope {
    /// Those whose caches are not filled, or whose watches fail.
    Unsynced,
    /// Those that have any owned object in the namespace, and so are likely to have one that a watch has yet to show.
    Owned,
    /// Those that spread over the slots of a split namespace.
    Spread,
    /// Every kind.
    All,
}

impl SearchScope {
    /// What it takes to find the dependents of a terminating `owner`.
    ///
    /// If an orphaning deletion misses a dependent, the worker that has it releases it, provided that it saw the owner
    /// go. So the other kinds need no request where that is this worker.
    pub(super) fn of(kind: &Kind, owner: &Meta, layout: &Layout) -> Self {
        let is_split = layout.is_split(&owner.namespace);
        match kind.class() {
            _ if !kind.namespaced => Self::All,
            // The dependents of a workload or a pod reach its slot, and those of other kinds need not.
            Class::Other if is_split => Self::Spread,
            _ if !orphans_dependents(owner) => Self::Unsynced,
            // Their dependents are judged in slots that do not see them go.
            Class::Pod | Class::ControllerRevision if is_split => Self::All,
            _ => Self::Owned,
        }
    }
}

pub(super) struct Dependent {
    pub kind: Arc<Kind>,
    pub meta: Meta,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct SearchRequest {
    /// The owner's.
    namespace: Text,
    scope: SearchScope,
    /// A second deletion can change the policy, and what was kept for the first is then not enough.
    orphaning: bool,
}

impl SearchRequest {
    fn new(owner: &Meta, scope: SearchScope) -> Self {
        Self { namespace: owner.namespace.clone(), scope, orphaning: orphans_dependents(owner) }
    }

    fn needs_list(&self, kind: &Kind, view: &View) -> bool {
        if !kind.namespaced && !self.namespace.is_empty() {
            return false;
        }
        self.scope == SearchScope::All
            || (self.scope >= SearchScope::Spread && kind.class() != Class::Other)
            || (self.scope >= SearchScope::Owned && view.objects.has_owned(kind, &self.namespace))
            || !view.objects.is_followed(kind)
    }
}

/// One owner's search.
struct Search {
    request: SearchRequest,
    /// The kinds that remain to be listed. `None` before its first round.
    unlisted: Option<Vec<Arc<Kind>>>,
    found: Vec<Dependent>,
    updated: Instant,
}

impl Search {
    fn new(request: SearchRequest) -> Self {
        Self { request, unlisted: None, found: Vec::new(), updated: Instant::now() }
    }

    fn is_complete(&self) -> bool {
        self.unlisted.as_ref().is_some_and(Vec::is_empty)
    }

    fn has_lapsed(&self) -> bool {
        self.is_complete() && self.updated.elapsed() >= ANSWER_LIFETIME
    }

    /// Takes in a round: the objects that name this owner, and the lists that failed, each with for how long.
    fn advance(&mut self, mut found: Vec<Dependent>, failed: &[(List, Duration)]) {
        let Some(unlisted) = self.unlisted.as_mut().filter(|unlisted| !unlisted.is_empty()) else { return };
        let SearchRequest { namespace, scope, .. } = &self.request;
        found.retain(|dependent| unlisted.contains(&dependent.kind) && can_own(namespace, &dependent.meta));
        let patience = if *scope == SearchScope::All { OUTAGE_TIMEOUT_ACROSS_WORKERS } else { OUTAGE_TIMEOUT };
        unlisted.retain(|kind| failed.iter().any(|(list, lasted)| list.covers(kind, namespace) && *lasted < patience));
        self.found.append(&mut found);
        self.updated = Instant::now();
    }
}

/// One kind in one namespace, or with an empty one in the whole cluster.
#[derive(Clone)]
struct List {
    kind: Arc<Kind>,
    namespace: Text,
}

impl List {
    fn covers(&self, kind: &Kind, namespace: &str) -> bool {
        *self.kind == *kind && (self.namespace.is_empty() || self.namespace == namespace)
    }
}

/// A kind whose lists fail.
struct Outage {
    since: Instant,
    last_error: Instant,
    /// Where that was. A broken conversion webhook fails only the lists that have something to convert.
    namespace: Text,
}

#[derive(Default)]
struct State {
    searches: HashMap<Uid, Search>,
    outages: HashMap<Arc<Kind>, Outage>,
}

pub(super) struct DependentSearch {
    view: View,
    state: UntilRestore<State>,
    /// When the next round may begin. Locked for the length of a round.
    next_round: tokio::sync::Mutex<Instant>,
}

impl DependentSearch {
    pub(super) fn new(view: View) -> Self {
        Self { view, state: UntilRestore::default(), next_round: Instant::now().into() }
    }

    /// The dependents of a terminating `owner`. `None` means not yet, and the key will run again.
    pub(super) async fn find(&self, owner: &Meta, scope: SearchScope, cx: &Context) -> Result<Option<Vec<Dependent>>> {
        let ask = || self.with_state(|state| state.ask(&owner.uid, SearchRequest::new(owner, scope)));
        let mut dependents = ask();
        if dependents.is_none()
            && let Ok(mut next_round) = self.next_round.try_lock()
            && *next_round <= Instant::now()
        {
            let began = Instant::now();
            let outcome = self.round(cx).await;
            *next_round = Instant::now() + began.elapsed().clamp(POLL, MAX_PAUSE);
            outcome?;
            dependents = ask();
        }
        if dependents.is_none() {
            cx.wake_after(POLL);
        }
        Ok(dependents)
    }

    /// Makes `found` the next answer for `owner`, which spares it another round.
    pub(super) fn keep(&self, owner: &Meta, scope: SearchScope, found: Vec<Dependent>) {
        let search = Search { unlisted: Some(Vec::new()), found, ..Search::new(SearchRequest::new(owner, scope)) };
        self.with_state(|state| state.searches.insert(owner.uid.clone(), search));
    }

    async fn round(&self, cx: &Context) -> Result {
        let (owners, is_broad) = self.with_state(State::due);
        if owners.is_empty() {
            return Ok(());
        }
        let discovery = &self.view.discovery;
        let catalog = if is_broad { discovery.refresh().await? } else { discovery.settled().await? };
        let kinds = self.kinds(&catalog);
        let lists = self.with_state(|state| state.plan(&owners, &kinds, &self.view));

        let began = Instant::now();
        let (mut found, mut errors) = (HashMap::<_, Vec<_>>::default(), Vec::new());
        for (list, outcome) in gather(lists.into_iter().map(|list| self.fetch(list, &owners, cx)).collect()).await {
            match outcome {
                Some(Ok(objects)) => {
                    self.with_state(|state| state.end_outage(&list));
                    for Metadata { meta } in objects {
                        for uid in meta.owner_references.iter().map(|it| &it.uid).collect::<HashSet<_>>() {
                            let dependent = Dependent { kind: list.kind.clone(), meta: meta.clone() };
                            found.entry(uid.clone()).or_default().push(dependent);
                        }
                    }
                }
                Some(Err(error)) if error.is_failure() => errors.push((list, error)),
                Some(Err(error)) => return Err(error),
                None => {}
            }
        }
        if !errors.is_empty() {
            // A failed list counts as an outage of its kind only if discovery works and still has that kind.
            let kinds = self.kinds(&*discovery.refresh().await?);
            errors.retain(|(list, _)| kinds.iter().any(|kind| kind.is(&list.kind.group, &list.kind.resource)));
        }

        self.with_state(|state| {
            let failed: Vec<_> =
                errors.into_iter().map(|(list, error)| state.note_error(list, &error, began)).collect();
            for (uid, search) in state.searches.iter_mut().filter(|(uid, _)| owners.contains(*uid)) {
                search.advance(found.remove(uid).unwrap_or_default(), &failed);
            }
        });
        Ok(())
    }

    /// The dependents of `owners` in one list. `None` if a kind that is passed over anyway is slow to answer.
    async fn fetch(&self, list: List, owners: &HashSet<Uid>, cx: &Context) -> (List, Option<Result<Vec<Metadata>>>) {
        let is_dependent = |it: &Metadata| it.meta.owner_references.iter().any(|owner| owners.contains(&owner.uid));
        let is_hopeless = |outage: &Outage| outage.last_error - outage.since >= OUTAGE_TIMEOUT_ACROSS_WORKERS;
        let is_passed_over = self.with_state(|state| state.outages.get(&list.kind).is_some_and(is_hopeless));
        let (api, query) = (cx.api_for(&list.kind), Query::in_namespace(list.namespace.clone()));
        let objects = api.list_where(&query, is_dependent);
        let outcome = match (is_passed_over, self.view.objects.is_synced(&list.kind)) {
            (false, true) => Some(objects.await),
            (true, true) => timeout(SHORT_TIMEOUT, objects).await.ok(),
            // Its cache cannot list it either, so it hangs and is not merely slow.
            (_, false) => {
                let patience = if is_passed_over { SHORT_TIMEOUT } else { OUTAGE_TIMEOUT_ACROSS_WORKERS };
                Some(timeout(patience, objects).await.unwrap_or_else(|_| Err(Error::failed("its list hangs"))))
            }
        };
        (list, outcome)
    }

    /// The kinds that may have dependents. An aggregated API that is down has left discovery, and keeps its objects.
    fn kinds(&self, catalog: &Catalog) -> Vec<Arc<Kind>> {
        let mut kinds = self.view.objects.kinds();
        kinds.retain(|kind| catalog.failed.contains(&kind.api_version()));
        kinds.extend(catalog.collectable().cloned().map(Arc::new));
        kinds
    }

    fn with_state<T>(&self, edit: impl FnOnce(&mut State) -> T) -> T {
        edit(&mut self.state.lock(&self.view.objects))
    }
}

impl State {
    /// Takes the answer to `request` if it is ready, and otherwise registers the request.
    fn ask(&mut self, owner: &Uid, request: SearchRequest) -> Option<Vec<Dependent>> {
        let is_current = |search: &Search| search.request == request && !search.has_lapsed();
        let search = self.searches.remove(owner).filter(is_current).unwrap_or_else(|| Search::new(request));
        if search.is_complete() {
            return Some(search.found);
        }
        self.searches.insert(owner.clone(), search);
        None
    }

    /// The owners that the next round is for, and whether a new one among them needs every kind.
    fn due(&mut self) -> (HashSet<Uid>, bool) {
        self.searches.retain(|_, search| !search.has_lapsed());
        self.outages.retain(|_, outage| outage.last_error.elapsed() < OUTAGE_LIFETIME);
        let is_due = |it: &Search| it.unlisted.is_none() || (!it.is_complete() && it.updated.elapsed() >= RETRY);
        let owners = self.searches.iter().filter(|(_, search)| is_due(search)).map(|(uid, _)| uid.clone());
        let is_broad = |it: &Search| it.unlisted.is_none() && it.request.scope == SearchScope::All;
        (owners.collect(), self.searches.values().any(is_broad))
    }

    /// Chooses among `kinds` for the new searches of `owners`, and returns the lists that serve them all.
    fn plan(&mut self, owners: &HashSet<Uid>, kinds: &[Arc<Kind>], view: &View) -> Vec<List> {
        let (mut choices, mut wanted) = (HashMap::default(), Vec::new());
        for (_, Search { request, unlisted, .. }) in self.searches.iter_mut().filter(|(uid, _)| owners.contains(*uid)) {
            let choose = || kinds.iter().filter(|kind| request.needs_list(kind, view)).cloned().collect::<Vec<_>>();
            let unlisted =
                unlisted.get_or_insert_with(|| choices.entry(request.clone()).or_insert_with(choose).clone());
            wanted
                .extend(unlisted.iter().map(|kind| List { kind: kind.clone(), namespace: request.namespace.clone() }));
        }
        shared(wanted)
    }

    fn end_outage(&mut self, list: &List) {
        if self.outages.get(&list.kind).is_some_and(|outage| list.covers(&list.kind, &outage.namespace)) {
            self.outages.remove(&list.kind);
        }
    }

    /// Notes that a list which was sent no earlier than `sent` has failed, and says for how long its kind has.
    fn note_error(&mut self, list: List, error: &Error, sent: Instant) -> (List, Duration) {
        let since = self.outages.get(&list.kind).map_or(sent, |outage| outage.since);
        let outage = Outage { since, last_error: Instant::now(), namespace: list.namespace.clone() };
        if self.outages.insert(list.kind.clone(), outage).is_none() {
            tracing::warn!(kind = %list.kind, %error, "cannot list this kind, which delays deletions; repair its API");
        }
        (list, since.elapsed())
    }
}

/// The fewest lists that cover those `wanted`, without reading the whole cluster for the sake of a few namespaces.
fn shared(wanted: Vec<List>) -> Vec<List> {
    let mut by_kind = HashMap::<_, BTreeSet<_>>::default();
    for List { kind, namespace } in wanted {
        by_kind.entry(kind).or_default().insert(namespace);
    }
    let mut lists = Vec::new();
    for (kind, mut namespaces) in by_kind {
        if namespaces.contains("") || namespaces.len() > MAX_NAMESPACES {
            namespaces = [Text::default()].into();
        }
        lists.extend(namespaces.into_iter().map(|namespace| List { kind: kind.clone(), namespace }));
    }
    lists
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;
    use crate::lifecycle::garbage_collector::{FOREGROUND, ORPHAN};

    const PODS: Kind = Kind::namespaced("", "v1", "Pod", "pods");
    const JOBS: Kind = Kind::namespaced("batch", "v1", "Job", "jobs");
    const SECRETS: Kind = Kind::namespaced("", "v1", "Secret", "secrets");
    const NODES: Kind = Kind::cluster_scoped("", "v1", "Node", "nodes");

    fn owner(namespace: &str, finalizer: &str) -> Meta {
        let (deletion_timestamp, finalizers) = (Some(Timestamp::UNIX_EPOCH), vec![finalizer.into()]);
        Meta { namespace: namespace.into(), deletion_timestamp, finalizers, ..Meta::default() }
    }

    fn pods_in(namespace: &str) -> List {
        List { kind: Arc::new(PODS), namespace: namespace.into() }
    }

    #[test]
    fn every_kind_is_listed_only_where_another_worker_could_be_left_with_a_dependent() {
        use SearchScope::*;
        let breadths = |kind: &Kind, namespace| {
            [FOREGROUND, ORPHAN].map(|it| SearchScope::of(kind, &owner(namespace, it), &Layout::splitting(["split"])))
        };
        assert_eq!([breadths(&PODS, "shop"), breadths(&SECRETS, "shop")], [[Unsynced, Owned]; 2]);
        assert_eq!(breadths(&JOBS, "split"), [Unsynced, Owned]);
        assert_eq!(breadths(&SECRETS, "split"), [Spread, Spread]);
        assert_eq!(breadths(&PODS, "split"), [Unsynced, All]);
        assert_eq!(breadths(&NODES, ""), [All, All]);
    }

    #[test]
    fn owners_share_their_lists() {
        let namespaces = |wanted| shared(wanted).into_iter().map(|list| list.namespace).collect::<Vec<_>>();
        assert_eq!(namespaces(["a", "b", "a"].map(pods_in).into()), ["a", "b"]);
        assert_eq!(namespaces(["a", ""].map(pods_in).into()), [""]);
        assert_eq!(namespaces((0..1000).map(|n| pods_in(&n.to_string())).collect()), [""]);
    }

    #[test]
    fn a_failing_list_holds_up_only_its_own_owners_and_only_for_a_while() {
        let is_complete = |scope, failing, lasted| {
            let mut search = Search::new(SearchRequest::new(&owner("shop", ORPHAN), scope));
            search.unlisted = Some(vec![Arc::new(PODS), Arc::new(JOBS)]);
            search.advance(Vec::new(), &[(pods_in(failing), lasted)]);
            search.is_complete()
        };
        assert!(!is_complete(SearchScope::Owned, "shop", RETRY) && !is_complete(SearchScope::Owned, "", RETRY));
        assert!(
            is_complete(SearchScope::Owned, "blog", RETRY) && is_complete(SearchScope::Owned, "shop", OUTAGE_TIMEOUT)
        );
        assert!(!is_complete(SearchScope::All, "shop", OUTAGE_TIMEOUT));
    }

    #[test]
    fn an_answer_serves_only_the_policy_that_asked_for_it() {
        let request = |finalizer| SearchRequest::new(&owner("", finalizer), SearchScope::All);
        for (finalizer, is_answered) in [(FOREGROUND, true), (ORPHAN, false)] {
            let (mut state, uid) = (State::default(), Uid::default());
            state
                .searches
                .insert(uid.clone(), Search { unlisted: Some(Vec::new()), ..Search::new(request(FOREGROUND)) });
            assert_eq!(state.ask(&uid, request(finalizer)).is_some(), is_answered);
        }
    }
}
