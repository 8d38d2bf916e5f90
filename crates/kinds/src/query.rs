//! What a list or a watch asks for.

use crate::{Selector, Text, Version};

/// Which objects of a kind to list or watch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Query {
    /// Empty for all namespaces.
    pub namespace: Text,
    /// A label selector.
    pub labels: Option<String>,
    /// A field selector.
    pub fields: Option<String>,
    /// Lists no more than this many.
    pub limit: Option<usize>,
}

impl Query {
    /// Every object in `namespace`.
    pub fn in_namespace(namespace: impl Into<Text>) -> Self {
        Self { namespace: namespace.into(), ..Self::default() }
    }

    /// Only those that `selector` matches.
    pub fn matching(self, selector: &Selector) -> Self {
        Self { labels: Some(selector.to_string()), ..self }
    }
}

/// How recent a list must be. A greater one asks for more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Freshness {
    /// The server's cache will do, once it has reached this version.
    NotOlderThan(Version),
    /// As etcd has it now.
    Consistent,
}

impl Freshness {
    /// Whatever the server's cache has.
    pub const ANY: Self = Self::NotOlderThan(Version(1));
}
