//! The terms under which objects are found.

use std::{
    hash::{BuildHasher, RandomState},
    sync::LazyLock,
};

use crate::{Object, Uid};

static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);

/// A key into a cache's index. It is a 64-bit hash under a key that is secret to this process, so an entry costs
/// 16 bytes whatever the text, and nobody can make two terms collide.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Term(u64);

impl Term {
    /// The term for `value` in the index called `index`. An index spans namespaces unless the value includes one.
    pub fn new(index: &'static str, value: &[&str]) -> Self {
        Self(HASHER.hash_one((index, value)))
    }

    pub(crate) fn owner(uid: &Uid) -> Self {
        Self::new("owner", &[uid.as_str()])
    }

    pub(super) fn uncontrolled(namespace: &str) -> Self {
        Self::new("uncontrolled", &[namespace])
    }

    pub(super) fn label(namespace: &str, key: &str, value: &str) -> Self {
        Self::new("label", &[namespace, key, value])
    }
}

pub(super) fn terms(object: &dyn Object) -> Vec<Term> {
    let meta = object.meta();
    let mut terms = Vec::with_capacity(8);
    terms.extend(meta.owner_references.iter().map(|owner| Term::owner(&owner.uid)));
    terms.extend(meta.controller().is_none().then(|| Term::uncontrolled(&meta.namespace)));
    terms.extend(meta.labels.iter().map(|(key, value)| Term::label(&meta.namespace, key, value)));
    object.index(&mut terms);
    terms
}
