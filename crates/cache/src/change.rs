//! What a trigger is told.

/// A change to a cache. An object that is replaced by another of the same name is deleted, then added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change<T> {
    /// Nothing happened to the object, but this worker begins to serve more shards, and shows every trigger all that
    /// it has. Keys in other shards are ignored.
    Existing(T),
    /// The object has entered the cache.
    Added(T),
    /// The object has changed.
    Updated {
        /// As it was.
        old: T,
        /// As it is.
        new: T,
    },
    /// The object has left storage for certain. This is how the cache last saw it.
    Deleted(T),
    /// The object has left the cache, and may or may not exist: a list lacked it, or it has moved to another slot.
    Vanished(T),
}

impl<T> Change<T> {
    /// The object before the change, if the cache had it.
    pub fn before(self) -> Option<T> {
        self.sides().0
    }

    /// The object after the change, if the cache has it.
    pub fn after(self) -> Option<T> {
        self.sides().1
    }

    /// The object before and after the change, as far as they exist.
    pub fn versions(self) -> impl Iterator<Item = T> {
        let (before, after) = self.sides();
        before.into_iter().chain(after)
    }

    /// The newest version of the object that the cache has seen.
    pub fn latest(self) -> T {
        match self {
            Self::Existing(it) | Self::Added(it) | Self::Deleted(it) | Self::Vanished(it) => it,
            Self::Updated { new, .. } => new,
        }
    }

    fn sides(self) -> (Option<T>, Option<T>) {
        match self {
            Self::Existing(new) | Self::Added(new) => (None, Some(new)),
            Self::Updated { old, new } => (Some(old), Some(new)),
            Self::Deleted(old) | Self::Vanished(old) => (Some(old), None),
        }
    }

    /// The same change to another view of the object, if `convert` gives one.
    pub fn try_map<'a, U>(&'a self, convert: impl Fn(&'a T) -> Option<U>) -> Option<Change<U>> {
        Some(match self {
            Self::Existing(it) => Change::Existing(convert(it)?),
            Self::Added(it) => Change::Added(convert(it)?),
            Self::Updated { old, new } => Change::Updated { old: convert(old)?, new: convert(new)? },
            Self::Deleted(it) => Change::Deleted(convert(it)?),
            Self::Vanished(it) => Change::Vanished(convert(it)?),
        })
    }
}
