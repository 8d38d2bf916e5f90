//! Indexed, write-through caches.

mod anchor;
mod change;
mod lag;
mod progress;
mod searches;
mod share;
mod store;
mod table;

use std::{marker::PhantomData, sync::Arc};

pub(crate) use anchor::Anchor;
pub use change::Change;
use progress::Progress;
pub(crate) use share::{Coverage, FeedId, Share, Source, Width, slot_list};
use store::Store;
pub(crate) use store::Stored;
pub(crate) use table::{Observation, Table, Trigger};

use crate::{Kind, Meta, Object, ObjectKey, Selector, Term, Text, kinds::downcast};

/// This worker's objects of one kind. It shows each write of ours as soon as that has returned.
///
/// Lookups return objects in no particular order.
pub struct Cache<K> {
    pub(crate) table: Arc<Table>,
    kind: PhantomData<fn() -> K>,
}

impl<K> Clone for Cache<K> {
    fn clone(&self) -> Self {
        Self { table: self.table.clone(), kind: PhantomData }
    }
}

impl<K: Object> Cache<K> {
    pub(crate) fn new(table: Arc<Table>) -> Self {
        Self { table, kind: PhantomData }
    }

    /// The object with this key.
    pub fn get(&self, key: &ObjectKey) -> Option<Arc<K>> {
        downcast(self.table.read().store.get(key)?.clone())
    }

    /// Whether the server has the kind. Only an [optional](crate::Resource::OPTIONAL) one can be missing.
    pub fn is_offered(&self) -> bool {
        !self.table.read().absent
    }

    /// The kind, in the version that the server has.
    pub fn kind(&self) -> &Kind {
        self.table.source.served()
    }

    /// Every object.
    pub fn all(&self) -> Vec<Arc<K>> {
        collect(self.table.read().store.all())
    }

    /// The objects in a namespace.
    pub fn in_namespace(&self, namespace: &Text) -> Vec<Arc<K>> {
        collect(self.table.read().store.in_namespace(namespace))
    }

    /// The objects whose controller is `owner`, in its own namespace.
    pub fn controlled_by(&self, owner: &Meta) -> Vec<Arc<K>> {
        let controlled = |object: &&Stored| {
            let meta = object.meta();
            meta.is_controlled_by(&owner.uid) && (owner.namespace.is_empty() || meta.namespace == owner.namespace)
        };
        collect(self.table.read().store.indexed(Term::owner(&owner.uid)).filter(controlled))
    }

    /// The objects in a namespace that have no controller.
    pub fn uncontrolled(&self, namespace: &str) -> Vec<Arc<K>> {
        self.indexed(Term::uncontrolled(namespace))
    }

    /// The objects in a namespace that `selector` matches.
    pub fn matching(&self, namespace: &Text, selector: &Selector) -> Vec<Arc<K>> {
        let store = &self.table.read().store;
        let matches = |object: &&Stored| selector.matches(&object.meta().labels);
        let terms = selector.required_labels().iter().map(|(key, value)| Term::label(namespace, key, value));
        match rarest(store, terms.collect()) {
            Some(term) => collect(store.indexed(term).filter(matches)),
            None => collect(store.in_namespace(namespace).filter(matches)),
        }
    }

    /// The objects in a namespace whose deletion this worker is asking for right now.
    pub fn being_deleted(&self, namespace: &str) -> Vec<Arc<K>> {
        collect(self.table.being_removed(namespace).iter())
    }

    /// The objects that gave `term` in [`Object::index`].
    pub fn indexed(&self, term: Term) -> Vec<Arc<K>> {
        collect(self.table.read().store.indexed(term))
    }

    /// Whether any object gave `term`. It costs the same however many did.
    pub fn has_indexed(&self, term: Term) -> bool {
        self.table.read().store.indexed(term).next().is_some()
    }
}

/// The term with the fewest objects. The lists are walked in step, so a label that every pod bears costs nothing.
fn rarest(store: &Store, terms: Vec<Term>) -> Option<Term> {
    if terms.len() <= 1 {
        return terms.first().copied();
    }
    let mut lists: Vec<_> = terms.into_iter().map(|term| (term, store.indexed(term))).collect();
    std::iter::repeat(())
        .find_map(|()| lists.iter_mut().find_map(|(term, list)| list.next().is_none().then_some(*term)))
}

fn collect<'a, K: Object>(objects: impl Iterator<Item = &'a Stored>) -> Vec<Arc<K>> {
    objects.cloned().filter_map(downcast).collect()
}
