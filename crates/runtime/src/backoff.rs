//! Waits that double.

use std::time::Duration;

/// `first`, doubled `attempts` times, but no more than `longest`.
pub(crate) fn doubled(first: Duration, attempts: u32, longest: Duration) -> Duration {
    first.saturating_mul(2_u32.saturating_pow(attempts)).min(longest)
}

/// The waits between attempts at one thing. They are jittered, so that a fleet does not retry in step.
pub(crate) struct Backoff {
    first: Duration,
    longest: Duration,
    attempts: u32,
}

impl Backoff {
    /// For lists and watches. The longest wait is short beside a server's restart, and long beside a request.
    pub(crate) fn reconnect() -> Self {
        Self::new(Duration::from_millis(100), Duration::from_secs(5))
    }

    pub(crate) fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, attempts: 0 }
    }

    pub(crate) async fn wait(&mut self) {
        let wait = doubled(self.first, self.attempts, self.longest);
        self.attempts = self.attempts.saturating_add(1);
        tokio::time::sleep(wait.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
    }

    pub(crate) fn reset(&mut self) {
        self.attempts = 0;
    }
}
