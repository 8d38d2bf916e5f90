//! Leaves a kind unwatched for as long as there are too few of it to matter.
//!
//! A watch sends every object that comes and goes. A count has the server look through its cache, and sends the few that
//! are there.

use std::time::Duration;

use tokio::time::sleep;

use super::{Feed, feed::Complaint};
use crate::{Version, Wire};

/// Stock's period for collecting pods.
const RECOUNT: Duration = Duration::from_secs(20);

impl Feed<'_> {
    /// Passes the cache off as empty, which it tells `listed`, until the server has `enough` objects. It must then list.
    pub(super) async fn lie_dormant(&self, enough: usize, listed: impl Fn()) {
        self.table.apply_nothing(&self.id, false);
        listed();
        let mut complaint = Complaint::default();
        loop {
            let mut count = 0;
            match self.visit(&self.query, Wire::Metadata, Some(Version::EARLIEST), |_| count += 1).await {
                Ok(_) if count >= enough => break,
                Err(error) if !self.means_absent(&error) => complaint.of_list(&self.resource, &error),
                counted => self.table.apply_nothing(&self.id, counted.is_err()),
            }
            sleep(RECOUNT).await;
        }
        self.table.edit(|state| state.progress.lose(&self.id));
    }
}
