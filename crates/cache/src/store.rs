//! The objects of one kind, by partition, with their index.
//!
//! Watch events, lists and the replies to our own writes all arrive here, in no common order. The invariant is that
//! nothing goes back: a newer version is never replaced by an older one, and what was deleted does not return.

use std::collections::{BTreeMap, BTreeSet};

use shoal_kinds::{Meta, Object, ObjectKey, Selector, Term, Text, Uid, Version};
use shoal_seams::HashMap;
use slab::Slab;

use crate::{
    Change,
    partition::{Partition, State, Stored, Tombstone},
};

/// Why an object leaves: [`Change::Deleted`] or [`Change::Vanished`].
pub(crate) type Removal = fn(Stored) -> Change<Stored>;

/// The cached objects of one kind. Only its [`Reflector`](crate::Reflector) can change it.
#[derive(Default)]
pub struct Store {
    objects: Slab<Stored>,
    index: BTreeSet<(Term, usize)>,
    pub(crate) partitions: BTreeMap<Text, Partition>,
    /// The state of each namespace that has no partition yet.
    pub(crate) rest: State,
    /// What a reply has shown to be gone, since the last review and before it, each with the last request before that.
    gone: [HashMap<Uid, u64>; 2],
    /// The changes that the triggers have yet to be told.
    pub(crate) changes: Vec<Change<Stored>>,
}

impl Store {
    /// The object with this key.
    pub fn get(&self, key: &ObjectKey) -> Option<&Stored> {
        self.named(&key.namespace, &key.name)
    }

    /// How many objects there are.
    pub fn count(&self) -> usize {
        self.objects.len()
    }

    /// Every object.
    pub fn all(&self) -> impl Iterator<Item = &Stored> {
        self.objects.iter().map(|(_, object)| object)
    }

