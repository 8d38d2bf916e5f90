//! Which namespaces are split, which should be, and how far the change has come.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Arrangement, Layout, Namespaces, ShardSet};

/// What is wanted of a namespace, or of all of them, and on whose word.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum SplitRequest {
    /// An administrator has split it.
    Split,
    /// An administrator has merged it, so its size does not split it again.
    Whole,
    /// It had more pods than this.
    Above(u64),
    /// The coordinator of this name shards by object.
    By(String),
}

/// The layout of a plan, with its past and its future.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct SplitState {
    pub(super) layout: Layout,
    pub(super) wishes: BTreeMap<String, SplitRequest>,
    /// The revision that told workers to halt where the wishes differ from the layout.
    pub(super) halted_since: Option<u64>,
    /// The revision in which the layout last changed.
    pub(super) changed_at: u64,
    pub(super) relabelling: Namespaces,
}

impl SplitState {
    pub(super) fn of(layout: Layout) -> Self {
        let wishes = layout.split_namespaces().map(|name| (name.to_owned(), SplitRequest::Split)).collect();
        Self { layout, wishes, ..Self::default() }
    }

    /// What is wanted, by namespace.
    pub fn wishes(&self) -> &BTreeMap<String, SplitRequest> {
        &self.wishes
    }

    /// The layout that the wishes call for.
    pub fn wanted(&self) -> Layout {
        if self.wishes.contains_key(Namespaces::ALL) {
            return Layout::splitting([Namespaces::ALL]);
        }
        Layout::splitting(self.wishes.iter().filter(|(_, wish)| **wish != SplitRequest::Whole).map(|(name, _)| name))
    }

    /// The namespaces that have yet to be split or merged.
    pub fn pending(&self) -> Namespaces {
        self.layout.split().differences(self.wanted().split())
    }

    /// The namespaces whose labels may follow an earlier layout.
    pub fn relabelling(&self) -> &Namespaces {
        &self.relabelling
    }

    /// The revision that halted the pending namespaces, if they are halted.
    pub fn halted_since(&self) -> Option<u64> {
        self.halted_since
    }

    pub(super) fn arrangement(&self, isolated: Namespaces) -> Arrangement {
        let halted = self.halted_since.map_or(ShardSet::EMPTY, |_| self.pending().homes());
        Arrangement { layout: self.layout.clone(), halted, relabelling: self.relabelling.clone(), isolated }
    }

    pub(crate) fn changed_at(&self) -> u64 {
        self.changed_at
    }

    /// A halt is for one set of namespaces, so a change to that set calls it off.
    pub(crate) fn wish(&mut self, namespace: &str, wish: Option<SplitRequest>) {
        let before = self.pending();
        match wish {
            Some(wish) => self.wishes.insert(namespace.to_owned(), wish),
            None => self.wishes.remove(namespace),
        };
        if self.pending() != before {
            self.halted_since = None;
        }
    }

    pub(crate) fn set_halted(&mut self, since: Option<u64>) {
        self.halted_since = since;
    }

    /// Grants the wishes, in `revision`.
    pub(crate) fn change(&mut self, revision: u64) {
        self.relabelling = self.relabelling.names().chain(self.pending().names()).collect();
        (self.layout, self.halted_since, self.changed_at) = (self.wanted(), None, revision);
    }

    pub(crate) fn keep_relabelling(&mut self, unfinished: impl Fn(&str) -> bool) {
        self.relabelling = self.relabelling.names().filter(|name| unfinished(name)).collect();
    }
}
