//! The objects of one kind, with their index.
//!
//! Watch events, lists and the replies to our own writes all arrive here, in no common order. The invariant is that
//! nothing goes back: a newer version is never replaced by an older one, and what we deleted does not return.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use slab::Slab;

use shoal_seams::HashMap;

use super::Change;
use crate::{Meta, Object, ObjectKey, Term, Text, Version};

pub(crate) type Stored = Arc<dyn Object>;

/// Why an object leaves: [`Change::Deleted`] or [`Change::Vanished`].
pub(crate) type Farewell = fn(Stored) -> Change<Stored>;

#[derive(Default)]
pub(crate) struct Store {
    objects: Slab<Stored>,
    by_key: BTreeMap<ObjectKey, usize>,
    index: BTreeSet<(Term, usize)>,
    /// What our own writes removed, until the watch agrees.
    buried: BTreeMap<ObjectKey, Stored>,
    /// When a watch saw objects go while a list was on its way, which may be older and still have them.
    pub(super) departed: HashMap<ObjectKey, Version>,
    /// The changes that no trigger has been told of yet.
    pub(super) changes: Vec<Change<Stored>>,
}

impl Store {
    pub(crate) fn get(&self, key: &ObjectKey) -> Option<&Stored> {
        self.objects.get(*self.by_key.get(key)?)
    }

