//! A cache of every kind that the server has, which follows discovery.
//!
//! A kind that a controller caches anyway is not watched a second time. The others are watched as metadata.

use std::sync::Arc;

use super::{Table, Tables};
use crate::{Kind, Meta, Object, ObjectKey, Term, Text, Uid};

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
pub struct AllKinds(pub(crate) Arc<Tables>);

impl AllKinds {
    /// The cached object with this key, in whichever version of `kind` is watched.
    pub fn get(&self, kind: &Kind, key: &ObjectKey) -> Option<AnyObject> {
        let table = self.0.of_kind(kind)?;
        table.read().store().get(key).map(|object| AnyObject::new(&table, object))
    }

    /// The cached objects that name `owner` among their owners, in any namespace.
    pub fn dependents(&self, owner: &Uid) -> Vec<AnyObject> {
        let (term, mut dependents) = (Term::owner(owner), Vec::new());
        for table in self.0.discovered.read().iter() {
            dependents.extend(table.read().store().indexed(term).map(|object| AnyObject::new(table, object)));
        }
        dependents
    }

    /// How many objects of `kind` are cached in `namespace`. `None` if the kind is not watched, or the namespace is
    /// split and objects of this kind spread over its slots.
    pub fn count(&self, kind: &Kind, namespace: &Text) -> Option<usize> {
        let table = self.0.of_kind(kind)?;
        let state = table.read();
        let partial = state.share().layout.is_split(namespace) && table.source.is_spread();
        (!partial).then(|| state.store().in_namespace(namespace).count())
    }

    /// Whether any cached object of `kind` in `namespace` has an owner.
    pub fn has_owned(&self, kind: &Kind, namespace: &Text) -> bool {
        self.0.of_kind(kind).is_some_and(|table| {
            table.read().store().in_namespace(namespace).any(|object| !object.meta().owner_references.is_empty())
        })
    }

    /// Changes whenever the caches are dropped because etcd may have been restored. What was learnt from the server
    /// before must then be dropped too.
    pub fn generation(&self) -> u64 {
        self.0.assignment.borrow().reset_at
    }

    /// The kinds that are watched. There are none until discovery has first answered.
    pub fn kinds(&self) -> Vec<Arc<Kind>> {
        self.0.discovered.read().iter().map(|table| table.source.served().clone()).collect()
    }

    /// Whether `kind` is watched, and has been listed since this worker last gained shards.
    pub fn is_synced(&self, kind: &Kind) -> bool {
        let serial = self.0.assignment.borrow().serial;
        self.0.of_kind(kind).is_some_and(|table| table.read().synced_to() >= serial)
    }

    /// Whether it is synced, and its watch is not known to have failed since.
    pub fn is_followed(&self, kind: &Kind) -> bool {
        self.is_synced(kind) && self.0.of_kind(kind).is_some_and(|table| !table.read().is_failing())
    }
}
