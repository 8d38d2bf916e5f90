//! Sets up OpenTelemetry's SDK, which sends a worker's spans to a collector over OTLP/HTTP.
//!
//! A flag wins over the standard `OTEL_*` variables, and those win over our defaults.

use std::{env, sync::Arc, time::Duration};

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use http::Uri;
use hyper_rustls::HttpsConnectorBuilder;
use opentelemetry::{KeyValue, global};
use opentelemetry_http::{HttpClient, hyper::HyperClient};
use opentelemetry_otlp::{self as otlp, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::{
    Resource,
    error::OTelSdkResult,
    resource::{EnvResourceDetector, TelemetryResourceDetector},
    trace::{BatchConfigBuilder, BatchSpanProcessor, Sampler, SdkTracerProvider, SpanData, SpanExporter},
};
use parking_lot::Mutex;
use rustls::{ClientConfig, RootCertStore};
use rustls_platform_verifier::BuilderVerifierExt;
use shoal_runtime::metrics::{self, IntCounterVec};
use tokio::runtime::Handle;
use tracing::{instrument::WithSubscriber, subscriber::NoSubscriber};

/// A worker reconciles every object of a shard that it gains, which would overflow the SDK's own 2,048.
const QUEUE: usize = 8192;

/// How long spans gather, unless a whole batch is waiting.
const SCHEDULE_DELAY: Duration = Duration::from_millis(500);

/// How long the last spans may delay an exit.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Args)]
pub(super) struct TraceFlags {
    /// Send a trace of each reconcile to this OpenTelemetry collector, over OTLP/HTTP, such as http://collector:4318
    /// [default: $OTEL_EXPORTER_OTLP_ENDPOINT]
    #[arg(long, value_name = "URL")]
    otlp_endpoint: Option<String>,
    /// The share of reconciles to trace, from 0 to 1 [default: as $OTEL_TRACES_SAMPLER says, or else 1]
    #[arg(long, value_name = "RATIO", value_parser = ratio)]
    trace_ratio: Option<f64>,
}

/// Traces that are being exported.
pub struct Traces(SdkTracerProvider);

impl TraceFlags {
    /// Turns traces on, if a collector is named. Nothing is dialled yet.
    pub fn start(&self, fleet: String, worker: String) -> Result<Option<Traces>> {
        match self.try_start(fleet, worker) {
            // A webhook may have put the variables in every pod. They must not keep the controllers from starting.
            Err(error) if self.otlp_endpoint.is_none() => {
                tracing::warn!(%error, "traces are off");
                Ok(None)
            }
            result => result,
        }
    }

    fn try_start(&self, fleet: String, worker: String) -> Result<Option<Traces>> {
        let Some(url) = self.url(variable)? else {
            ensure!(self.trace_ratio.is_none(), "--trace-ratio has no effect without --otlp-endpoint");
            return Ok(None);
        };
        let resource = resource(fleet, worker);
        let mut batches = BatchConfigBuilder::default();
        if variable("OTEL_BSP_MAX_QUEUE_SIZE").is_none() {
            batches = batches.with_max_queue_size(QUEUE);
        }
        if variable("OTEL_BSP_SCHEDULE_DELAY").is_none() {
            batches = batches.with_scheduled_delay(SCHEDULE_DELAY);
        }
        let processor = BatchSpanProcessor::new(Exporter::new(url, &resource)?, batches.build());
        let mut provider = SdkTracerProvider::builder().with_resource(resource).with_span_processor(processor);
        if let Some(ratio) = self.trace_ratio {
            provider = provider.with_sampler(Sampler::TraceIdRatioBased(ratio));
        }
        let provider = provider.build();
        global::set_tracer_provider(provider.clone());
        shoal_runtime::traces::start(global::tracer("shoal"));
        Ok(Some(Traces(provider)))
    }

    /// Where spans go, if anywhere. The SDK would fall back to localhost, and has no switch to turn it off.
    fn url(&self, variable: impl Fn(&str) -> Option<String>) -> Result<Option<Uri>> {
        let says = |name, word: &str| variable(name).is_some_and(|value| value.eq_ignore_ascii_case(word));
        let with_path = |base: &str| format!("{}/v1/traces", base.trim_end_matches('/').trim_end_matches("/v1/traces"));
        let (source, url) = if let Some(base) = &self.otlp_endpoint {
            ("--otlp-endpoint", with_path(base))
        } else if says("OTEL_SDK_DISABLED", "true") || says("OTEL_TRACES_EXPORTER", "none") {
            return Ok(None);
        } else if let Some(url) = variable(otlp::OTEL_EXPORTER_OTLP_TRACES_ENDPOINT) {
            (otlp::OTEL_EXPORTER_OTLP_TRACES_ENDPOINT, url)
        } else if let Some(base) = variable(otlp::OTEL_EXPORTER_OTLP_ENDPOINT) {
            (otlp::OTEL_EXPORTER_OTLP_ENDPOINT, with_path(&base))
        } else {
            return Ok(None);
        };
        let usage = || anyhow!("{source}: use a URL with no user or query, such as http://collector:4318");
        plain_url(&url).map(Some).ok_or_else(usage)
    }
}

impl Traces {
    /// Sends the spans that are waiting, and records no more.
    pub async fn flush(self) {
        // The SDK logs its own failure.
        let _ = tokio::task::spawn_blocking(move || self.0.shutdown_with_timeout(FLUSH_TIMEOUT)).await;
    }
}

/// OpenTelemetry takes an empty variable as unset.
fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn ratio(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|ratio| (0.0..=1.0).contains(ratio)).ok_or("use a number from 0 to 1, such as 0.01")
}

