//! What a failed or slow request means for its cache, and for those who ask why it has not synced.

use std::{pin::pin, time::Duration};

use shoal_cache::{Failure, Input, Ticket};
use shoal_seams::Instant;
use shoal_sharding::handoff::Obstacle;
use tokio::time::timeout;

use super::Informer;
use crate::ApiError;

/// A healthy server begins its reply well within this, however long the list.
const OVERDUE: Duration = Duration::from_secs(5);

/// Twice what a server asks for at most, when its cache of a kind is not ready.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60);

impl Informer {
    pub(super) fn classify(&self, verb: &str, error: &ApiError, is_expired: bool) -> Failure {
        if let Some(wait) = error.status().and_then(|status| status.retry_after).filter(|_| !is_expired) {
            *self.not_before.lock() = Some(Instant::now() + wait.min(LONGEST_RETRY_AFTER));
        }
        if self.means_absent(error) {
            return Failure::Absent;
        }
        let obstacle = match error.code() {
            Some(408 | 410 | 429 | 504) => Obstacle::Slow,
            Some(400..500) => Obstacle::Refused,
            _ => Obstacle::Failed,
        };
        if self.note(obstacle, error.to_string()) && !is_expired {
            tracing::warn!(resource = self.resource, %error, "cannot {verb}; retrying");
        }
        match error.code() {
            _ if is_expired => Failure::Expired,
            Some(429) => Failure::Throttled,
            _ => Failure::Broken,
        }
    }

    /// How much longer the server has asked to be left alone.
    pub(super) fn retry_after(&self) -> Duration {
        self.not_before.lock().map_or(Duration::ZERO, |time| time.saturating_duration_since(Instant::now()))
    }

    /// Waits for a `reply` for as long as it takes, but lets controllers that do not need the kind go ahead.
    pub(super) async fn patiently<T>(&self, ticket: &Ticket, reply: impl Future<Output = T>) -> T {
        let mut reply = pin!(reply);
        if let Ok(reply) = timeout(OVERDUE, &mut reply).await {
            return reply;
        }
        self.note(Obstacle::Slow, format!("a list has had no answer for over {OVERDUE:?}"));
        self.table.step(Input::Overdue(ticket));
        reply.await
    }

    /// The server has begun to answer, so an earlier error no longer says why the cache waits.
    pub(super) fn note_answer(&self) {
        if self.table.failure.lock().is_some() {
            self.note(Obstacle::Slow, "a list is arriving".into());
        }
    }

    /// Returns whether the cause is new.
    fn note(&self, obstacle: Obstacle, cause: String) -> bool {
        let failure = Some((obstacle, cause));
        let is_new = std::mem::replace(&mut *self.table.failure.lock(), failure.clone()) != failure;
        if is_new {
            self.shared.progressed.notify_one();
        }
        is_new
    }
}
