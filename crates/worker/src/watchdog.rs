//! Watches the controllers' thread from the heartbeats' own.
//!
//! It takes no lock that a controller could hold. If the rest of the heartbeat does get stuck on one, the worker falls
//! silent, and is replaced as a frozen one is.

use std::time::Duration;

use shoal_sharding::{Timers, handoff::Stall};
use tokio::{runtime::Handle, time::sleep};

use crate::{Error, driver::Driver};

/// A thread cannot be stopped, so after this many stalls' time the process ends. The leader has long had its report.
const STALLS_UNTIL_EXIT: u32 = 2;

/// Has the driver report stalls. Returns if the thread stays stuck.
pub(crate) async fn run(driver: &Driver, executor: &Handle, timers: Timers) -> Error {
    let limit = timers.stall().div_duration_f64(timers.heartbeat()).ceil() as u32;
    let (mut pulse, mut missed, mut logged) = (executor.spawn(async {}), 0, None);
    loop {
        sleep(timers.heartbeat()).await;
        let engine = driver.engine();
        let reconciles = &engine.monitor().reconciles;
        if pulse.is_finished() {
            (pulse, missed) = (executor.spawn(async {}), 0);
            reconciles.check(limit);
        } else {
            missed += 1;
        }
        let blocked = (missed >= limit).then(|| reconciles.blocking());
        driver.set_blocked(blocked.clone());

        let stall = blocked.or_else(|| reconciles.stalls().into_iter().next());
        if let Some(Stall { controller, namespace, blocks_thread, .. }) = stall.as_ref().filter(|_| stall != logged) {
            tracing::error!(controller, namespace, blocks_thread, "stalled: asking to be relieved");
        }
        logged = stall;
        if missed >= limit * STALLS_UNTIL_EXIT {
            return Error::Stuck(Duration::from_secs((timers.heartbeat() * missed).as_secs()));
        }
    }
}
