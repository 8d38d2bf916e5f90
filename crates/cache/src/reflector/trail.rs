//! Where a watch was a few seconds ago. From there, it shows which namespaces a last owner may have left work in.

use std::{collections::VecDeque, time::Duration};

use shoal_kinds::Version;
use shoal_seams::Instant;

/// From a worker's last reconcile until its heir begins: the heartbeat timeout, the fence, and some slack.
pub(super) const AFTER_A_FAILURE: Duration = Duration::from_secs(8);

/// The same when the shards were handed over.
pub(super) const AFTER_A_HANDOFF: Duration = Duration::from_secs(1);

/// How far apart the marks are.
const STRIDE: Duration = Duration::from_millis(500);

/// Each mark is the version that had been reached before an event, and when that came.
#[derive(Default)]
pub(super) struct Trail(VecDeque<(Instant, Version)>);

impl Trail {
    pub(super) fn mark(&mut self, seen: Version, now: Instant) {
        if self.0.back().is_none_or(|&(last, _)| last + STRIDE <= now) {
            self.0.retain(|&(at, _)| now < at + STRIDE + AFTER_A_FAILURE);
            self.0.push_back((now, seen));
        }
    }

    /// A version from before all that came in the last `span`, if anything did.
    pub(super) fn before(&self, span: Duration, now: Instant) -> Option<Version> {
        self.0.iter().find(|&&(at, _)| now < at + STRIDE + span).and_then(|(_, version)| version.known())
    }
}
