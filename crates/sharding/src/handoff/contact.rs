//! Tells a worker that has lost its way to the API server from an API server that is sick.
//!
//! Either leaves the worker's requests unanswered, but only the first is a reason to move its shards. The leader says
//! when it has renewed its Lease, and the worker then reads that Lease. If the renewals go on at their usual pace while
//! the read gets no answer, the fault is the worker's own.

use std::time::Duration;

use shoal_seams::Instant;

use crate::Timers;

/// What a worker knows of its own way to the API server, and of the leader's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Contact {
    heartbeat: Duration,
    last_renewal: Option<Instant>,
    /// Since when a read has been unanswered, with no break in the renewals.
    behind_since: Option<Instant>,
    is_cut_off: bool,
}

impl Contact {
    /// Knows nothing yet.
    pub fn new(timers: Timers) -> Self {
        Self { heartbeat: timers.heartbeat(), last_renewal: None, behind_since: None, is_cut_off: false }
    }

    /// The leader has renewed its Lease. The worker must now read it, until the server answers.
    pub fn leader_renewed(&mut self, now: Instant) {
        // Between one renewal and two, so that neither jitter nor a missed one is mistaken.
        let one_turn = self.heartbeat * 3 / 2;
        let is_steady = self.last_renewal.replace(now).is_some_and(|last| now < last + one_turn);
        let since = self.behind_since.filter(|_| is_steady).unwrap_or(now);
        self.behind_since = Some(since);
        self.is_cut_off |= now > since + one_turn;
    }

    /// The server has answered the read, if only with an error.
    pub fn answered(&mut self) {
        (self.behind_since, self.is_cut_off) = (None, false);
    }

    /// Whether the server answers the leader, and not this worker.
    pub fn is_cut_off(&self) -> bool {
        self.is_cut_off
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether it is cut off after each renewal, when no read is answered.
    fn verdicts<const N: usize>(contact: &mut Contact, renewals_ms: [u64; N]) -> [bool; N] {
        let start = Instant::now();
        renewals_ms.map(|at| {
            contact.leader_renewed(start + Duration::from_millis(at));
            contact.is_cut_off()
        })
    }

    #[test]
    fn a_worker_is_cut_off_once_the_leader_has_renewed_twice_more_and_until_it_gets_an_answer() {
        let mut contact = Contact::new(Timers::default());
        assert_eq!(verdicts(&mut contact, [0, 1020, 1980, 6000]), [false, false, true, true]);
        contact.answered();
        assert!(!contact.is_cut_off());
    }

    #[test]
    fn an_outage_that_holds_up_the_leader_too_does_not_count() {
        let mut contact = Contact::new(Timers::default());
        assert_eq!(verdicts(&mut contact, [0, 2500, 2510, 3510, 4510]), [false, false, false, false, true]);
    }
}