    /// The objects of a namespace, by name.
    pub fn in_namespace(&self, namespace: &str) -> impl Iterator<Item = &Stored> + use<'_> {
        self.partitions.get(namespace).into_iter().flat_map(|it| it.objects.values()).map(|&id| &self.objects[id])
    }

    /// The objects that have `term`.
    pub fn indexed(&self, term: Term) -> impl Iterator<Item = &Stored> {
        self.index.range((term, 0)..=(term, usize::MAX)).map(|&(_, id)| &self.objects[id])
    }

    /// The objects of a namespace that `selector` matches.
    pub fn matching(&self, namespace: &str, selector: &Selector) -> Vec<&Stored> {
        let matches = |object: &&Stored| selector.matches(&object.meta().labels);
        let terms = selector.required_labels().iter().map(|(key, value)| Term::label(namespace, key, value));
        match self.rarest(terms.collect()) {
            Some(term) => self.indexed(term).filter(matches).collect(),
            None => self.in_namespace(namespace).filter(matches).collect(),
        }
    }

    /// What our own writes removed, and the watch has yet to confirm.
    pub fn tombstones(&self) -> impl Iterator<Item = &Stored> {
        self.partitions.values().flat_map(|partition| partition.tombstones.values()).map(|it| &it.object)
    }

    pub(crate) fn has_tombstone(&self, meta: &Meta) -> bool {
        let tombstone = self.partitions.get(&meta.namespace).and_then(|it| it.tombstones.get(&meta.name));
        tombstone.is_some_and(|removed| removed.object.meta().uid == meta.uid)
    }

    pub(crate) fn named(&self, namespace: &str, name: &str) -> Option<&Stored> {
        self.objects.get(*self.partitions.get(namespace)?.objects.get(name)?)
    }

    /// The version up to which the partition's own past is known, whatever its watch has shown.
    pub(crate) fn version_of(&self, namespace: &str) -> Version {
        self.partitions.get(namespace).map_or(Version::NONE, |partition| partition.version)
    }

    pub(crate) fn is_in_doubt(&self, namespace: &str) -> bool {
        self.partitions.get(namespace).is_some_and(|partition| partition.is_in_doubt)
    }

    pub(crate) fn partition(&mut self, namespace: &Text) -> &mut Partition {
        let state = self.rest;
        self.partitions.entry(namespace.clone()).or_insert_with(|| Partition { state, ..Partition::default() })
    }

    /// Takes in a version of an object, unless something newer is known under its name.
    pub(crate) fn observe(&mut self, new: Stored) {
        let meta = new.meta();
        if self.gone.iter().any(|gone| gone.contains_key(&meta.uid)) {
            return;
        }
        let partition = self.partition(&meta.namespace);
        if partition.departures.get(&meta.name).is_some_and(|&departure| meta.resource_version < departure) {
            return;
        }
        if let Some(Tombstone { object: removed, .. }) = partition.tombstones.get(&meta.name) {
            if removed.meta().uid == meta.uid || !supersedes(meta, removed.meta()) {
                return;
            }
            partition.tombstones.remove(&meta.name);
        }
        match partition.objects.get(&meta.name).copied() {
            Some(id) if !supersedes(meta, self.objects[id].meta()) => {}
            Some(id) if self.objects[id].meta().uid == meta.uid => self.update(id, new),
            Some(id) => {
                let predecessor = self.take(id);
                self.changes.push(Change::Deleted(predecessor));
                self.insert(new);
            }
            None => self.insert(new),
        }
    }

    /// Drops an object on the word of the watch, unless we know of a later version.
    pub(crate) fn forget(&mut self, meta: &Meta, removal: Removal) {
        let Some(partition) = self.partitions.get_mut(&meta.namespace) else { return };
        let is_meant =
            |known: &Stored| known.meta().uid == meta.uid && known.meta().resource_version <= meta.resource_version;
        if partition.tombstones.get(&meta.name).is_some_and(|it| is_meant(&it.object)) {
            partition.tombstones.remove(&meta.name);
        } else if let Some(&id) = partition.objects.get(&meta.name).filter(|&&id| is_meant(&self.objects[id])) {
            let object = self.take(id);
            self.changes.push(removal(object));
        }
    }

    /// Drops an object on the word of a write's reply, and ignores what the watch has yet to tell of its past.
    pub(crate) fn tombstone(&mut self, meta: &Meta, removal: Removal, last_request: u64) {
        let id = self.partitions.get(&meta.namespace).and_then(|partition| partition.objects.get(&meta.name));
        if let Some(&id) = id.filter(|&&id| self.objects[id].meta().uid == meta.uid) {
            let object = self.take(id);
            let tombstone = Tombstone { object: object.clone(), after: last_request };
            self.partition(&meta.namespace).tombstones.insert(meta.name.clone(), tombstone);
            self.changes.push(removal(object));
        }
    }

    /// Keeps out an object that went at an unknown version, which a list from a lagging cache of the server's may still
    /// have. No event will say when it went, so it is remembered for two reviews. By then the cache has caught up, or a
    /// write that rests on its absence has raised the floor of every list.
    pub(crate) fn mark_gone(&mut self, meta: &Meta, last_request: u64) {
        self.gone[0].insert(meta.uid.clone(), last_request);
    }

    pub(crate) fn age_gone(&mut self) {
        self.gone[1] = std::mem::take(&mut self.gone[0]);
    }

    pub(crate) fn remembers_removals(&self) -> bool {
        self.tombstones().next().is_some() || self.gone.iter().any(|gone| !gone.is_empty())
    }

    /// Forgets the removals from before the consistent list with this `serial`, which has the last word on them.
    /// A restore of etcd may have undone them.
    pub(crate) fn overrule(&mut self, namespace: &Text, listed: &[Stored], serial: u64) {
        self.partition(namespace).tombstones.retain(|_, it| it.after >= serial);
        for gone in &mut self.gone {
            for uid in listed.iter().map(|it| &it.meta().uid) {
                if gone.get(uid).is_some_and(|&after| after < serial) {
                    gone.remove(uid);
                }
            }
        }
    }

    /// Takes in a list of one namespace, made at `version`.
    pub(crate) fn replace(&mut self, namespace: &Text, listed: Vec<Stored>, version: Version) {
        let present: HashMap<_, _> = listed.iter().map(|it| (&it.meta().uid, it.meta().resource_version)).collect();
        // What we wrote after the list was made is not in it. For the rest it is right even if it goes back, as it
        // does after a restore from a snapshot.
        let is_kept = |meta: &Meta| {
            present.get(&meta.uid).is_some_and(|&listed| listed >= meta.resource_version)
                || version.known().is_some_and(|at| meta.resource_version > at)
        };
        let vanished = self.retain_in(namespace, is_kept);
        self.changes.extend(vanished.into_iter().map(Change::Vanished));
        let partition = self.partition(namespace);
        partition.version = version;
        for object in &listed {
            // A list that is newer than a departure has the object only if a restore has brought it back.
            if partition.departures.get(&object.meta().name).is_some_and(|&departure| departure <= version) {
                partition.departures.remove(&object.meta().name);
            }
        }
        listed.into_iter().for_each(|object| self.observe(object));
    }

    /// Drops what is no longer this worker's concern, and tells nobody.
    pub(crate) fn retain(&mut self, keep: impl Fn(&Meta) -> bool) {
        for namespace in Vec::from_iter(self.partitions.keys().cloned()) {
            self.retain_in(&namespace, &keep);
        }
    }

    fn retain_in(&mut self, namespace: &str, keep: impl Fn(&Meta) -> bool) -> Vec<Stored> {
        let Some(partition) = self.partitions.get_mut(namespace) else { return Vec::new() };
        partition.tombstones.retain(|_, it| keep(it.object.meta()));
        let doomed = Vec::from_iter(partition.objects.values().copied().filter(|&id| !keep(self.objects[id].meta())));
        doomed.into_iter().map(|id| self.take(id)).collect()
    }

    /// The term with the fewest objects. The lists are walked in step, so a label that every pod bears costs nothing.
    fn rarest(&self, terms: Vec<Term>) -> Option<Term> {
        if terms.len() <= 1 {
            return terms.first().copied();
        }
        let mut lists: Vec<_> = terms.into_iter().map(|term| (term, self.indexed(term))).collect();
        std::iter::repeat(())
            .find_map(|()| lists.iter_mut().find_map(|(term, list)| list.next().is_none().then_some(*term)))
    }

    fn insert(&mut self, object: Stored) {
        let (id, meta) = (self.objects.insert(object.clone()), object.meta());
        self.partition(&meta.namespace).objects.insert(meta.name.clone(), id);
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

    fn take(&mut self, id: usize) -> Stored {
        let object = self.objects.remove(id);
        self.partition(&object.meta().namespace).objects.remove(&object.meta().name);
        self.unindex(id, terms(&*object));
        object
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
    use std::sync::Arc;

    use proptest::{prelude::*, test_runner::RngSeed};
    use shoal_kinds::Metadata;

    use super::*;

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
        store.tombstone(object("a", "1", 1).meta(), Change::Deleted, 0);
        store.observe(object("a", "1", 2));
        store.replace(&"shop".into(), vec![object("a", "1", 2)], Version(2));
        assert_eq!(store.count(), 0);

        store.observe(object("a", "2", 4));
        store.forget(object("a", "1", 3).meta(), Change::Deleted);
        assert_eq!(contents(store.all()), only("2", 4));
        assert_eq!(store.tombstones().count(), 0);
    }

    #[test]
    fn a_list_removes_only_what_it_should_have_shown() {
        let mut store = Store::default();
        [object("old", "1", 1), object("ours", "2", 7)].into_iter().for_each(|object| store.observe(object));
        store.replace(&"blog".into(), Vec::new(), Version(5));
        assert_eq!(store.count(), 2);
        store.replace(&"shop".into(), Vec::new(), Version(5));
        assert_eq!(contents(store.all()), only("2", 7));
        assert!(matches!(store.changes.last(), Some(Change::Vanished(gone)) if gone.meta().name == "old"));
    }

    #[test]
    fn a_later_list_may_take_an_object_back() {
        let mut store = Store::default();
        store.observe(object("a", "1", 9));
        store.replace(&"shop".into(), vec![object("a", "1", 4)], Version(8));
        assert_eq!(contents(store.all()), only("1", 9));
        store.replace(&"shop".into(), vec![object("a", "1", 4)], Version(1000));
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
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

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
                            (true, true) => store.tombstone(written.meta(), Change::Deleted, 0),
                            (true, false) => store.observe(written.clone()),
                            (false, _) => {}
                        }
                        server.extend((!deleted).then(|| (name, written.clone())));
                        unseen.push_back((written, deleted));
                    }
                    Step::Watch => unseen.pop_front().into_iter().for_each(|event| deliver(&mut store, event)),
                    Step::List => {
                        unseen.clear();
                        store.replace(&"shop".into(), server.values().cloned().collect(), Version(version));
                    }
                }
            }
            unseen.into_iter().for_each(|event| deliver(&mut store, event));

            prop_assert_eq!(contents(store.in_namespace("shop")), contents(server.values()));
            let even = server.values().filter(|it| it.meta().resource_version.0.is_multiple_of(2));
            prop_assert_eq!(contents(store.indexed(Term::label("shop", "parity", "even"))), contents(even));
            prop_assert_eq!((store.tombstones().count(), store.index.len()), (0, 2 * server.len()));
        }
    }
}
