//! Leaves an API server that has lost its etcd, if dialling again leads to one that has not.
//!
//! Such a server still answers pings, and keeps watches open with nothing to send. Stock fails to renew its Lease,
//! exits, and so dials again. Here a connection is given up only for one that has proved better, so where all servers
//! are slow or down, nothing is broken off.

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures::future::join_all;
use kube::client::Body;
use shoal_seams::Instant;
use shoal_sharding::Timers;
use tokio::time::{sleep, sleep_until, timeout};
use tower::ServiceExt;

use crate::{
    Client,
    login::Service,
    pool::{Lane, Pool},
};

/// A connection is left after three spans of patience, and so within the timer: one with no sign of life, one for a
/// probe, and one to compare it with a new connection. A span is longer than the period of the fleet's own reads.
const SPANS_PER_TIMER: u32 = 4;

/// A server that fails at once is asked this often in a span, so that a few errors prove nothing.
const TRIES_PER_SPAN: u32 = 5;

impl Client {
    /// Keeps each connection on a server that can read the Lease at `path`, which need not exist. It asks only on a
    /// connection that has lately neither written anything nor read a Lease.
    pub async fn redial_when_stuck(self, path: String, timers: Timers) -> Infallible {
        let Some(pool) = self.pool else { return std::future::pending().await };
        let prober = Prober { service: self.service, pool, path, patience: timers.permit() / SPANS_PER_TIMER };
        loop {
            let due = |lane: &Lane| *lane.proven_at.lock() + prober.patience;
            let next = prober.pool.open_lanes().iter().map(due).min();
            sleep_until(next.unwrap_or(Instant::now() + prober.patience)).await;
            let lanes = prober.pool.open_lanes();
            join_all(lanes.iter().filter(|lane| due(lane) <= Instant::now()).map(|lane| prober.examine(lane))).await;
        }
    }
}

struct Prober {
    service: Service,
    pool: Arc<Pool>,
    path: String,
    patience: Duration,
}

impl Prober {
    async fn examine(&self, lane: &Lane) {
        let (started, pool) = (Instant::now(), &self.pool);
        let better = find_better(lane.clone(), || pool.spare_lane(), |lane| self.probe(lane), self.patience).await;
        if let Some(better) = better.filter(|_| *lane.proven_at.lock() < started) {
            tracing::warn!("leaving a connection whose API server cannot read a Lease, for one whose server can");
            pool.replace(lane, better);
        }
    }

    async fn probe(&self, lane: Lane) -> bool {
        let Ok(request) = http::Request::get(&self.path).extension(lane.clone()).body(Body::empty()) else {
            return false;
        };
        let Ok(reply) = self.service.clone().oneshot(request).await else { return false };
        let is_sound = !reply.status().is_server_error();
        // To drop it unread would reset the stream.
        let is_proven = http_body_util::BodyExt::collect(reply.into_body()).await.is_ok() && is_sound;
        if is_proven {
            *lane.proven_at.lock() = Instant::now();
        }
        is_proven
    }
}

/// A new connection, if `present` fails its probes and that clearly does not.
async fn find_better<C: Clone, F: Future<Output = bool>>(
    present: C,
    dial: impl FnOnce() -> C,
    probe: impl Fn(C) -> F,
    patience: Duration,
) -> Option<C> {
    let answers = |connection: C, within| {
        let probe = &probe;
        timeout(within, async move {
            while !probe(connection.clone()).await {
                sleep(patience / TRIES_PER_SPAN).await;
            }
        })
    };
    if answers(present.clone(), patience).await.is_ok() {
        return None;
    }
    let spare = dial();
    // Where every server takes about as long as the patience, chance alone would pick one.
    let (recovered, sooner) = tokio::join!(answers(present, patience), answers(spare.clone(), patience / 2));
    (recovered.is_err() && sooner.is_ok()).then_some(spare)
}

#[tokio::test(start_paused = true)]
async fn a_connection_is_left_only_for_one_that_is_clearly_better() {
    /// How many milliseconds a server takes to reply, and for how many it fails at first.
    type Server = (u64, u64);
    const HEALTHY: Server = (10, 0);
    const FAILING: Server = (10, 60_000);
    const HANGING: Server = (60_000, 0);

    for (present, new, is_left) in [
        (HEALTHY, HEALTHY, false),
        (HANGING, HEALTHY, true),
        (FAILING, HEALTHY, true),
        (HANGING, HANGING, false),
        (FAILING, FAILING, false),
        // It recovers during the comparison.
        ((10, 1500), HEALTHY, false),
        // Both take about as long as the patience.
        ((1100, 0), (900, 0), false),
    ] {
        let started = Instant::now();
        let probe = |(latency, outage): Server| async move {
            sleep(Duration::from_millis(latency)).await;
            started.elapsed() >= Duration::from_millis(outage)
        };
        let better = find_better(present, || new, probe, Duration::from_secs(1)).await;
        assert_eq!(better.is_some(), is_left, "from {present:?} to {new:?}");
    }
}
