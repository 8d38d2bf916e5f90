//! Which namespaces a cache watches whole. One is widened as soon as that is called for, and narrowed at leisure.

use std::{collections::BTreeSet, future::pending, time::Duration};

use shoal_sharding::Layout;
use tokio::time::{Instant, sleep_until};

use crate::{
    Text,
    cache::{Anchor, Table},
};

/// A namespace is narrowed once nothing has called for it from one review to the next. Narrowing reopens the main
/// watch, so it is done for many at once.
const REVIEW: Duration = Duration::from_secs(30);

pub(super) struct Widening {
    anchors: Vec<Anchor>,
    /// What was called for between the last two reviews, and since.
    earlier: BTreeSet<Text>,
    recent: BTreeSet<Text>,
    next_review: Instant,
}

impl Widening {
    pub(super) fn new(anchors: Vec<Anchor>) -> Self {
        Self { anchors, earlier: BTreeSet::new(), recent: BTreeSet::new(), next_review: Instant::now() + REVIEW }
    }

    /// The namespaces to watch whole now, as far as their home slots are ours.
    pub(super) fn namespaces(&mut self, table: &Table, layout: &Layout) -> impl Iterator<Item = Text> {
        let troubled = table.troubled();
        if self.next_review <= Instant::now() {
            self.earlier = std::mem::take(&mut self.recent);
            self.next_review = Instant::now() + REVIEW;
            table.edit(|state| state.strays_met.clear());
        }
        let anchors = self.anchors.iter().filter(|_| !layout.split().is_empty());
        self.recent.extend(anchors.flat_map(Anchor::namespaces).filter(|it| layout.is_split(it)).chain(troubled));
        self.earlier.union(&self.recent).cloned()
    }

    /// Waits until the answer may have changed.
    pub(super) async fn changed(&self, table: &Table) {
        let review = async {
            if table.source.slot_label.is_some() { sleep_until(self.next_review).await } else { pending().await }
        };
        tokio::select! {
            () = table.demand.notified() => {}
            () = review => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{cache::Source, kinds::Pod};

    #[tokio::test(start_paused = true)]
    async fn a_namespace_is_wide_for_as_long_as_strays_keep_coming() {
        let table = Table::new(Source::typed::<Pod>(Some(&"shoal.dev/slot".into())));
        let (mut widening, layout) = (Widening::new(Vec::new()), Layout::default());
        table.meet_stray(&"blog".into());
        (0..100).for_each(|_| table.meet_stray(&"shop".into()));
        let mut history = Vec::new();
        for _ in 0..4 {
            widening.changed(&table).await;
            history.push(widening.namespaces(&table, &layout).collect::<Vec<_>>().join(","));
        }
        assert_eq!(history, ["shop", "shop", "shop", ""]);
    }
}
