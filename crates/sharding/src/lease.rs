//! The timing of Leases, and when somebody else's may be taken.
//!
//! Only a monotonic clock counts. The times in a Lease are compared with each other for equality, never with ours.

use std::time::Duration;

use shoal_seams::Instant;

/// A Lease stores whole seconds.
const SHORTEST_LEASE: Duration = Duration::from_secs(1);

/// Beyond any real use, and keeps all arithmetic on times far from overflow.
const LONGEST_LEASE: Duration = Duration::from_secs(24 * 60 * 60);

/// Anything shorter is a busy loop against the API server.
const SHORTEST_PERIOD: Duration = Duration::from_millis(10);

/// A permit starts up to one period before a renewal. If the coordinator then dies, it takes two more to notice and
/// one to read the next renewal. The fifth is slack.
const PERIODS_PER_PERMIT: u32 = 5;

/// Long enough for a worker to find a new leader, or for two of its reads to fail.
const LONGEST_SILENCE: Duration = Duration::from_secs(5);
const HEARTBEATS_PER_SILENCE: u32 = 5;

/// Three missed heartbeats at the slowest rate. They have a thread of their own, so no amount of work delays them.
const LONGEST_HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(3);

/// A minute by default: longer than any handoff, restart or burst of work.
const LEASES_PER_PATIENCE: u32 = 4;

/// Every interval of a fleet, derived from stock's three leader election settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Timers {
    lease: Duration,
    permit: Duration,
    period: Duration,
}

/// The settings cannot keep a Lease.
#[derive(Debug, thiserror::Error)]
#[error(
    "the lease duration ({lease:?}) must be from 1s to 24h and above the renew deadline ({deadline:?}), which must be \
     above the retry period ({retry:?}), which must be at least {SHORTEST_PERIOD:?}"
)]
pub struct InvalidTimers {
    lease: Duration,
    deadline: Duration,
    retry: Duration,
}

impl Timers {
    /// From stock's lease duration, renew deadline and retry period.
    pub fn new(lease: Duration, deadline: Duration, retry: Duration) -> Result<Self, InvalidTimers> {
        let ordered = SHORTEST_PERIOD <= retry && retry < deadline && deadline < lease;
        if !ordered || !(SHORTEST_LEASE..=LONGEST_LEASE).contains(&lease) {
            return Err(InvalidTimers { lease, deadline, retry });
        }
        let permit = deadline.min(longest_permit(lease));
        Ok(Self { lease, permit, period: retry.min(permit / PERIODS_PER_PERMIT).max(SHORTEST_PERIOD) })
    }

    /// Timers under which a Lease serves the holders of both: the longer duration, renewed at the quicker pace.
    #[must_use]
    pub fn suiting(self, other: Self) -> Self {
        Self {
            lease: self.lease.max(other.lease),
            permit: self.permit.min(other.permit),
            period: self.period.min(other.period),
        }
    }

    /// How long others must see a Lease unchanged before they take it.
    pub fn lease(self) -> Duration {
        self.lease
    }

    /// How long a confirmation lets its holder act: "the timer".
    pub fn permit(self) -> Duration {
        self.permit
    }

    /// How long to wait until another's `timer` has surely run out: a tenth longer, for clocks that drift and writes in
    /// flight.
    pub fn outlasting(timer: Duration) -> Duration {
        timer.saturating_add(timer / 10)
    }

    /// How often Leases and the plan are read.
    pub fn period(self) -> Duration {
        self.period
    }

    /// How long a connected worker may send no heartbeat before it counts as failed.
    pub fn heartbeat_timeout(self) -> Duration {
        self.silence().min(LONGEST_HEARTBEAT_TIMEOUT)
    }

    /// The same for one that is paused, or has yet to reach a new leader.
    pub fn silence(self) -> Duration {
        (self.permit / 2).min(LONGEST_SILENCE)
    }

    /// How long the coordinator Lease lasts. Its renewals are the leader's heartbeats. It can be short, as safety does
    /// not rest on it, and must be: a worker that dies with the leader is not replaced until there is another.
    pub fn leadership(self) -> Duration {
        self.heartbeat_timeout()
    }

    /// How often a process with no leader reads the coordinator Lease.
    pub fn leader_poll(self) -> Duration {
        (self.heartbeat() / 2).max(SHORTEST_PERIOD)
    }

    /// How long a trouble must last before the fleet does something costly about it.
    pub fn patience(self) -> Duration {
        self.lease * LEASES_PER_PATIENCE
    }

    /// How often a worker reports when nothing changes, and the leader renews its Lease.
    pub fn heartbeat(self) -> Duration {
        self.silence() / HEARTBEATS_PER_SILENCE
    }
}

/// Stock's defaults.
impl Default for Timers {
    fn default() -> Self {
        Self { lease: Duration::from_secs(15), permit: Duration::from_secs(10), period: Duration::from_secs(2) }
    }
}

/// Leaves a third of a Lease for writes in flight, as stock's defaults do.
pub(crate) fn longest_permit(lease: Duration) -> Duration {
    lease * 2 / 3
}

