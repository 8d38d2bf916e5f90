//! Times a watch by our own writes, which needs no clock but ours. One write is timed at a time.

use super::{FeedId, Progress};
use crate::{
    Version,
    metrics::{Stopwatch, caches::CacheMetrics},
};

#[derive(Default)]
pub(super) struct Lag(Option<(FeedId, Version, Stopwatch)>);

impl Lag {
    /// Notes a write of ours, of which `progress` knows already.
    pub(super) fn wrote(&mut self, feed: FeedId, version: Version, progress: &Progress, metrics: &CacheMetrics) {
        match self.0 {
            Some(_) => {}
            None if progress.owes(&feed, version) => self.0 = Some((feed, version, metrics.await_event())),
            None => metrics.saw_event(None),
        }
    }

    /// Stops timing once the feed has shown the write, or has listed or ended.
    pub(super) fn review(&mut self, progress: &Progress, metrics: &CacheMetrics) {
        if let Some((_, _, stopwatch)) = self.0.take_if(|(feed, version, _)| !progress.owes(feed, *version)) {
            metrics.saw_event(Some(stopwatch));
        }
    }
}
