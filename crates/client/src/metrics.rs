//! Stock's metrics of the requests to the API server.

use std::{sync::LazyLock, time::Duration};

use http::Method;
use prometheus::{Histogram, HistogramVec, IntCounterVec};
use shoal_telemetry::metrics::{counters, histograms};
use tokio::time::Instant;

const LABELS: &[&str] = &["host", "verb"];
const SECONDS: &[f64] = &[0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0];
const BYTES: &[f64] = &[64., 256., 512., 1024., 4096., 16384., 65536., 262144., 1048576., 4194304., 16777216.];

static REQUESTS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    counters("rest_client_requests_total", "Requests to the API server.", &["code", "host", "method"])
});
static RETRIES: LazyLock<IntCounterVec> = LazyLock::new(|| {
    counters("rest_client_request_retries_total", "Writes that were sent again.", &["code", "host", "verb"])
});
static DURATION: LazyLock<HistogramVec> = LazyLock::new(|| {
    histograms("rest_client_request_duration_seconds", "How long requests take, but for watches.", LABELS, SECONDS)
});
static WAIT: LazyLock<HistogramVec> = LazyLock::new(|| {
    histograms("rest_client_rate_limiter_duration_seconds", "How long requests wait for their turn.", LABELS, SECONDS)
});
static SENT: LazyLock<HistogramVec> =
    LazyLock::new(|| histograms("rest_client_request_size_bytes", "The sizes of requests' bodies.", LABELS, BYTES));
static RECEIVED: LazyLock<HistogramVec> =
    LazyLock::new(|| histograms("rest_client_response_size_bytes", "The sizes of replies' bodies.", LABELS, BYTES));

/// The metrics of the requests to one server.
#[derive(Clone, Default)]
pub struct RequestMetrics {
    pub(crate) host: shoal_kinds::Text,
}

/// A request and its reply, which are counted when this is dropped.
pub(crate) struct Exchange {
    started: Instant,
    bytes: usize,
    duration: Histogram,
    received: Histogram,
}

impl RequestMetrics {
    /// Counts the time for which a request waited for its turn.
    pub fn waited(&self, method: &Method, wait: Duration) {
        WAIT.with_label_values(&[self.host.as_str(), method.as_str()]).observe(wait.as_secs_f64());
    }

    pub(crate) fn start(&self, method: &Method, bytes: u64) -> Exchange {
        let labels = &[self.host.as_str(), method.as_str()];
        SENT.with_label_values(labels).observe(bytes as f64);
        let (duration, received) = (DURATION.with_label_values(labels), RECEIVED.with_label_values(labels));
        Exchange { started: Instant::now(), bytes: 0, duration, received }
    }

    pub(crate) fn answered(&self, method: &Method, code: Option<u16>) {
        self.count(&REQUESTS, method, code);
    }

    /// Counts a write that is sent again after this status, or after none.
    pub fn retried(&self, method: &Method, code: Option<u16>) {
        self.count(&RETRIES, method, code);
    }

    fn count(&self, counters: &IntCounterVec, method: &Method, code: Option<u16>) {
        let status = code.and_then(|code| http::StatusCode::from_u16(code).ok());
        let code = status.as_ref().map_or("<error>", http::StatusCode::as_str);
        counters.with_label_values(&[code, self.host.as_str(), method.as_str()]).inc();
    }
}

impl Exchange {
    pub(crate) fn receive(&mut self, bytes: usize) {
        self.bytes += bytes;
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.duration.observe(self.started.elapsed().as_secs_f64());
        self.received.observe(self.bytes as f64);
    }
}
