//! Looks for strays that bear our slots' labels, by a list and a watch of metadata that fill no cache.

use std::{pin::pin, sync::Arc};

use futures::TryStreamExt;
use parking_lot::Mutex;
use shoal_cache::{Stored, slot_list};
use shoal_seams::Instant;
use shoal_sharding::ShardSet;
use tokio::time::timeout;

use super::{Exclusion, Informer};
use crate::{
    ApiError, Decode, Meta, Payload, Query, Status, Version, Wire,
    backoff::Backoff,
    kinds::Metadata,
    wire::{EventType, WatchEvent},
};

impl Informer {
    pub(super) async fn audit(&self, slots: ShardSet, lasting: bool) {
        let labels = self.table.source.slot_label.as_ref().map(|label| format!("{label} in ({})", slot_list(slots)));
        let (query, exclusion) = (Query { labels, ..Query::default() }, Mutex::default());
        let (mut backoff, mut position) = (Backoff::reconnect(), None);
        while position.is_none() || lasting {
            let before = position;
            let outcome = match &mut position {
                Some(version) => self.watch_labels(&query, version, &exclusion).await,
                None => self.list_labels(&query).await.map(|version| position = Some(version)),
            };
            if let Err(error) = outcome {
                tracing::debug!(resource = self.resource, %error, "cannot look for strays");
                position.take_if(|_| error.calls_for_a_list());
            }
            if position > before { backoff.reset() } else { backoff.wait().await }
        }
    }

    /// It leaves nothing out, since lists by namespace have missed the gained labels in our earlier namespaces too.
    async fn list_labels(&self, query: &Query) -> Result<Version, ApiError> {
        let request = self.list_of_metadata(query);
        self.items(self.shared.client.send(&request).await?, |payload| drop(self.inspect(&payload))).await
    }

    /// Watches the namespaces that the main watch may leave out, and moves `position` on, until the watch ends.
    async fn watch_labels(
        &self,
        query: &Query,
        position: &mut Version,
        exclusion: &Mutex<Exclusion>,
    ) -> Result<(), ApiError> {
        let is_ours = |namespace: &str| !self.is_foreign(namespace);
        let (events, excluded) = self.open((query, Wire::Metadata, *position, false), exclusion, is_ours).await?;
        let mut events = pin!(events);
        while let Ok(event) = timeout(self.shared.watch_silence, events.try_next()).await
            && let Some(WatchEvent { event_type, object }) = event?
        {
            let seen: Stored = match event_type {
                EventType::Error => return Err(ApiError::Refused(Status::decode(&object)?)),
                EventType::Applied => self.inspect(&object)?,
                EventType::Deleted | EventType::Bookmark => Arc::new(Metadata::decode(&object)?),
            };
            let Meta { namespace, resource_version, .. } = seen.meta();
            *position = *resource_version;
            if !namespace.is_empty() && is_ours(namespace) {
                exclusion.lock().wasted(namespace, object.size());
            }
            if exclusion.lock().reopens(&excluded, Instant::now()) {
                break;
            }
        }
        Ok(())
    }

    fn inspect(&self, payload: &Payload) -> Result<Stored, ApiError> {
        let object: Stored = Arc::new(Metadata::decode(payload)?);
        if self.table.read().is_stray(object.meta()) {
            self.shared.labeler.unlabel(&self.table, object.clone());
        }
        Ok(object)
    }
}
