//! A set of namespaces, which may be all of them.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{ShardSet, Slot};

/// Some namespaces by name, or with [`Namespaces::ALL`] among the names, every one that there is or will be.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Namespaces(BTreeSet<String>);

impl Namespaces {
    /// Stands for every namespace. None can have it as its name.
    pub const ALL: &str = "*";

    /// Whether `namespace` is in the set.
    pub fn contains(&self, namespace: &str) -> bool {
        self.is_all() || self.0.contains(namespace)
    }

    /// Whether every namespace is.
    pub fn is_all(&self) -> bool {
        // It sorts before every name.
        self.0.first().is_some_and(|first| first == Self::ALL)
    }

    /// Whether none is.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The names that it was made of, in order. [`Namespaces::ALL`] may be one.
    pub fn names(&self) -> impl Iterator<Item = &str> + Clone {
        self.0.iter().map(String::as_str)
    }

    /// The home slots of the namespaces.
    pub fn homes(&self) -> ShardSet {
        if self.is_all() { ShardSet::all_slots() } else { self.names().map(Slot::home).collect() }
    }

    /// The namespaces that are in just one of the two sets, or all where those cannot be named.
    #[must_use]
    pub fn differences(&self, other: &Self) -> Self {
        match (self.is_all(), other.is_all()) {
            (true, true) => Self::default(),
            (false, false) => self.0.symmetric_difference(&other.0).collect(),
            _ => [Self::ALL].into_iter().collect(),
        }
    }
}

impl<S: Into<String>> FromIterator<S> for Namespaces {
    fn from_iter<I: IntoIterator<Item = S>>(names: I) -> Self {
        Self(names.into_iter().map(Into::into).collect())
    }
}

#[test]
fn all_namespaces_differ_from_any_that_are_named() {
    let [some, others, all] = [["a", "b"], ["b", "c"], ["0", "*"]].map(Namespaces::from_iter);
    assert!(all.contains("z") && !some.contains("z"));
    assert_eq!(some.differences(&others), Namespaces::from_iter(["a", "c"]));
    assert!(some.differences(&all).is_all() && all.differences(&Namespaces::from_iter(["*"])).is_empty());
}
