//! Looks for strays that bear our slots' labels in the namespaces that the main feed leaves out.
//!
//! A stray's label hides it from its owner. So it falls to the worker whose label it bears to remove that, and that
//! worker's main feed does not show the stray if it has listed by namespace, or excludes the stray's namespace.

use std::{convert::Infallible, future::pending, pin::pin, sync::Arc, time::Duration};

use futures::TryStreamExt;
use parking_lot::Mutex;
use shoal_sharding::ShardSet;
use tokio::time::{Instant, sleep};

use super::{Feed, exclusion::Exclusion};
use crate::{
    ApiError, Decode, Meta, Payload, Query, Status, Version, Wire,
    backoff::Backoff,
    cache::{Stored, slot_list},
    kinds::Metadata,
    wire::{EventType, WatchEvent},
};

/// The lists that a handoff waits for go first.
const HEAD_START: Duration = Duration::from_secs(1);

/// What the main feed has left out. Each change calls for another look.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct BlindSpot {
    /// The version of its last list.
    pub(super) listed_at: Version,
    /// Whether its watch excludes namespaces too.
    pub(super) is_lasting: bool,
}

/// A list and a watch of the metadata of what bears our labels.
struct Lookout<'a> {
    feed: &'a Feed<'a>,
    query: Query,
    /// Of the namespaces that the main watch never leaves out.
    exclusion: Mutex<Exclusion>,
}

impl Feed<'_> {
    /// Covers the blind spots of this feed, which is filtered to the labels of `slots`.
    pub(super) async fn look_for_strays(&self, label: &str, slots: ShardSet) -> Infallible {
        let query = Query { labels: Some(format!("{label} in ({})", slot_list(slots))), ..Query::default() };
        let lookout = Lookout { feed: self, query, exclusion: Mutex::default() };
        let mut spots = self.blind_spot.subscribe();
        loop {
            let spot = *spots.borrow_and_update();
            let cover = async {
                if let Some(spot) = spot {
                    lookout.cover(spot).await;
                }
                pending().await
            };
            tokio::select! {
                // The sender is the feed's, so this cannot fail.
                _ = spots.changed() => {}
                () = cover => {}
            }
        }
    }
}

impl Lookout<'_> {
    async fn cover(&self, spot: BlindSpot) {
        sleep(HEAD_START).await;
        let (mut backoff, mut position) = (Backoff::reconnect(), None);
        while position.is_none() || spot.is_lasting {
            let outcome = match &mut position {
                Some(version) => self.watch(version).await,
                None => self.list().await.map(|version| position = Some(version)),
            };
            if let Err(error) = outcome {
                tracing::debug!(resource = self.feed.resource, %error, "cannot look for strays");
                position.take_if(|_| error.calls_for_a_list());
                backoff.wait().await;
            }
        }
    }

    /// It leaves nothing out, since a list by namespace has missed the gained labels in our earlier namespaces too.
    async fn list(&self) -> Result<Version, ApiError> {
        let Feed { env, table, .. } = self.feed;
        // The server's cache will do, since the watch goes on from wherever that is.
        let floor = table.read().progress.floor().unwrap_or(Version::EARLIEST);
        let reply = env
            .client
            .send(&crate::client::Request::list(
                &table.source.kind,
                &self.query,
                Wire::Metadata,
                shoal_kinds::Freshness::NotOlderThan(floor),
            ))
            .await?;
        self.feed.items(reply, |payload| drop(self.inspect(&payload))).await
    }

    /// Watches from `position`, and moves that on, until the watch has run its course.
    async fn watch(&self, position: &mut Version) -> Result<(), ApiError> {
        let (feed, from, opened) = (self.feed, *position, Instant::now());
        let watch = |query: &Query| feed.watch_request(query, Wire::Metadata, from);
        let share = feed.share();
        let is_covered = |namespace: &str| !share.is_foreign(namespace);
        let (reply, excluded) = feed.send_excluding(&self.query, &self.exclusion, is_covered, watch).await?;
        let mut events = pin!(feed.events(reply));
        while let Ok(event) = tokio::time::timeout(feed.env.watch_silence, events.try_next()).await {
            let Some(WatchEvent { event_type, object }) = event? else {
                return ended_after(opened.elapsed());
            };
            let seen: Stored = match event_type {
                EventType::Error => return Err(ApiError::Refused(Status::decode(&object)?)),
                EventType::Applied => self.inspect(&object)?,
                EventType::Deleted | EventType::Bookmark => Arc::new(Metadata::decode(&object)?),
            };
            let Meta { namespace, resource_version, .. } = seen.meta();
            *position = *resource_version;
            if !namespace.is_empty() && is_covered(namespace) {
                self.exclusion.lock().wasted(namespace, object.size());
            }
            if self.exclusion.lock().reopens(&excluded, Instant::now()) {
                break;
            }
        }
        Ok(())
    }

    fn inspect(&self, payload: &Payload) -> Result<Stored, ApiError> {
        let object: Stored = Arc::new(Metadata::decode(payload)?);
        self.feed.env.labeler.inspect(self.feed.table, &object);
        Ok(object)
    }
}

/// A watch that the server closes at once did not work, and must not be reopened in a tight loop.
fn ended_after(age: Duration) -> Result<(), ApiError> {
    if age < super::feed::HEALTHY_WATCH { Err(ApiError::NoReply("the watch ended at once".to_owned())) } else { Ok(()) }
}
