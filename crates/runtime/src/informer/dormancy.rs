//! Leaves a kind unwatched for as long as there are too few of it to matter.
//!
//! A watch sends every object that comes and goes. A count has the server look through its cache, and sends the few that
//! are there.

use std::time::Duration;

use tokio::time::sleep;

use super::Feed;
use crate::{ApiError, Version, Wire, metrics};

/// Stock's period for collecting pods.
const RECOUNT: Duration = Duration::from_secs(20);

impl Feed<'_> {
    pub(super) fn has_too_few(&self) -> bool {
        self.table.read().store.len() < self.table.source.ignored_below
    }

    /// Passes the cache off as empty, which it tells `listed`, until the server has enough objects. It must then list.
    pub(super) async fn lie_dormant(&self, listed: impl Fn()) {
        self.table.apply_absence(&self.id);
        listed();
        loop {
            match self.count().await {
                Ok(count) if count >= self.table.source.ignored_below => break,
                Ok(_) => {}
                Err(error) if self.means_absent(&error) => {}
                Err(error) => {
                    metrics::LIST_FAILURES.with_label_values(&[&self.resource]).inc();
                    tracing::warn!(resource = self.resource, %error, "cannot count; retrying");
                }
            }
            sleep(RECOUNT).await;
        }
        self.table.edit(|state| state.progress.lose(&self.id));
    }

    async fn count(&self) -> Result<usize, ApiError> {
        let request = self.query.list(&self.table.source.kind, Wire::Metadata, Some(Version::EARLIEST));
        let mut count = 0;
        self.env.client.send(&request).await?.items(|_| count += 1).await?;
        metrics::LISTS.with_label_values(&[&self.resource, "not-older-than"]).inc();
        Ok(count)
    }
}
