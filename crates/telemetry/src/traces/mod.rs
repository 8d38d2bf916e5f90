//! OpenTelemetry traces: one for each reconcile, with a span for each of its requests.
//!
//! Nothing is recorded until an [`Exporter`] is installed. Until then a span is `None`, and is never built.

mod export;
mod otlp;

use std::{fmt, sync::OnceLock, time::SystemTime};

pub use export::{Exporter, ExporterError};
use http::{HeaderName, HeaderValue, Request};
use tokio::{sync::mpsc, time::Instant};

use crate::metrics;

/// The W3C header by which an API server that traces joins its spans to ours.
const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");

struct Tracer {
    /// The share of reconciles to trace.
    ratio: f64,
    finished: mpsc::Sender<Box<Record>>,
}

static TRACER: OnceLock<Tracer> = OnceLock::new();

tokio::task_local! {
    /// The span of the reconcile that is being polled.
    static CURRENT: Option<Ids>;
}

/// A trace's id, which is shown in hexadecimal.
#[derive(Clone, Copy)]
pub struct TraceId(u128);

impl fmt::Display for TraceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

#[derive(Clone, Copy)]
struct Ids {
    trace: TraceId,
    span: u64,
}

/// What is known of a span.
struct Record {
    name: String,
    ids: Ids,
    /// A request has one, and a reconcile has none.
    parent: Option<u64>,
    start: SystemTime,
    end: SystemTime,
    attributes: Vec<(&'static str, otlp::Value)>,
    error: Option<String>,
}

/// A span that ends when it is dropped, as it is when a request times out.
pub struct Span {
    /// `None` only while it is being dropped.
    record: Option<Box<Record>>,
    started: Instant,
}

impl Span {
    /// Begins the trace of a reconcile, if it is among those sampled.
    pub fn reconcile(controller: &str, key: impl fmt::Display, shard: impl fmt::Display) -> Option<Self> {
        TRACER.get().filter(|tracer| fastrand::f64() < tracer.ratio)?;
        let mut span = Self::begin(format!("reconcile {controller}"), TraceId(fastrand::u128(1..)), None);
        span.set("shoal.controller", controller.to_owned());
        span.set("shoal.key", key.to_string());
        span.set("shoal.shard", shard.to_string());
        Some(span)
    }

    /// Begins the span of a request, if a traced reconcile sends it. Its query and body are left out.
    pub fn request<B>(request: &mut Request<B>) -> Option<Self> {
        let parent = CURRENT.try_with(|current| *current).ok()??;
        let mut span = Self::begin(request.method().to_string(), parent.trace, Some(parent.span));
        span.set("http.request.method", request.method().to_string());
        span.set("server.address", request.uri().host().unwrap_or_default().to_owned());
        span.set("url.path", request.uri().path().to_owned());
        let header = HeaderValue::try_from(format!("00-{}-{:016x}-01", parent.trace, span.ids()?.span)).ok()?;
        request.headers_mut().insert(TRACEPARENT, header);
        Some(span)
    }

    /// Makes the requests that `work` sends children of `span`.
    pub fn around<F: Future>(span: Option<&Self>, work: F) -> impl Future<Output = F::Output> + use<F> {
        CURRENT.scope(span.and_then(Self::ids), work)
    }

    /// The id of its trace.
    pub fn trace(&self) -> Option<TraceId> {
        self.ids().map(|ids| ids.trace)
    }

    /// Adds an attribute.
    pub fn set(&mut self, name: &'static str, value: impl Into<otlp::Value>) {
        if let Some(record) = &mut self.record {
            record.attributes.push((name, value.into()));
        }
    }

    /// Marks it as failed.
    pub fn fail(&mut self, error: impl fmt::Display) {
        if let Some(record) = &mut self.record {
            record.error = Some(error.to_string());
        }
    }

    fn begin(name: String, trace: TraceId, parent: Option<u64>) -> Self {
        let (ids, now) = (Ids { trace, span: fastrand::u64(1..) }, SystemTime::now());
        let record = Record { name, ids, parent, start: now, end: now, attributes: Vec::new(), error: None };
        Self { record: Some(Box::new(record)), started: Instant::now() }
    }

    fn ids(&self) -> Option<Ids> {
        self.record.as_ref().map(|record| record.ids)
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        let (Some(mut record), Some(tracer)) = (self.record.take(), TRACER.get()) else { return };
        record.end = record.start + self.started.elapsed();
        // A collector that is slow or gone must cost spans, and never hold up a reconcile.
        if tracer.finished.try_send(record).is_err() {
            metrics::SPANS.with_label_values(&["dropped"]).inc();
        }
    }
}

#[tokio::test]
async fn nothing_is_recorded_or_sent_while_no_exporter_is_installed() {
    let (span, mut request) = (Span::reconcile("job", "shop/report", 7), Request::new(()));
    assert!(span.is_none());
    assert!(Span::around(span.as_ref(), async { Span::request(&mut request) }).await.is_none());
    assert!(request.headers().is_empty());
}
