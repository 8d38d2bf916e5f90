//! Tells work that waits for another process from work that is stuck.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

tokio::task_local! {
    static WAITS: Arc<Waits>;
}

/// How often one piece of work has begun, and ceased, to wait for something outside this process.
#[derive(Default)]
pub struct Waits {
    begun: AtomicUsize,
    ended: AtomicUsize,
}

impl Waits {
    /// Runs `work`, and counts its waits.
    pub fn count<F: Future>(self: Arc<Self>, work: F) -> impl Future<Output = F::Output> {
        WAITS.scope(self, work)
    }

    /// How many have begun.
    pub fn begun(&self) -> usize {
        self.begun.load(Relaxed)
    }

    /// Whether any has yet to end.
    pub fn is_waiting(&self) -> bool {
        self.ended.load(Relaxed) != self.begun()
    }
}

/// While one is held, the present reconcile waits for something outside this process, or for time to pass. However
/// long that takes, it has not stalled.
#[must_use]
pub struct ExternalWait(Option<Arc<Waits>>);

impl ExternalWait {
    /// The wait lasts until the result is dropped.
    pub fn begin() -> Self {
        let waits = WAITS.try_with(Arc::clone).ok();
        waits.iter().for_each(|waits| _ = waits.begun.fetch_add(1, Relaxed));
        Self(waits)
    }
}

impl Drop for ExternalWait {
    fn drop(&mut self) {
        self.0.iter().for_each(|waits| _ = waits.ended.fetch_add(1, Relaxed));
    }
}