/// What a Lease says.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct LeaseRecord {
    /// Who holds it. Empty once it is released.
    pub holder: String,
    /// Differs after each renewal. It means nothing else.
    pub renewal: i64,
    /// How long the holder asks others to wait.
    pub duration: Duration,
}

/// Whether a Lease may be written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vacancy {
    /// It names us.
    Ours,
    /// It is missing, released or expired.
    Free,
    /// Somebody else may be acting on it.
    Taken {
        /// When it expires, unless it is renewed.
        until: Instant,
    },
}

/// Follows a Lease from read to read, to tell when its holder has stopped renewing it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct LeaseObserver {
    rival: Option<Rival>,
}

/// Another holder's last renewal.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Rival {
    seen: Option<LeaseRecord>,
    duration: Duration,
    since: Instant,
    is_excused: bool,
}

impl LeaseObserver {
    /// Judges a read, which was answered at `now`, for the candidate `identity`.
    pub fn observe(&mut self, identity: &str, lease: Option<&LeaseRecord>, now: Instant) -> Vacancy {
        let duration = match (lease, &self.rival) {
            (Some(lease), _) if lease.holder == identity || lease.holder.is_empty() => {
                self.rival = None;
                return if lease.holder.is_empty() { Vacancy::Free } else { Vacancy::Ours };
            }
            (Some(lease), _) => lease.duration,
            // Deleting a Lease does not stop its holder.
            (None, Some(rival)) => rival.duration,
            (None, None) => return Vacancy::Free,
        };
        self.rival.take_if(|rival| rival.seen.as_ref() != lease);
        let renewal = || Rival { seen: lease.cloned(), duration, since: now, is_excused: false };
        let until = self.rival.get_or_insert_with(renewal).since + duration;
        if now < until { Vacancy::Taken { until } } else { Vacancy::Free }
    }

    /// The API server was slow or down until `now`, and may have kept the holder from renewing. So the wait begins
    /// again, but only once, as the server may always be slow.
    pub fn excuse(&mut self, now: Instant) {
        if let Some(rival) = self.rival.as_mut().filter(|rival| !rival.is_excused) {
            (rival.since, rival.is_excused) = (now, true);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn secs(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    fn lease(holder: &str, renewal: i64) -> LeaseRecord {
        LeaseRecord { holder: holder.into(), renewal, duration: secs(15) }
    }

    #[test]
    fn stocks_settings_give_the_documented_intervals() {
        let timers = Timers::new(secs(15), secs(10), secs(2)).unwrap();
        assert_eq!(timers, Timers::default());
        assert_eq!((timers.silence(), timers.heartbeat()), (secs(5), secs(1)));
    }

    #[test]
    fn tight_settings_are_given_room() {
        let timers = Timers::new(secs(15), secs(14), secs(9)).unwrap();
        assert_eq!((timers.permit(), timers.period()), (secs(10), secs(2)));
    }

    #[test]
    fn settings_out_of_order_are_refused() {
        for (lease, deadline, retry) in [(10, 10, 2), (15, 2, 2), (15, 10, 0), (u64::MAX, 10, 2)] {
            assert!(Timers::new(secs(lease), secs(deadline), secs(retry)).is_err(), "{lease} {deadline} {retry}");
        }
    }

    #[test]
    fn a_lease_expires_one_duration_after_we_saw_it_change() {
        let (start, mut observer) = (Instant::now(), LeaseObserver::default());
        let mut read = |renewal, at| observer.observe("us", Some(&lease("stock", renewal)), start + secs(at));
        assert_eq!(read(1, 0), Vacancy::Taken { until: start + secs(15) });
        assert_eq!(read(2, 14), Vacancy::Taken { until: start + secs(29) });
        assert_eq!(read(2, 28), Vacancy::Taken { until: start + secs(29) });
        assert_eq!(read(2, 29), Vacancy::Free);
    }

    #[test]
    fn a_holder_is_excused_once_for_each_renewal() {
        let (start, mut observer) = (Instant::now(), LeaseObserver::default());
        let mut read_slowly = |renewal, at| {
            observer.excuse(start + secs(at));
            observer.observe("us", Some(&lease("leader", renewal)), start + secs(at))
        };
        let taken = |until| Vacancy::Taken { until: start + secs(until) };
        assert_eq!([0, 40, 50, 55].map(|at| read_slowly(1, at)), [taken(15), taken(55), taken(55), Vacancy::Free]);
        assert_eq!([60, 70].map(|at| read_slowly(2, at)), [taken(75), taken(85)]);
    }

    #[test]
    fn a_missing_or_released_lease_is_free_unless_it_was_deleted_under_its_holder() {
        let (start, mut observer) = (Instant::now(), LeaseObserver::default());
        assert_eq!(observer.observe("us", None, start), Vacancy::Free);
        observer.observe("us", Some(&lease("stock", 1)), start);
        assert_eq!(observer.observe("us", None, start + secs(2)), Vacancy::Taken { until: start + secs(17) });
        assert_eq!(observer.observe("us", Some(&lease("", 1)), start + secs(3)), Vacancy::Free);
        assert_eq!(observer.observe("us", Some(&lease("us", 2)), start + secs(4)), Vacancy::Ours);
    }
}