    pub(crate) fn len(&self) -> usize {
        self.objects.len()
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Stored> {
        self.objects.iter().map(|(_, object)| object)
    }

    pub(crate) fn in_namespace(&self, namespace: &Text) -> impl Iterator<Item = &Stored> {
        let entries = self.by_key.range(ObjectKey::new(namespace.clone(), "")..);
        entries.take_while(move |(key, _)| key.namespace == *namespace).filter_map(|(_, &id)| self.objects.get(id))
    }

    /// How many namespaces have objects. It looks at every key.
    pub(crate) fn namespaces(&self) -> usize {
        let mut previous = None;
        self.by_key.keys().filter(|key| previous.replace(&key.namespace) != Some(&key.namespace)).count()
    }

    pub(crate) fn indexed(&self, term: Term) -> impl Iterator<Item = &Stored> {
        self.index.range((term, 0)..=(term, usize::MAX)).filter_map(|&(_, id)| self.objects.get(id))
    }

    pub(super) fn buried(&self) -> impl Iterator<Item = &Stored> {
        self.buried.values()
    }

    pub(super) fn is_buried(&self, meta: &Meta) -> bool {
        self.buried.get(&meta.key()).is_some_and(|buried| buried.meta().uid == meta.uid)
    }

    /// Takes in a version of an object, unless something newer is known under its name.
    pub(super) fn observe(&mut self, new: Stored) {
        let (meta, key) = (new.meta(), new.meta().key());
        if self.departed.get(&key).is_some_and(|&departure| meta.resource_version < departure) {
            return;
        }
        if let Some(buried) = self.buried.get(&key) {
            if buried.meta().uid == meta.uid || !supersedes(meta, buried.meta()) {
                return;
            }
            self.buried.remove(&key);
        }
        match self.by_key.get(&key).copied() {
            Some(id) if !supersedes(meta, self.objects[id].meta()) => {}
            Some(id) if self.objects[id].meta().uid == meta.uid => self.update(id, new),
            Some(_) => {
                let predecessor = self.take(&key);
                self.changes.extend(predecessor.map(Change::Deleted));
                self.insert(key, new);
            }
            None => self.insert(key, new),
        }
    }

    /// Drops an object on the word of the watch, unless we know of a later version.
    pub(super) fn forget(&mut self, meta: &Meta, farewell: Farewell) {
        let key = meta.key();
        let concerned =
            |known: &Stored| known.meta().uid == meta.uid && known.meta().resource_version <= meta.resource_version;
        if self.buried.get(&key).is_some_and(concerned) {
            self.buried.remove(&key);
        } else if self.get(&key).is_some_and(concerned) {
            let object = self.take(&key);
            self.changes.extend(object.map(farewell));
        }
    }

    /// Drops an object on the word of a write's reply, and ignores what the watch has yet to tell of its past.
    pub(super) fn bury(&mut self, meta: &Meta, farewell: Farewell) {
        let key = meta.key();
        if self.get(&key).is_some_and(|known| known.meta().uid == meta.uid)
            && let Some(object) = self.take(&key)
        {
            self.buried.insert(key, object.clone());
            self.changes.push(farewell(object));
        }
    }

    /// Takes in a list, made at `version`, of the objects that `covers` accepts.
    pub(super) fn replace(&mut self, listed: Vec<Stored>, version: Version, covers: impl Fn(&ObjectKey) -> bool) {
        let present: HashMap<_, _> = listed.iter().map(|it| (&it.meta().uid, it.meta().resource_version)).collect();
        // What we wrote after the list was made is not in it. For the rest it is right even if it goes back, as it
        // does after a restore from a snapshot.
        let missing = |key: &ObjectKey, meta: &Meta| {
            covers(key)
                && present.get(&meta.uid).is_none_or(|&listed| listed < meta.resource_version)
                && version.known().is_none_or(|at| meta.resource_version <= at)
        };
        self.buried.retain(|key, object| !missing(key, object.meta()));
        let vanished = self.take_if(missing);
        self.changes.extend(vanished.into_iter().map(Change::Vanished));
        listed.into_iter().for_each(|object| self.observe(object));
    }

    /// Drops what is no longer this worker's concern, and tells nobody.
    pub(super) fn retain(&mut self, keep: impl Fn(&Meta) -> bool) {
        self.buried.retain(|_, object| keep(object.meta()));
        self.take_if(|_, meta| !keep(meta));
    }

    fn insert(&mut self, key: ObjectKey, object: Stored) {
        let id = self.objects.insert(object.clone());
        self.by_key.insert(key, id);
        self.index.extend(terms(&*object).into_iter().map(|term| (term, id)));
        self.changes.push(Change::Added(object));
    }

    fn update(&mut self, id: usize, new: Stored) {
        let old = std::mem::replace(&mut self.objects[id], new.clone());
        let (old_terms, new_terms) = (terms(&*old), terms(&*new));
        if old_terms != new_terms {
            self.unindex(id, old_terms);
            self.index.extend(new_terms.into_iter().map(|term| (term, id)));
        }
        self.changes.push(Change::Updated { old, new });
    }

    fn take(&mut self, key: &ObjectKey) -> Option<Stored> {
        let id = self.by_key.remove(key)?;
        let object = self.objects.try_remove(id)?;
        self.unindex(id, terms(&*object));
        Some(object)
    }

    fn take_if(&mut self, doomed: impl Fn(&ObjectKey, &Meta) -> bool) -> Vec<Stored> {
        let entries = self.by_key.iter().filter(|&(key, &id)| doomed(key, self.objects[id].meta()));
        let keys: Vec<_> = entries.map(|(key, _)| key.clone()).collect();
        keys.iter().filter_map(|key| self.take(key)).collect()
    }

    fn unindex(&mut self, id: usize, terms: Vec<Term>) {
        for term in terms {
            self.index.remove(&(term, id));
        }
    }
}

fn terms(object: &dyn Object) -> Vec<Term> {
    let meta = object.meta();
    let mut terms = Vec::with_capacity(8);
    terms.extend(meta.owner_references.iter().map(|owner| Term::owner(&owner.uid)));
    terms.extend(meta.controller().is_none().then(|| Term::uncontrolled(&meta.namespace)));
    terms.extend(meta.labels.iter().map(|(key, value)| Term::label(&meta.namespace, key, value)));
    object.index(&mut terms);
    terms
}

fn supersedes(new: &Meta, old: &Meta) -> bool {
    new.resource_version.known().is_none_or(|version| version > old.resource_version)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{kinds::Metadata, testing::seeded};

    fn object(name: &str, uid: &str, version: u64) -> Stored {
        let labels = [("parity", if version.is_multiple_of(2) { "even" } else { "odd" })].into();
        let (name, namespace, resource_version) = (name.into(), "shop".into(), Version(version));
        Arc::new(Metadata {
            meta: Meta { name, namespace, uid: uid.into(), resource_version, labels, ..Meta::default() },
        })
    }

    fn contents<'a>(objects: impl Iterator<Item = &'a Stored>) -> BTreeSet<(String, u64)> {
        objects.map(|object| (object.meta().uid.to_string(), object.meta().resource_version.0)).collect()
    }

    fn only(uid: &str, version: u64) -> BTreeSet<(String, u64)> {
        BTreeSet::from([(uid.to_owned(), version)])
    }

