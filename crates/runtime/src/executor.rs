//! The one thread that a process runs on, and how often it wakes.
//!
//! Most of the cost of an event is the wake-up: two context switches, and code and data that have left the CPU's
//! caches. While the API server is slow, reacting at once gains nothing, so the thread lets events gather first.

use std::{cell::Cell, io, time::Duration};

use shoal_seams::Instant;
use tokio::runtime::{Builder, Runtime};

/// An unloaded server answers well within this, and is then never kept waiting.
const PROMPT: Duration = Duration::from_millis(20);

/// Events gather for half of the time by which writes take longer than that, up to this. With no nap, a roll of
/// 2,000 pods costs the fleet 5.6 s of CPU instead of about 3.3 s.
const LONGEST_NAP: Duration = Duration::from_millis(40);

/// For how long a reply says something about the server.
const RELEVANT: Duration = Duration::from_millis(250);

thread_local! {
    static LATENCY: Cell<Option<Latency>> = const { Cell::new(None) };
}

/// A moving average of how long writes take.
#[derive(Clone, Copy)]
struct Latency {
    average: Duration,
    updated: Instant,
}

impl Latency {
    fn with(known: Option<Self>, took: Duration, now: Instant) -> Self {
        let average = known.filter(|known| now - known.updated < RELEVANT).map_or(Duration::ZERO, |it| it.average);
        Self { average: (average * 7 + took) / 8, updated: now }
    }

    fn nap(self, now: Instant) -> Option<Duration> {
        let is_slow = self.average > PROMPT && now - self.updated < RELEVANT;
        is_slow.then(|| LONGEST_NAP.min((self.average - PROMPT) / 2))
    }
}

/// The runtime on which an [`Engine`](crate::Engine) costs least. Any other works too.
///
/// It has one thread: a fleet grows by adding workers, and a thread that is never handed work costs the least.
pub fn executor() -> io::Result<Runtime> {
    let nap = || LATENCY.get().and_then(|latency| latency.nap(Instant::now())).into_iter().for_each(std::thread::sleep);
    Builder::new_current_thread().enable_all().on_thread_park(nap).build()
}

/// Skips the naps until writes have shown again that the server is slow. It is for a wait that is not for the server.
pub(crate) fn stay_awake() {
    LATENCY.set(None);
}

pub(crate) fn note_write(took: Duration) {
    LATENCY.set(Some(Latency::with(LATENCY.get(), took, Instant::now())));
}

#[test]
fn only_a_server_that_is_slow_now_is_kept_waiting() {
    let now = Instant::now();
    let after = |writes, millis| {
        let write = |known, _| Some(Latency::with(known, Duration::from_millis(millis), now));
        (0..writes).fold(None, write).unwrap()
    };
    assert_eq!(after(100, 10).nap(now), None);
    assert_eq!(after(1, 100).nap(now), None, "one slow write is no load");
    assert_eq!(after(100, 400).nap(now), Some(LONGEST_NAP));
    assert_eq!(after(100, 400).nap(now + RELEVANT), None);
}
