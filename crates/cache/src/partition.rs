//! The unit of a cache: one kind in one namespace.

use std::{collections::BTreeMap, sync::Arc};

use shoal_kinds::{Object, Text, Version};
use shoal_seams::Instant;

/// An object of any kind, as a cache holds it.
pub type Stored = Arc<dyn Object>;

/// How much of a namespace a partition holds, or a watch shows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Completeness {
    /// Nothing that can be relied on.
    #[default]
    Unlisted,
    /// Our slots' objects, but for strays, which bear the label of another worker's slot.
    Filtered,
    /// All of our slots' objects, whatever their labels.
    Unfiltered,
    /// Every object, whatever its slot.
    Whole,
}

/// How complete a partition is, and when it last became more so.
#[derive(Clone, Copy, Default)]
pub(crate) struct State {
    completeness: Completeness,
    since: Option<Instant>,
}

impl State {
    pub(crate) fn set(&mut self, completeness: Completeness, now: Instant) {
        if completeness > self.completeness {
            self.since = Some(now);
        }
        self.completeness = completeness;
    }

    pub(crate) fn cap(&mut self, completeness: Completeness) {
        self.completeness = self.completeness.min(completeness);
    }

    pub(crate) fn since(self, needed: Completeness) -> Option<Instant> {
        self.since.filter(|_| self.completeness >= needed)
    }
}

pub(crate) struct Tombstone {
    /// As it was last cached.
    pub(crate) object: Stored,
    /// The serial of the last request that was made before it.
    pub(crate) after: u64,
}

#[derive(Default)]
pub(crate) struct Partition {
    /// By name, each object's place in the store.
    pub(crate) objects: BTreeMap<Text, usize>,
    /// What our own writes removed, until the watch agrees.
    pub(crate) tombstones: BTreeMap<Text, Tombstone>,
    /// When the watch saw objects go while a list was on its way, which may be older and still have them.
    pub(crate) departures: BTreeMap<Text, Version>,
    /// All that happened up to here is known, so a watch that is further behind only repeats it.
    pub(crate) version: Version,
    pub(crate) state: State,
    /// A write of ours may have landed unseen, and only a consistent list of the namespace will tell.
    pub(crate) is_in_doubt: bool,
}

impl Partition {
    pub(crate) fn is_empty(&self) -> bool {
        self.objects.is_empty() && self.tombstones.is_empty() && self.departures.is_empty()
    }
}
