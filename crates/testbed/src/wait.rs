//! Waiting for a condition to come true, or to stay true.
//!
//! A check reports "not yet" by returning an error, so write it with `ensure!` and `?`. A panic ends the wait.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::time::{Instant, sleep, timeout_at};

/// Only a failing test waits this long. It is twice the 30 s that stock may take to discover a new kind.
const PATIENCE: Duration = Duration::from_secs(60);
/// Checks start this close together, since most conditions come true at once...
const FIRST_PAUSE: Duration = Duration::from_millis(20);
/// ...and slow to this, so that many waiting tests do not load the API server.
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// Repeats `check` until it succeeds, for up to a minute. The error names `what` and gives the last failure.
pub async fn eventually<T, F>(what: &str, check: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    eventually_within(PATIENCE, what, check).await
}

/// Like [`eventually`], with a limit of the caller's choosing.
pub async fn eventually_within<T, F>(limit: Duration, what: &str, mut check: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let deadline = Instant::now() + limit;
    let mut pause = FIRST_PAUSE;
    let mut last_failure = anyhow!("the first check never finished");
    while Instant::now() < deadline {
        match timeout_at(deadline, check()).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(failure)) => last_failure = failure,
            Err(_) => break,
        }
        sleep(pause).await;
        pause = LONGEST_PAUSE.min(pause * 3 / 2);
    }
    Err(last_failure.context(format!("waited {limit:?} in vain for: {what}")))
}

/// Repeats `check` for all of `period`, and fails as soon as it does.
pub async fn consistently<T, F>(period: Duration, what: &str, mut check: impl FnMut() -> F) -> Result<()>
where
    F: Future<Output = Result<T>>,
{
    let start = Instant::now();
    loop {
        let elapsed = start.elapsed();
        check().await.with_context(|| format!("no longer true after {elapsed:.1?}: {what}"))?;
        if elapsed >= period {
            return Ok(());
        }
        sleep(LONGEST_PAUSE).await;
    }
}

#[cfg(test)]
mod tests {
    use anyhow::ensure;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_wait_in_vain_reports_the_last_failure() {
        let start = Instant::now();
        let check = || async { Err::<(), _>(anyhow!("second {}", start.elapsed().as_secs())) };
        let error = eventually("rain", check).await.unwrap_err();
        assert_eq!(format!("{error:#}"), "waited 60s in vain for: rain: second 59");
    }

    #[tokio::test(start_paused = true)]
    async fn consistently_checks_to_the_end_of_the_period() {
        let start = Instant::now();
        let check = || async {
            ensure!(start.elapsed() < Duration::from_secs(3), "wet");
            Ok(())
        };
        consistently(Duration::from_secs(2), "dry", check).await.unwrap();
        let error = consistently(Duration::from_secs(1), "dry", check).await.unwrap_err();
        assert_eq!(format!("{error:#}"), "no longer true after 1.0s: dry: wet");
    }
}
