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
        let started = Instant::now();
        if self.answers(lane).await {
            return;
        }
        let spare = self.pool.spare_lane();
        // Where every server takes about as long as the patience, chance alone would pick one.
        let (recovered, sooner) = tokio::join!(self.answers(lane), timeout(self.patience / 2, self.answers(&spare)));
        if sooner == Ok(true) && !recovered && *lane.proven_at.lock() < started {
            tracing::warn!("leaving a connection whose API server cannot read a Lease, for one whose server can");
            self.pool.replace(lane, spare);
        }
    }

    async fn answers(&self, lane: &Lane) -> bool {
        let answered = async {
            while !self.probe(lane).await {
                sleep(self.patience / TRIES_PER_SPAN).await;
            }
            *lane.proven_at.lock() = Instant::now();
        };
        timeout(self.patience, answered).await.is_ok()
    }

    async fn probe(&self, lane: &Lane) -> bool {
        let Ok(request) = http::Request::get(&self.path).extension(lane.clone()).body(Body::empty()) else {
            return false;
        };
        let Ok(reply) = self.service.clone().oneshot(request).await else { return false };
        let is_sound = !reply.status().is_server_error();
        // To drop it unread would reset the stream.
        http_body_util::BodyExt::collect(reply.into_body()).await.is_ok() && is_sound
    }
}
