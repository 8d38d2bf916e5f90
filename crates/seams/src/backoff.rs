//! Waits that double.

use std::time::Duration;

/// `first`, doubled `attempts` times, but no more than `longest`.
pub fn doubled(first: Duration, attempts: u32, longest: Duration) -> Duration {
    first.saturating_mul(2_u32.saturating_pow(attempts)).min(longest)
}

/// The waits between attempts at one thing. They are jittered, so that a fleet does not retry in step.
pub struct Backoff {
    first: Duration,
    longest: Duration,
    attempts: u32,
}

impl Backoff {
    /// For lists and watches. The longest wait is short beside a server's restart, and long beside a request.
    pub fn reconnect() -> Self {
        Self::new(Duration::from_millis(100), Duration::from_secs(5))
    }

    /// From `first` to `longest`.
    pub fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, attempts: 0 }
    }

    /// The wait after this many failures in a row, with no jitter.
    pub fn after(&self, failures: u32) -> Duration {
        failures.checked_sub(1).map_or(Duration::ZERO, |doublings| doubled(self.first, doublings, self.longest))
    }

    /// Waits, and doubles the next wait.
    pub async fn wait(&mut self) {
        self.attempts = self.attempts.saturating_add(1);
        tokio::time::sleep(self.after(self.attempts).mul_f64(0.5 + crate::rng().f64() / 2.0)).await;
    }

    /// Starts again from the first wait.
    pub fn reset(&mut self) {
        self.attempts = 0;
    }
}
