//! Stock, as far as its leader election goes.

use shoal_seams::Instant;

use super::{Env, secs};
use crate::{LeaseObserver, Vacancy};

pub struct Stock {
    /// Each process has its own.
    identity: String,
    observer: LeaseObserver,
    acts_until: Option<Instant>,
    next_attempt: Instant,
}

impl Stock {
    pub fn start(first_attempt: Instant) -> Self {
        Self::restart("stock", first_attempt)
    }

    fn restart(predecessor: &str, next_attempt: Instant) -> Self {
        Self { identity: format!("{predecessor}'"), observer: LeaseObserver::default(), acts_until: None, next_attempt }
    }

    /// Returns whether it acts.
    pub fn step(&mut self, env: &mut Env) -> bool {
        if self.acts_until.is_some_and(|time| time <= env.now) || env.fault_every(150) {
            *self = Self::restart(&self.identity, env.within(secs(10)));
        } else if env.fault_every(60) {
            // Cut off from the API server, which does not stop its controllers at once.
            self.next_attempt = env.within(secs(20));
        }
        if self.next_attempt <= env.now {
            self.next_attempt = env.now + env.timers.period();
            let lease = env.server.lease.as_ref().map(|lease| &lease.record);
            if !matches!(self.observer.observe(&self.identity, lease, env.now), Vacancy::Taken { .. }) {
                env.server.hold(&self.identity, env.timers.lease(), None);
                // It tries again after a period, and gives up a renew deadline after that.
                self.acts_until = Some(self.next_attempt + env.timers.permit());
            }
        }
        self.acts_until.is_some()
    }
}
