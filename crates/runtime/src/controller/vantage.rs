//! Keeps a controller from acting on part of a split namespace when it needs all of it.

use std::sync::Arc;

use tokio::time::Instant;

use crate::{
    Error, Result, Text,
    cache::{Anchor, Change, Table},
    error::Remedy,
    write::Authority,
};

/// The caches that one controller needs whole, and the objects that make it need them.
#[derive(Default)]
pub(crate) struct Vantage {
    pub(super) tables: Vec<Arc<Table>>,
    pub(super) anchors: Vec<Anchor>,
}

impl Vantage {
    /// Has each anchor that appears in a split namespace call for the caches to be widened.
    pub(super) fn attach(&self, authority: &Arc<Authority>) {
        for Anchor { table, test } in &self.anchors {
            let (authority, test) = (authority.clone(), test.clone());
            let tables: Vec<_> = self.tables.iter().map(Arc::downgrade).collect();
            table.add_trigger(Arc::new(move |_, change, _| {
                if let Change::Existing(new) | Change::Added(new) | Change::Updated { new, .. } = change
                    && authority.layout().is_split(&new.meta().namespace)
                    && test(&**new)
                    && !matches!(change, Change::Updated { old, .. } if test(&**old))
                {
                    tables.iter().filter_map(|table| table.upgrade()).for_each(|table| table.demand.notify_one());
                }
            }));
        }
    }

    /// Has a reconcile wait if the split `namespace` has an anchor, and was not cached whole when it `started`.
    pub(crate) fn check(&self, namespace: &Text, started: Instant) -> Result {
        let is_partial = |table: &&Arc<Table>| table.whole_since(namespace).is_none_or(|since| since >= started);
        let partial = self.tables.iter().find(is_partial);
        let Some(table) = partial.filter(|_| self.anchors.iter().any(|anchor| anchor.is_in(namespace))) else {
            return Ok(());
        };
        table.demand.notify_one();
        let listed = Some(table.next_list(namespace)).filter(|_| table.whole_since(namespace).is_none());
        Err(Error::stale("the namespace is being widened").with_remedy(Remedy::CatchUp(listed)))
    }
}
