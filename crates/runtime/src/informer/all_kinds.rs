//! A cache of every kind that the server has, which follows discovery.
//!
//! A kind that a controller caches anyway is not watched a second time. The others are watched as metadata.

use std::{sync::Arc, time::Duration};

use parking_lot::RwLock;
use shoal_seams::HashMap;
use tokio::{sync::watch, time::timeout};
use tokio_util::task::AbortOnDropHandle;

use super::View;
use crate::{
    Catalog, Discovery, Kind, Meta, Object, ObjectKey, Term, Text, Uid, Version,
    backoff::Backoff,
    cache::{Coverage, Source, Table, Trigger},
    engine::Env,
};

/// Stock's period for looking for new kinds.
const REDISCOVERY: Duration = Duration::from_secs(30);

/// Discovery shows a new CustomResourceDefinition or APIService shortly after its last change. This is the first
/// wait after such a change; it doubles up to [`REDISCOVERY`].
const SETTLING: Duration = Duration::from_millis(500);

/// An object of a kind that is not known at compile time.
#[derive(Clone)]
pub struct AnyObject {
    /// Its kind, in the version that is watched.
    pub kind: Arc<Kind>,
    object: Arc<dyn Object>,
}

impl AnyObject {
    pub(crate) fn new(table: &Table, object: &Arc<dyn Object>) -> Self {
        Self { kind: table.source.served().clone(), object: object.clone() }
    }

    /// Its metadata. Labels and annotations may be missing.
    pub fn meta(&self) -> &Meta {
        self.object.meta()
    }
}

/// This worker's objects of every kind that can be listed, watched and deleted, except Events. Cluster-scoped kinds
/// are there in full.
///
/// Shards are served without waiting for these caches, so that one broken API stalls nothing else.
#[derive(Clone)]
pub struct AllKinds(Arc<Inner>);

struct Inner {
    tables: RwLock<Vec<Arc<Table>>>,
    triggers: RwLock<Vec<Trigger>>,
    view: watch::Receiver<View>,
    discovery: Discovery,
}

impl AllKinds {
    pub(crate) fn new(view: watch::Receiver<View>, discovery: Discovery) -> Self {
        Self(Arc::new(Inner { tables: RwLock::default(), triggers: RwLock::default(), view, discovery }))
    }

    /// The cached object with this key, in whichever version of `kind` is watched.
    pub fn get(&self, kind: &Kind, key: &ObjectKey) -> Option<AnyObject> {
        let table = self.table(kind)?;
        table.read().store.get(key).map(|object| AnyObject::new(&table, object))
    }

    /// The cached objects that name `owner` among their owners, in any namespace.
    pub fn dependents(&self, owner: &Uid) -> Vec<AnyObject> {
        let (term, mut dependents) = (Term::owner(owner), Vec::new());
        for table in self.tables() {
            dependents.extend(table.read().store.indexed(term).map(|object| AnyObject::new(&table, object)));
        }
        dependents
    }

    /// How many objects of `kind` are cached in `namespace`. `None` if the kind is not watched, or the namespace is
    /// split and objects of this kind spread over its slots.
    pub fn count(&self, kind: &Kind, namespace: &Text) -> Option<usize> {
        let table = self.table(kind)?;
        let state = table.read();
        let partial = state.share.layout.is_split(namespace) && table.source.is_spread();
        (!partial).then(|| state.store.in_namespace(namespace).count())
    }

    /// Whether any cached object of `kind` in `namespace` has an owner.
    pub fn has_owned(&self, kind: &Kind, namespace: &Text) -> bool {
        self.table(kind).is_some_and(|table| {
            table.read().store.in_namespace(namespace).any(|object| !object.meta().owner_references.is_empty())
        })
    }

    /// Changes whenever the caches are dropped because etcd may have been restored. What was learnt from the server
    /// before must then be dropped too.
    pub fn generation(&self) -> u64 {
        self.0.view.borrow().reset_at
    }

    /// The kinds that are watched. There are none until discovery has first answered.
    pub fn kinds(&self) -> Vec<Arc<Kind>> {
        self.0.tables.read().iter().map(|table| table.source.served().clone()).collect()
    }

