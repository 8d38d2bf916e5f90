//! OpenTelemetry traces: one for each reconcile, with a span for each of its requests.
//!
//! Nothing is recorded until [`start`]. Until then a span is `None`, and is never built.

use std::{fmt, sync::OnceLock};

use http::{HeaderName, HeaderValue, Request};
use opentelemetry::{
    Context, KeyValue, TraceId, Value,
    global::{BoxedSpan, BoxedTracer},
    trace::{Span as _, SpanContext, SpanKind, Status, TraceContextExt, Tracer},
};

/// The W3C header by which an API server that traces joins its spans to ours.
const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");

static TRACER: OnceLock<BoxedTracer> = OnceLock::new();

tokio::task_local! {
    /// The span of the reconcile that is being polled.
    static CURRENT: Option<Box<SpanContext>>;
}

/// Traces the reconciles that `tracer` samples, for the rest of the process's life. Only the first call counts.
pub fn start(tracer: BoxedTracer) {
    TRACER.get_or_init(|| tracer);
}

/// A span that ends when it is dropped, as it is when a request times out.
pub struct Span(BoxedSpan);

impl Span {
    /// Begins the trace of a reconcile, if it is among those sampled.
    pub fn reconcile(controller: &str, key: impl fmt::Display, shard: impl fmt::Display) -> Option<Self> {
        let span = TRACER.get()?.start_with_context(format!("reconcile {controller}"), &Context::new());
        let mut span = span.is_recording().then_some(Self(span))?;
        span.set("shoal.controller", controller.to_owned());
        span.set("shoal.key", key.to_string());
        span.set("shoal.shard", shard.to_string());
        Some(span)
    }

    /// Begins the span of a request, if a traced reconcile sends it. Its query and body are left out.
    pub fn request<B>(request: &mut Request<B>) -> Option<Self> {
        let tracer = TRACER.get()?;
        let parent = Context::new().with_remote_span_context(*CURRENT.try_with(Clone::clone).ok()??);
        let builder = tracer.span_builder(request.method().to_string()).with_kind(SpanKind::Client);
        let mut span = Self(builder.start_with_context(tracer, &parent));
        span.set("http.request.method", request.method().to_string());
        span.set("server.address", request.uri().host().unwrap_or_default().to_owned());
        span.set("url.path", request.uri().path().to_owned());
        let ids = span.0.span_context();
        let header = HeaderValue::try_from(format!("00-{}-{}-01", ids.trace_id(), ids.span_id())).ok()?;
        request.headers_mut().insert(TRACEPARENT, header);
        Some(span)
    }

    /// Makes the requests that `work` sends children of `span`.
    pub fn around<F: Future>(span: Option<&Self>, work: F) -> impl Future<Output = F::Output> + use<F> {
        CURRENT.scope(span.map(|span| Box::new(span.0.span_context().clone())), work)
    }

    /// The trace that it belongs to, for logs.
    pub fn trace(&self) -> Option<TraceId> {
        self.0.is_recording().then(|| self.0.span_context().trace_id())
    }

    /// Adds an attribute.
    pub fn set(&mut self, name: &'static str, value: impl Into<Value>) {
        self.0.set_attribute(KeyValue::new(name, value));
    }

    /// Marks it as failed.
    pub fn fail(&mut self, error: impl fmt::Display) {
        self.0.set_status(Status::error(error.to_string()));
    }
}

#[tokio::test]
async fn nothing_is_recorded_or_sent_until_traces_are_started() {
    let (span, mut request) = (Span::reconcile("job", "shop/report", 7), Request::new(()));
    assert!(span.is_none());
    assert!(Span::around(span.as_ref(), async { Span::request(&mut request) }).await.is_none());
    assert!(request.headers().is_empty());
}