/// The URL is logged, so it may hold no secret.
fn plain_url(text: &str) -> Option<Uri> {
    let url: Uri = text.parse().ok()?;
    let is_plain = matches!(url.scheme_str()?, "http" | "https") && !text.contains(['@', '?', '#']);
    (is_plain && !url.host()?.is_empty()).then_some(url)
}

/// Each attribute replaces an earlier one of its name.
fn resource(fleet: String, worker: String) -> Resource {
    Resource::builder_empty()
        .with_service_name("shoal")
        .with_attribute(KeyValue::new("service.namespace", fleet))
        .with_attribute(KeyValue::new("service.instance.id", worker))
        .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")))
        .with_detectors(&[Box::new(TelemetryResourceDetector), Box::new(EnvResourceDetector::new())])
        .with_attributes(variable("OTEL_SERVICE_NAME").map(|name| KeyValue::new("service.name", name)))
        .build()
}

fn http_client(url: &Uri) -> Result<impl HttpClient + use<>> {
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds with no extra tools")]
    let tls = ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    let tls = tls.with_safe_default_protocol_versions()?;
    let tls = match url.scheme_str() {
        Some("https") => tls
            .with_platform_verifier()
            .map_err(|error| anyhow!("cannot load the system's CAs for {url}: {error}; set SSL_CERT_FILE"))?,
        _ => tls.with_root_certificates(RootCertStore::empty()),
    };
    let connector = HttpsConnectorBuilder::new().with_tls_config(tls.with_no_client_auth());
    let millis = [otlp::OTEL_EXPORTER_OTLP_TRACES_TIMEOUT, otlp::OTEL_EXPORTER_OTLP_TIMEOUT]
        .into_iter()
        .find_map(|name| variable(name)?.parse().ok());
    let timeout = millis.map_or(otlp::OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT, Duration::from_millis);
    Ok(HyperClient::new(connector.https_or_http().enable_http1().build(), timeout, None))
}

/// Runs the OTLP exporter on tokio, which the SDK's thread lacks, and counts what becomes of the spans.
#[derive(Debug)]
struct Exporter {
    otlp: Arc<otlp::SpanExporter>,
    runtime: Handle,
    url: Uri,
    spans: IntCounterVec,
    /// Why the last batch was lost, so that an outage is logged once. The SDK would log each batch, twice.
    last_error: Mutex<Option<String>>,
}

impl Exporter {
    fn new(url: Uri, resource: &Resource) -> Result<Self> {
        let builder = otlp::SpanExporter::builder().with_http().with_http_client(http_client(&url)?);
        let mut otlp = builder.with_endpoint(url.to_string()).build()?;
        otlp.set_resource(resource);
        let spans = metrics::counters("shoal_trace_spans_total", "Spans that were exported, or dropped.", &["outcome"]);
        for outcome in ["exported", "dropped"] {
            spans.with_label_values(&[outcome]).inc_by(0);
        }
        Ok(Self { otlp: Arc::new(otlp), runtime: Handle::current(), url, spans, last_error: Mutex::default() })
    }
}

impl SpanExporter for Exporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let (otlp, count) = (self.otlp.clone(), batch.len() as u64);
        let export = async move { otlp.export(batch).await }.with_subscriber(NoSubscriber::new());
        // The task is cancelled only as the process exits.
        let Ok(result) = self.runtime.spawn(export).await else { return Ok(()) };
        self.spans.with_label_values(&[if result.is_ok() { "exported" } else { "dropped" }]).inc_by(count);
        let (error, mut last_error) = (result.err().map(|error| error.to_string()), self.last_error.lock());
        if error.is_some() && error != *last_error {
            tracing::warn!(collector = %self.url, error, "cannot export traces");
        }
        *last_error = error;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BASE: (&str, &str) = ("OTEL_EXPORTER_OTLP_ENDPOINT", "http://base");

    fn url(flag: Option<&str>, variables: &[(&str, &str)]) -> Result<Option<String>> {
        let variable = |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| (*value).into());
        let flags = TraceFlags { otlp_endpoint: flag.map(Into::into), trace_ratio: None };
        Ok(flags.url(variable)?.map(|url| url.to_string()))
    }

    #[test]
    fn the_flag_is_a_plain_url_with_or_without_the_path() {
        for flag in ["https://otel:4318/a", "https://otel:4318/a/", "https://otel:4318/a/v1/traces"] {
            assert_eq!(url(Some(flag), &[BASE]).unwrap().unwrap(), "https://otel:4318/a/v1/traces");
        }
        for flag in ["", "otel:4318", "http://", "http://:1", "grpc://otel", "http://me:secret@otel", "http://otel?a"] {
            assert!(url(Some(flag), &[]).is_err(), "{flag}");
        }
    }

    #[test]
    fn without_the_flag_the_standard_variables_decide() {
        let url = |variables: &[_]| url(None, variables).unwrap();
        assert_eq!(url(&[BASE]).unwrap(), "http://base/v1/traces");
        assert_eq!(url(&[BASE, ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://own/a")]).unwrap(), "http://own/a");
        assert_eq!(url(&[]), None);
        assert_eq!(url(&[BASE, ("OTEL_SDK_DISABLED", "TRUE")]), None);
        assert_eq!(url(&[BASE, ("OTEL_TRACES_EXPORTER", "none")]), None);
    }
}
