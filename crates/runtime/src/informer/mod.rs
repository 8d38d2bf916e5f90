//! Keeps each cache equal to this worker's share of its kind, as that share changes.

mod all_kinds;
mod dormancy;
mod exclusion;
mod feed;
mod gain;
mod requests;
mod strays;
mod widening;

use std::sync::Arc;

pub use all_kinds::{AllKinds, AnyObject};
use feed::{Demand, Feed};
use futures::{
    StreamExt,
    future::{AbortHandle, abortable},
    stream::FuturesUnordered,
};
use parking_lot::Mutex;
use shoal_seams::HashMap;
use shoal_sharding::{Layout, Namespaces, ShardSet};
use tokio::sync::Notify;
use widening::Widening;

use crate::{
    Version, Versions,
    cache::{Anchor, Coverage, FeedId, Share, Table},
    engine::Env,
};

/// What the engine wants the caches to hold.
#[derive(Clone, Debug, Default)]
pub(crate) struct View {
    /// Grows by one with each gain of shards. Those are served once every typed cache has synced to it.
    pub(crate) serial: u64,
    pub(crate) held: ShardSet,
    pub(crate) layout: Arc<Layout>,
    pub(crate) relabelling: Arc<Namespaces>,
    /// A cache that has not synced to this serial is from before the server's versions went back.
    pub(crate) reset_at: u64,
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

/// Feeds `table` for ever. All of its feeds are polled by this one task, so none moves while the share changes.
pub(crate) async fn run(env: Arc<Env>, table: Arc<Table>, coverage: Coverage, anchors: Vec<Anchor>) {
    let (mut widening, exclusion) = (Widening::new(anchors), Mutex::default());
    let (mut views, listed) = (env.view.subscribe(), Notify::new());
    let (mut feeds, mut stoppers) = (FuturesUnordered::new(), HashMap::default());
    loop {
        let view = views.borrow_and_update().clone();
        let was_relabelling = table.read().share.relabelling.clone();
        let (demand, restarts) = reshare(&table, coverage, &view, &mut widening);
        let share = table.read().share.clone();
        let stale = |id: &FeedId| share.width(&table.source, id).is_none();
        stoppers.extract_if(|id, _| stale(id)).for_each(|(_, stopper): (_, AbortHandle)| stopper.abort());
        for id in restarts {
            let feed = Feed::new(&env, &table, id.clone(), &exclusion);
            let feed = feed.run(demand, coverage.ignored_below, || listed.notify_one());
            let (feed, stopper) = abortable(feed);
            feeds.push(feed);
            stoppers.insert(id, stopper).inspect(AbortHandle::abort);
        }
        if was_relabelling != view.relabelling {
            env.labeler.inspect_all(&table);
        }

        // Lists run to their end, so that a series of moves cannot keep a worker from ever serving.
        let round = async {
            while !table.read().progress.is_listed() {
                listed.notified().await;
            }
            table.edit(|state| state.synced_to = view.serial);
            env.attention.notify_one();
            tokio::select! {
                // The sender lives in `env`, so this cannot fail.
                _ = views.changed() => {}
                () = widening.changed(&table) => {}
            }
        };
        let drive = async {
            while feeds.next().await.is_some() {}
            std::future::pending().await
        };
        tokio::select! {
            () = round => {}
            () = drive => {}
        }
    }
}

/// Gives `table` its share of `view`. Returns the feeds to start, and what their lists must show.
fn reshare(table: &Table, coverage: Coverage, view: &View, widening: &mut Widening) -> (Demand, Vec<FeedId>) {
    let (source, synced_to) = (&table.source, table.read().synced_to);
    let reset = synced_to < view.reset_at;
    if reset {
        table.wipe();
    }
    let (own_floor, blank) = {
        let progress = &table.read().progress;
        (progress.floor(), progress.is_blank())
    };
    let (gained, reported) = view.gain_since(synced_to, &source.id());
    let relist = coverage.concerns(source, gained);
    // A list must show the previous owner's writes, and be no older than what the cache has shown already.
    let floor = match (relist, blank) {
        (true, true) => reported.filter(|_| !reset),
        (true, false) => reported.zip(own_floor).map(|(theirs, ours)| theirs.max(ours)),
        // Nothing is served yet, so a list that is behind is no worse than a watch that is.
        (false, true) if view.held.is_empty() && !reset => Some(Version::EARLIEST),
        (false, _) => own_floor,
    };
    let share = Share::new(source, coverage, view.held, view.layout.clone())
        .whole_in(source, widening.namespaces(table, &view.layout))
        .relabelling(source, view.relabelling.clone());
    let only = Some(gained).filter(|&gained| relist && gain::suits(table, &share, view, gained));
    (Demand { floor, only }, table.reshare(share, relist))
}
