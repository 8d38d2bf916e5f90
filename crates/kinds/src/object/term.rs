//! The terms under which objects are found.

#![allow(clippy::disallowed_types, reason = "the key must stay secret, and no order depends on it")]

use std::{
    hash::{BuildHasher, RandomState},
    sync::LazyLock,
};

use super::Uid;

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

    /// The term of each object that names `uid` among its owners.
    pub fn owner(uid: &Uid) -> Self {
        Self::new("owner", &[uid.as_str()])
    }

    /// The term of each object in `namespace` that has no controller.
    pub fn uncontrolled(namespace: &str) -> Self {
        Self::new("uncontrolled", &[namespace])
    }

    /// The term of each object in `namespace` that has this label.
    pub fn label(namespace: &str, key: &str, value: &str) -> Self {
        Self::new("label", &[namespace, key, value])
    }
}
