//! Warns of references to an owner in a namespace from which it cannot own the dependent.
//!
//! Stock sees that in its graph. A worker does not see the namespaces of others, and has to search the whole cluster.
//! So references share a search, and no deletion waits for one.

use std::{collections::BTreeSet, time::Duration};

use parking_lot::Mutex;
use shoal_runtime::{Context, EventType, Kind, Meta, OwnerReference, Query, Text, kinds::Metadata};
use shoal_seams::{HashMap, HashSet, Instant};
use tokio::time::{sleep, timeout};

/// How long references gather for one search.
const BATCH_PERIOD: Duration = Duration::from_secs(1);

/// The server reads every object for each name, so beyond this many one list of them all costs it less.
const MAX_NAMES: usize = 4;

/// A warning is not worth a longer wait.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(10);

/// A reference to a namespaced owner that is not in its dependent's namespace.
pub(super) struct Suspect {
    pub kind: Kind,
    pub dependent: Meta,
    pub owner_kind: Kind,
    pub reference: OwnerReference,
}

#[derive(Default)]
pub(super) struct InvalidNamespaceReporter {
    waiting: Mutex<Vec<Suspect>>,
    /// Locked during a search, and for as long again.
    turn: tokio::sync::Mutex<()>,
}

impl InvalidNamespaceReporter {
    /// Records an Event for each suspect whose owner exists somewhere. The first caller to come makes the search, and
    /// those who follow before it begins return at once.
    pub(super) async fn report(&self, suspects: Vec<Suspect>, cx: &Context) {
        let is_first = {
            let mut waiting = self.waiting.lock();
            let is_first = waiting.is_empty() && !suspects.is_empty();
            waiting.extend(suspects);
            is_first
        };
        if !is_first {
            return;
        }
        let _wait = shoal_runtime::ExternalWait::begin();
        sleep(BATCH_PERIOD).await;
        let (_turn, began) = (self.turn.lock().await, Instant::now());
        let mut by_kind = HashMap::<_, Vec<_>>::default();
        for suspect in self.waiting.lock().drain(..) {
            by_kind.entry(suspect.owner_kind.clone()).or_default().push(suspect);
        }
        for (owner_kind, suspects) in by_kind {
            search(&owner_kind, &suspects, cx).await;
        }
        sleep(began.elapsed()).await;
    }
}

async fn search(owner_kind: &Kind, suspects: &[Suspect], cx: &Context) {
    let uids: HashSet<_> = suspects.iter().map(|suspect| &suspect.reference.uid).collect();
    let is_sought = |object: &Metadata| uids.contains(&object.meta.uid);
    let (api, mut owners) = (cx.api_for(owner_kind), HashMap::default());
    for query in queries(suspects.iter().map(|suspect| &suspect.reference.name).collect()) {
        let Ok(Ok(found)) = timeout(SEARCH_TIMEOUT, api.list_where(&query, is_sought)).await else { break };
        owners.extend(found.into_iter().map(|Metadata { meta }| (meta.uid, meta.namespace)));
    }
    for Suspect { kind, dependent, reference, .. } in suspects {
        if owners.get(&reference.uid).is_some_and(|namespace| *namespace != dependent.namespace) {
            cx.event(kind, dependent, EventType::Warning, "OwnerRefInvalidNamespace", message(dependent, reference));
        }
    }
}

fn queries(names: BTreeSet<&Text>) -> Vec<Query> {
    let named = |name: &Text| {
        let escaped = name.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=");
        Query { fields: Some(format!("metadata.name={escaped}")), ..Query::default() }
    };
    if names.len() > MAX_NAMES { vec![Query::default()] } else { names.into_iter().map(named).collect() }
}

fn message(Meta { namespace, .. }: &Meta, reference: &OwnerReference) -> String {
    let OwnerReference { api_version, kind, name, uid, .. } = reference;
    format!(
        "ownerRef [{api_version}/{kind}, namespace: {namespace}, name: {name}, uid: {uid}] \
         does not exist in namespace \"{namespace}\""
    )
}

#[test]
fn few_owners_are_sought_by_name_and_many_in_one_list() {
    let names = [r"a,b=c\", "b", "c", "d", "e"].map(Text::from);
    assert_eq!(queries(names.iter().take(1).collect())[0].fields.as_deref(), Some(r"metadata.name=a\,b\=c\\"));
    assert_eq!(queries(names.iter().collect()), [Query::default()]);
}
