//! Keeps each cache equal to this worker's share of its kind, as that share changes.

mod all_kinds;
mod feed;

use std::sync::Arc;

pub use all_kinds::{AllKinds, AnyObject};
use feed::Feed;
use futures::future::join_all;
use shoal_sharding::{Layout, ShardSet};

use crate::{
    Version, Versions,
    cache::{Coverage, Share, Table},
    engine::Env,
};

/// What the engine wants the caches to hold.
#[derive(Clone, Debug, Default)]
pub(crate) struct View {
    /// Grows by one with each gain of shards. Those are served once every typed cache has synced to it.
    pub(crate) serial: u64,
    pub(crate) held: ShardSet,
    pub(crate) layout: Arc<Layout>,
    /// The shards of the gain that set `serial`.
    pub(crate) gained: ShardSet,
    /// What their previous owners reported.
    pub(crate) versions: Option<Arc<Versions>>,
}

impl View {
    /// What a cache that has synced to an earlier view has gained since, and the version that it must now reach.
    /// Without a version, only a consistent list will do.
    fn gain_since(&self, synced_to: u64, cache: &str) -> (ShardSet, Option<Version>) {
        match self.serial.saturating_sub(synced_to) {
            0 => (ShardSet::EMPTY, None),
            1 => (self.gained, self.versions.as_ref().and_then(|versions| Version(*versions.get(cache)?).known())),
            _ => (self.held, None),
        }
    }
}

/// Feeds `table` for ever.
pub(crate) async fn run(env: Arc<Env>, table: Arc<Table>, coverage: Coverage) {
    let (source, mut views) = (&table.source, env.view.subscribe());
    loop {
        let view = views.borrow_and_update().clone();
        let (synced_to, own_floor, blank) = {
            let state = table.read();
            (state.synced_to, state.progress.floor(), state.progress.is_blank())
        };
        let (gained, reported) = view.gain_since(synced_to, &source.id());
        let relist = coverage.concerns(source, gained);
        // A list must show the previous owner's writes, and be no older than what the cache has shown already.
        let floor = match (relist, blank) {
            (true, true) => reported,
            (true, false) => reported.zip(own_floor).map(|(theirs, ours)| theirs.max(ours)),
            (false, _) => own_floor,
        };

        let share = Share::new(source, coverage, view.held, view.layout);
        table.reshare(share.clone(), relist);
        let feeds = share.feeds(source).into_iter().map(|(id, query)| Feed::new(&env, &table, &share, id, query));
        let feeds: Vec<_> = feeds.collect();

        // Lists run to their end, so that a series of moves cannot keep a worker from ever serving.
        join_all(feeds.iter().map(|feed| feed.fill(floor))).await;
        table.edit(|state| state.synced_to = view.serial);
        env.attention.notify_one();

        // The sender lives in `env`, so this cannot fail. Without feeds there is only the view to wait for.
        tokio::select! {
            _ = views.changed() => {}
            _ = join_all(feeds.iter().map(Feed::follow)), if !feeds.is_empty() => {}
        }
    }
}