    #[test]
    fn a_lagging_watch_does_not_undo_our_write() {
        let mut store = Store::default();
        store.observe(object("a", "1", 9));
        store.observe(object("a", "1", 8));
        store.observe(object("a", "1", 9));
        assert_eq!(contents(store.all()), only("1", 9));
        assert_eq!(store.changes.len(), 1);
    }

    #[test]
    fn what_we_deleted_stays_deleted_and_its_name_can_be_reused() {
        let mut store = Store::default();
        store.observe(object("a", "1", 1));
        store.bury(object("a", "1", 1).meta(), Change::Deleted);
        store.observe(object("a", "1", 2));
        store.replace(vec![object("a", "1", 2)], Version(2), |_| true);
        assert_eq!(store.len(), 0);

        store.observe(object("a", "2", 4));
        store.forget(object("a", "1", 3).meta(), Change::Deleted);
        assert_eq!(contents(store.all()), only("2", 4));
        assert_eq!(store.buried().count(), 0);
    }

    #[test]
    fn a_list_removes_only_what_it_should_have_shown() {
        let mut store = Store::default();
        [object("old", "1", 1), object("ours", "2", 7)].into_iter().for_each(|object| store.observe(object));
        store.replace(Vec::new(), Version(5), |_| false);
        assert_eq!(store.len(), 2);
        store.replace(Vec::new(), Version(5), |_| true);
        assert_eq!(contents(store.all()), only("2", 7));
        assert!(matches!(store.changes.last(), Some(Change::Vanished(gone)) if gone.meta().name == "old"));
    }

    #[test]
    fn a_later_list_may_take_an_object_back() {
        let mut store = Store::default();
        store.observe(object("a", "1", 9));
        store.replace(vec![object("a", "1", 4)], Version(8), |_| true);
        assert_eq!(contents(store.all()), only("1", 9));
        store.replace(vec![object("a", "1", 4)], Version(1000), |_| true);
        assert_eq!(contents(store.all()), only("1", 4));
    }

    #[test]
    fn a_namesake_is_a_deletion_and_an_addition() {
        let mut store = Store::default();
        store.observe(object("a", "1", 1));
        store.observe(object("a", "2", 3));
        assert!(matches!(store.changes[..], [Change::Added(_), Change::Deleted(_), Change::Added(_)]));
    }

    #[derive(Clone, Debug)]
    enum Step {
        Write { name: u8, delete: bool, ours: bool },
        Watch,
        List,
    }

    fn step() -> impl Strategy<Value = Step> {
        let write =
            (0..3_u8, any::<bool>(), any::<bool>()).prop_map(|(name, delete, ours)| Step::Write { name, delete, ours });
        prop_oneof![5 => write, 3 => Just(Step::Watch), 1 => Just(Step::List)]
    }

    fn deliver(store: &mut Store, (object, deleted): (Stored, bool)) {
        if deleted { store.forget(object.meta(), Change::Deleted) } else { store.observe(object) }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_interleaving_ends_equal_to_the_server(steps in prop::collection::vec(step(), 0..60)) {
            let (mut store, mut server) = (Store::default(), BTreeMap::<u8, Stored>::new());
            let mut unseen = std::collections::VecDeque::new();
            for (version, step) in (1..).zip(steps) {
                match step {
                    Step::Write { name, delete, ours } => {
                        let current = server.remove(&name);
                        let uid = current.as_ref().map_or(version.to_string(), |it| it.meta().uid.to_string());
                        let (written, deleted) = (object(&name.to_string(), &uid, version), delete && current.is_some());
                        match (ours, deleted) {
                            (true, true) => store.bury(written.meta(), Change::Deleted),
                            (true, false) => store.observe(written.clone()),
                            (false, _) => {}
                        }
                        server.extend((!deleted).then(|| (name, written.clone())));
                        unseen.push_back((written, deleted));
                    }
                    Step::Watch => unseen.pop_front().into_iter().for_each(|event| deliver(&mut store, event)),
                    Step::List => {
                        unseen.clear();
                        store.replace(server.values().cloned().collect(), Version(version), |_| true);
                    }
                }
            }
            unseen.into_iter().for_each(|event| deliver(&mut store, event));

            prop_assert_eq!(contents(store.in_namespace(&"shop".into())), contents(server.values()));
            let even = server.values().filter(|it| it.meta().resource_version.0.is_multiple_of(2));
            prop_assert_eq!(contents(store.indexed(Term::label("shop", "parity", "even"))), contents(even));
            prop_assert_eq!((store.buried().count(), store.index.len()), (0, 2 * server.len()));
        }
    }
}
