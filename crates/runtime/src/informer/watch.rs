//! Holds one watch open, and finds out what each of its events means.

use std::{pin::pin, sync::Arc, time::Duration};

use futures::{Stream, StreamExt, TryStreamExt};
use parking_lot::Mutex;
use shoal_cache::{End, Failure, Input, Observation, Purpose, Stored, Ticket};
use shoal_seams::Instant;
use tokio::time::{sleep, timeout};

use super::{Excluded, Exclusion, Informer};
use crate::{
    ApiError, Decode, Query, Status, Version, Wire,
    client::Request,
    kinds::Metadata,
    metrics,
    monitor::Intake,
    wire::{EventType, WatchEvent},
};

/// How often a quiet watch is looked at. One that owes us an event at two looks in a row is reopened.
const SILENCE_CHECK: Duration = Duration::from_secs(5);

/// A new owner's watch begins in the past, and can flood it as a list can. By then it has caught up, and to go on naming
/// a busy namespace would have that blamed for any death.
const REPLAY: Duration = Duration::from_secs(5);

/// How many departures from the filter are checked at once. The events behind them wait, which keeps the order.
const CONFIRMATIONS: usize = 16;

/// The server sends a bookmark 2 s before a watch ends, by a timer that ticks about once a second. So no shorter watch
/// is sure to get one.
const BRIEF_SECONDS: u32 = 3;

/// A brief watch that has not ended by then is stuck.
const LONGEST_BRIEF: Duration = Duration::from_secs(BRIEF_SECONDS as u64 + 1);

impl Informer {
    pub(super) async fn watch(&self, ticket: &Ticket, query: &Query, from: Version, is_brief: bool) -> End {
        let failed = |error: ApiError| End::Failed(self.classify("watch", &error, error.calls_for_a_list()));
        let end = tokio::select! {
            biased;
            end = self.follow(ticket, query, from, is_brief) => end.unwrap_or_else(failed),
            () = sleep(LONGEST_BRIEF), if is_brief => End::Silent,
        };
        let cause = match end {
            End::Closed => "closed",
            End::Silent => "silent",
            End::Wasteful => "wasteful",
            End::Failed(Failure::Expired) => "expired",
            End::Failed(Failure::Absent) => "absent",
            End::Failed(Failure::Broken | Failure::Throttled) => "broken",
        };
        metrics::WATCH_RESTARTS.with_label_values(&[&self.resource, cause]).inc();
        end
    }

    /// Opens a watch, less as many of the `unwanted` namespaces as a selector can name.
    pub(super) async fn open(
        &self,
        (query, wire, from, is_brief): (&Query, Wire, Version, bool),
        exclusion: &Mutex<Exclusion>,
        unwanted: impl Fn(&str) -> bool,
    ) -> Result<(impl Stream<Item = Result<WatchEvent, ApiError>>, Excluded), ApiError> {
        let watch = |query: &Query| {
            let kind = self.table.source.served();
            let watch = if is_brief {
                Request::watch_for(kind, query, wire, from, BRIEF_SECONDS)
            } else {
                Request::watch(kind, query, wire, from)
            };
            watch.timeout(self.shared.watch_silence)
        };
        let (reply, excluded) = self.send_excluding(query, exclusion, (None, unwanted), watch).await?;
        Ok((reply.events(metrics::WATCH_BYTES.with_label_values(&[&self.resource])), excluded))
    }

    async fn follow(&self, ticket: &Ticket, query: &Query, from: Version, is_brief: bool) -> Result<End, ApiError> {
        let is_busy = self.exclusion.lock().has_waste();
        let unwanted = |namespace: &str| is_busy && self.is_foreign(namespace);
        let (events, excluded) =
            self.open((query, self.table.source.wire, from, is_brief), &self.exclusion, unwanted).await?;
        self.table.step(Input::Opened { ticket, excludes: !excluded.is_empty() });
        let (opened, intake) = (Instant::now(), Mutex::new(Some(self.shared.authority.monitor.suspects.intake())));
        let observations = events.map_ok(|event| self.interpret(event, query, &intake));
        let mut observations = pin!(observations.try_buffered(CONFIRMATIONS));

        let check = SILENCE_CHECK.min(self.shared.watch_silence);
        let (mut silence, mut was_behind) = (Duration::ZERO, false);
        loop {
            intake.lock().take_if(|_| opened.elapsed() >= REPLAY);
            match timeout(check, observations.next()).await {
                Ok(None) => return Ok(End::Closed),
                Ok(Some(observation)) => {
                    self.table.step(Input::Observed(ticket, observation?));
                    if query.namespace.is_empty() && self.exclusion.lock().reopens(&excluded, Instant::now()) {
                        return Ok(End::Wasteful);
                    }
                    (silence, was_behind) = (Duration::ZERO, false);
                }
                Err(_) => {
                    let is_behind =
                        matches!(&ticket.purpose, Purpose::Watch(feed) if self.table.read().is_behind(feed));
                    silence += check;
                    if silence >= self.shared.watch_silence || (is_behind && was_behind) {
                        return Ok(End::Silent);
                    }
                    was_behind = is_behind;
                }
            }
        }
    }

    async fn interpret(
        &self,
        event: WatchEvent,
        query: &Query,
        intake: &Mutex<Option<Intake<'_>>>,
    ) -> Result<Observation, ApiError> {
        let payload = event.object;
        let bookmark = || Ok(Observation::Bookmark(Metadata::decode(&payload)?.meta.resource_version));
        match event.event_type {
            EventType::Error => Err(ApiError::Refused(Status::decode(&payload)?)),
            EventType::Bookmark => bookmark(),
            EventType::Applied => {
                let Some(object) = self.decode(&payload) else { return bookmark() };
                self.count_waste(&object, &payload);
                self.note_work(&object);
                intake.lock().iter_mut().for_each(|intake| intake.add(&object.meta().namespace, payload.size()));
                Ok(Observation::Applied(object))
            }
            EventType::Deleted => {
                let object: Stored = Arc::new(Metadata::decode(&payload)?);
                self.count_waste(&object, &payload);
                self.note_work(&object);
                let meta = object.meta();
                if query.labels.is_some() && !self.table.is_being_removed(meta) && self.table.read().doubts(meta) {
                    return self.confirm_deletion(object).await;
                }
                Ok(Observation::Deleted(object))
            }
        }
    }

    async fn confirm_deletion(&self, object: Stored) -> Result<Observation, ApiError> {
        let (source, meta) = (&self.table.source, object.meta());
        let payload = self.shared.client.fetch(&source.kind, source.wire, &meta.key()).await?;
        Ok(match payload.map(|payload| self.decode(&payload)) {
            Some(Some(current)) if current.meta().uid == meta.uid => {
                Observation::Hidden { version: meta.resource_version, current }
            }
            Some(None) => Observation::Deleted(object),
            Some(Some(_)) | None => Observation::NotFound(object),
        })
    }
}
