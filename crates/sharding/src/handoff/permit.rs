//! The timer: until when a worker may write, given what it has read.
//!
//! Each deadline counts from the *start* of a read, so a slow answer or a frozen process only shortens it.

use std::time::Duration;

use shoal_seams::Instant;

use crate::{LeaseRecord, lease::longest_permit};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Permit {
    timer: Duration,
    /// What the manager Lease says when it is the fleet's.
    identity: String,
    last_read: Option<(Instant, Option<LeaseRecord>)>,
    by_lease: Option<Instant>,
    by_plan: Option<Instant>,
    handed_back: bool,
}

impl Permit {
    pub fn new(timer: Duration, identity: String) -> Self {
        Self { timer, identity, last_read: None, by_lease: None, by_plan: None, handed_back: false }
    }

    pub fn deadline(&self) -> Option<Instant> {
        Some(self.by_lease?.min(self.by_plan?)).filter(|_| !self.handed_back)
    }

    /// A read that began at `started` showed the worker's epoch.
    pub fn confirm_plan(&mut self, started: Instant) {
        self.by_plan = Some(started + self.timer);
    }

    /// After a handback the Lease may be released at any time, so no earlier read of it counts.
    pub fn hand_back(&mut self, handed_back: bool) {
        self.by_lease.take_if(|_| self.handed_back);
        self.handed_back = handed_back;
    }

    /// How long ago the last read began that showed the worker's epoch.
    pub fn plan_age(&self, now: Instant) -> Option<Duration> {
        self.by_plan.map(|deadline| (now + self.timer).saturating_duration_since(deadline))
    }

    pub fn plan_deadline(&self) -> Option<Instant> {
        self.by_plan
    }

    pub fn forget_plan(&mut self) {
        self.by_plan = None;
    }

    /// Takes in a read of the manager Lease. Returns whether it is the fleet's but nobody has renewed it.
    pub fn read_lease(&mut self, started: Instant, lease: Option<LeaseRecord>) -> bool {
        let earlier = self.last_read.replace((started, lease.clone()));
        let Some(lease) = lease.filter(|lease| lease.holder == self.identity) else {
            self.by_lease = None;
            return false;
        };
        let Some((earlier_start, earlier)) = earlier else { return false };
        let renewed = earlier.is_none_or(|earlier| earlier != lease);
        if renewed {
            // The renewal came after the earlier read began, and stock waits a whole duration after it.
            self.by_lease = Some(earlier_start + self.timer.min(longest_permit(lease.duration)));
        }
        !renewed && !self.handed_back
    }

    /// Whether all is well, except that the manager Lease is not the fleet's.
    pub fn stands_by(&self, now: Instant) -> bool {
        let elsewhere = |(started, lease): &(Instant, Option<LeaseRecord>)| {
            now < *started + self.timer && lease.as_ref().is_none_or(|lease| lease.holder != self.identity)
        };
        self.by_plan.is_some_and(|deadline| now < deadline)
            && (self.handed_back || self.last_read.as_ref().is_some_and(elsewhere))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn secs(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    fn lease(holder: &str, renewal: i64) -> Option<LeaseRecord> {
        Some(LeaseRecord { holder: holder.into(), renewal, duration: secs(15) })
    }

    fn permit(start: Instant) -> Permit {
        let mut permit = Permit::new(secs(10), "fleet".into());
        permit.confirm_plan(start + secs(4));
        permit
    }

    #[test]
    fn only_a_renewal_confirms_and_it_counts_from_the_read_before() {
        let start = Instant::now();
        let mut permit = permit(start);
        assert!(!permit.read_lease(start, lease("fleet", 1)));
        assert!(permit.read_lease(start + secs(2), lease("fleet", 1)), "a missed turn");
        assert_eq!(permit.deadline(), None);
        permit.read_lease(start + secs(4), lease("fleet", 2));
        assert_eq!(permit.deadline(), Some(start + secs(12)));
    }

    #[test]
    fn renewals_do_not_outlast_the_plan() {
        let start = Instant::now();
        let mut permit = permit(start);
        (0..9).for_each(|turn| assert!(!permit.read_lease(start + secs(2 * turn), lease("fleet", turn as i64))));
        assert_eq!(permit.deadline(), Some(start + secs(14)));
    }

    #[test]
    fn a_lease_shorter_than_ours_shortens_the_permit() {
        let start = Instant::now();
        let mut permit = permit(start);
        permit.read_lease(start, None);
        permit.read_lease(start + secs(1), lease("fleet", 1).map(|lease| LeaseRecord { duration: secs(3), ..lease }));
        assert_eq!(permit.deadline(), Some(start + secs(2)));
    }

    #[test]
    fn another_holder_ends_the_permit_at_once() {
        let start = Instant::now();
        let mut permit = permit(start);
        permit.read_lease(start, None);
        permit.read_lease(start + secs(2), lease("fleet", 1));
        permit.read_lease(start + secs(4), lease("stock", 2));
        assert_eq!(permit.deadline(), None);
        assert!(permit.stands_by(start + secs(5)) && !permit.stands_by(start + secs(14)));
    }
}
