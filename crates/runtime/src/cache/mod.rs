//! The caches, as controllers read them.

mod all_kinds;
mod lag;
mod needs;
mod table;
mod tables;

use std::{marker::PhantomData, sync::Arc};

pub use all_kinds::{AllKinds, AnyObject};
pub(crate) use needs::{Anchor, Needs};
use shoal_cache::{Completeness, Input, Stored};
pub(crate) use table::{Occasion, Table, Trigger};
pub(crate) use tables::Tables;

use crate::{Error, Kind, Meta, Object, ObjectKey, Result, Selector, Term, Text, error::Remedy, kinds::downcast};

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
        downcast(self.table.read().store().get(key)?.clone())
    }

    /// Whether the server has the kind. Only an [optional](crate::Resource::OPTIONAL) one can be missing.
    pub fn is_offered(&self) -> bool {
        !self.table.read().is_absent()
    }

    /// The kind, in the version that the server has.
    pub fn kind(&self) -> &Kind {
        self.table.source.served()
    }

    /// Every object.
    pub fn all(&self) -> Vec<Arc<K>> {
        collect(self.table.read().store().all())
    }

    /// The objects in a namespace.
    pub fn in_namespace(&self, namespace: &Text) -> Vec<Arc<K>> {
        collect(self.table.read().store().in_namespace(namespace))
    }

    /// The objects whose controller is `owner`, in its own namespace.
    pub fn controlled_by(&self, owner: &Meta) -> Vec<Arc<K>> {
        let controlled = |object: &&Stored| {
            let meta = object.meta();
            meta.is_controlled_by(&owner.uid) && (owner.namespace.is_empty() || meta.namespace == owner.namespace)
        };
        collect(self.table.read().store().indexed(Term::owner(&owner.uid)).filter(controlled))
    }

    /// The objects in a namespace that have no controller.
    pub fn uncontrolled(&self, namespace: &str) -> Vec<Arc<K>> {
        self.indexed(Term::uncontrolled(namespace))
    }

    /// The objects in a namespace that `selector` matches.
    pub fn matching(&self, namespace: &Text, selector: &Selector) -> Vec<Arc<K>> {
        collect(self.table.read().store().matching(namespace, selector).into_iter())
    }

    /// The objects in a namespace whose deletion this worker is asking for right now.
    pub fn being_deleted(&self, namespace: &str) -> Vec<Arc<K>> {
        collect(self.table.being_removed(namespace).iter())
    }

    /// The objects that gave `term` in [`Object::index`].
    pub fn indexed(&self, term: Term) -> Vec<Arc<K>> {
        collect(self.table.read().store().indexed(term))
    }

    /// Whether any object gave `term`. It costs the same however many did.
    pub fn has_indexed(&self, term: Term) -> bool {
        self.table.read().store().indexed(term).next().is_some()
    }

    /// How many objects there are.
    pub fn count(&self) -> usize {
        self.table.read().store().count()
    }

    /// Has an [on-demand](crate::Setup::watch_on_demand) cache filled and followed. Until it is, the result is an error
    /// that has the key run again then.
    pub fn require(&self) -> Result {
        let listed = self.table.require(&Text::default(), Completeness::Whole);
        listed.map_or(Ok(()), |it| Err(Error::stale("a cache is being filled").with_remedy(Remedy::CatchUp(Some(it)))))
    }

    /// Empties such a cache, and ends its watch.
    pub fn release(&self) {
        self.table.step(Input::Released);
    }
}

fn collect<'a, K: Object>(objects: impl Iterator<Item = &'a Stored>) -> Vec<Arc<K>> {
    objects.cloned().filter_map(downcast).collect()
}