    /// Whether `kind` is watched, and has been listed since this worker last gained shards.
    pub fn is_synced(&self, kind: &Kind) -> bool {
        let serial = self.0.view.borrow().serial;
        self.table(kind).is_some_and(|table| table.read().synced_to >= serial)
    }

    /// Whether it is synced, and its watch is not known to have failed since.
    pub fn is_followed(&self, kind: &Kind) -> bool {
        self.is_synced(kind) && self.table(kind).is_some_and(|table| !table.read().is_failing)
    }

    pub(crate) fn table(&self, kind: &Kind) -> Option<Arc<Table>> {
        self.0.tables.read().iter().find(|table| table.source.kind.is(&kind.group, &kind.resource)).cloned()
    }

    pub(crate) fn tables(&self) -> Vec<Arc<Table>> {
        self.0.tables.read().clone()
    }

    pub(crate) fn add_trigger(&self, trigger: Trigger) {
        self.0.triggers.write().push(trigger);
    }

    pub(crate) fn drop_triggers(&self) {
        self.0.triggers.write().clear();
    }

    /// Follows discovery for ever. `typed` are the caches that exist anyway, and hold all of our slots' objects.
    pub(crate) fn run(self, env: Arc<Env>, typed: Vec<Arc<Table>>) -> impl Future<Output = ()> {
        typed.iter().for_each(|table| self.attach(table));
        async move {
            let mut informers = HashMap::default();
            let (mut backoff, mut pause) = (Backoff::reconnect(), REDISCOVERY);
            loop {
                match self.0.discovery.refresh().await {
                    Ok(catalog) => self.follow(&env, &catalog, &typed, &mut informers),
                    Err(error) => {
                        tracing::warn!(%error, "cannot discover the server's kinds; retrying");
                        backoff.wait().await;
                        continue;
                    }
                }
                backoff.reset();
                if timeout(pause, self.0.discovery.doubted()).await.is_ok() {
                    pause = SETTLING;
                    tokio::time::sleep(pause).await;
                }
                pause = REDISCOVERY.min(pause * 2);
            }
        }
    }

    fn follow(
        &self,
        env: &Arc<Env>,
        catalog: &Catalog,
        typed: &[Arc<Table>],
        informers: &mut HashMap<Kind, (Arc<Table>, AbortOnDropHandle<()>)>,
    ) {
        let is_typed = |kind: &Kind| typed.iter().any(|table| table.source.kind.is(&kind.group, &kind.resource));
        let wanted: Vec<_> = catalog.collectable().filter(|kind| !is_typed(kind)).collect();
        // A group whose discovery fails may well still have its kinds.
        let is_gone = |kind: &Kind| !wanted.contains(&kind) && !catalog.failed.contains(&kind.api_version());
        let dropped: Vec<_> = informers.extract_if(|kind, _| is_gone(kind)).map(|(_, (table, _))| table).collect();
        // Held from before the first new informer starts, so that a key which it triggers finds its cache.
        let mut tables = self.0.tables.write();
        for kind in wanted {
            if informers.keys().all(|watched| !watched.is(&kind.group, &kind.resource)) {
                let table = Arc::new(Table::new(Source::metadata(kind.clone())));
                self.attach(&table);
                let coverage = Coverage { slots: true, ..Coverage::default() };
                let informer = super::run(env.clone(), table.clone(), coverage, Vec::new());
                informers.insert(kind.clone(), (table, AbortOnDropHandle::new(tokio::spawn(informer))));
            }
        }
        *tables = typed.iter().chain(informers.values().map(|(table, _)| table)).cloned().collect();
        drop(tables);
        // Their watches may have ended before the last deletions, so the triggers are told that all has vanished.
        dropped.iter().for_each(|table| table.apply_list(&None, Vec::new(), Version::NONE, true));
    }

    fn attach(&self, table: &Table) {
        self.0.triggers.read().iter().for_each(|trigger| table.add_trigger(trigger.clone()));
        let kind = &table.source.kind;
        if kind.is("apiextensions.k8s.io", "customresourcedefinitions")
            || kind.is("apiregistration.k8s.io", "apiservices")
        {
            let discovery = self.0.discovery.clone();
            table.add_trigger(Arc::new(move |_, change, _| {
                if !matches!(change, crate::Change::Existing(_)) {
                    discovery.doubt();
                }
            }));
        }
    }
}
