//! What a controller watches.

use std::{collections::BTreeSet, marker::PhantomData, num::NonZeroUsize, panic::AssertUnwindSafe};

use kube::runtime::reflector::ObjectRef;
use shoal_runtime::{Change, Keys, Object, ObjectKey, Reach, Setup};

use crate::objects::{Child, Watchable, Watched, Whole, kind_of};

type Watch = Box<dyn FnOnce(&mut Setup) + Send>;

/// Says what wakes the reconciler of `K`, as [`kube::runtime::Controller`] does. Give it to [`Fleet::with`](crate::Fleet::with).
#[must_use]
pub struct Controller<K> {
    pub(crate) watches: Vec<Watch>,
    /// What the fence must cover.
    pub(crate) written: BTreeSet<String>,
    pub(crate) concurrency: Option<NonZeroUsize>,
    kind: PhantomData<fn() -> K>,
}

impl<K: Watchable> Default for Controller<K> {
    fn default() -> Self {
        Self::new()
    }
}

impl<K: Watchable> Controller<K> {
    /// Reconciles each `K` when it changes. It belongs to the slot of its namespace, or of its name if it has none.
    pub fn new() -> Self {
        Self { watches: Vec::new(), written: BTreeSet::new(), concurrency: None, kind: PhantomData }.writes::<K>()
    }

    /// Also when a `C` that it owns changes. Only their metadata is kept.
    pub fn owns<C: Watchable>(mut self) -> Self {
        let (kind, is_namespaced) = (kind_of::<C>(), kind_of::<K>().namespaced);
        let trigger = move |change: Change<&Child<K, C>>, keys: &Keys| {
            for child in change.versions() {
                let namespace = if is_namespaced { child.meta().namespace.clone() } else { Default::default() };
                keys.add_all(child.owners().map(|owner| ObjectKey::new(namespace.clone(), owner.name.clone())));
            }
        };
        // The children of a cluster-scoped object may be in any worker's namespaces.
        let reach = if is_namespaced { Reach::Share } else { Reach::Everywhere };
        self.watches.push(Box::new(move |setup| drop(setup.watch_kind(kind, reach, trigger))));
        self.writes::<C>()
    }

    /// Also when a `W` changes that `mapper` leads to it from. Every worker keeps every `W`, as it may lead anywhere.
    pub fn watches<W: Watchable, I>(mut self, mapper: impl Fn(&W) -> I + Send + Sync + 'static) -> Self
    where
        I: IntoIterator<Item = ObjectRef<K>>,
    {
        let is_namespaced = kind_of::<K>().namespaced;
        let trigger = move |change: Change<&Whole<W, Watched>>, keys: &Keys| {
            let key = |found: ObjectRef<K>| {
                ObjectKey::new(found.namespace.filter(|_| is_namespaced).unwrap_or_default(), found.name)
            };
            let queue = || change.versions().for_each(|it| keys.add_all(mapper(&it.object).into_iter().map(key)));
            if std::panic::catch_unwind(AssertUnwindSafe(queue)).is_err() {
                tracing::error!(kind = %W::kind(&()), "a mapper panicked, so a change has woken nothing");
            }
        };
        self.watches.push(Box::new(|setup| drop(setup.watch_kind(kind_of::<W>(), Reach::Everywhere, trigger))));
        self
    }

    /// Has the fence cover writes to `W` too. It covers `K` and what that [owns](Self::owns) already.
    pub fn writes<W: Watchable>(mut self) -> Self {
        self.written.insert(kind_of::<W>().to_string());
        self
    }

    /// How many objects one worker reconciles at once. The default is 128.
    pub fn concurrency(self, concurrency: NonZeroUsize) -> Self {
        Self { concurrency: Some(concurrency), ..self }
    }
}
