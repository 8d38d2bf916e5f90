//! Sends finished spans to a collector, in batches, over OTLP/HTTP.

use std::{pin::pin, time::Duration};

use futures::{FutureExt, future::select};
use http::{Request, Uri, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Limited};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::TokioExecutor,
};
use rustls::{ClientConfig, RootCertStore, crypto::ring};
use rustls_platform_verifier::BuilderVerifierExt;
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};

use super::{Record, TRACER, Tracer, otlp};
use crate::{metrics, root_cause};

/// Several seconds of a busy worker's spans, in a few megabytes.
const QUEUE: usize = 8192;

/// The batch and the timeout of OpenTelemetry's own exporters.
const BATCH: usize = 512;
const TIMEOUT: Duration = Duration::from_secs(10);

/// How long spans gather, unless a whole batch is waiting.
const PAUSE: Duration = Duration::from_millis(500);

/// How long the last spans may delay an exit.
const FAREWELL: Duration = Duration::from_secs(1);

/// A collector's reply says little.
const LONGEST_REPLY: usize = 64 << 10;

/// Traces cannot be exported.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ExporterError {
    /// The endpoint is not a plain URL.
    #[error("use a URL with no user or query, such as http://collector:4318")]
    Endpoint,
    /// The endpoint is HTTPS, and this machine trusts no CA.
    #[error("cannot load the system's CAs: {0}; set SSL_CERT_FILE")]
    Trust(rustls::Error),
    /// The process has an exporter already.
    #[error("another exporter is installed")]
    Duplicate,
}

/// Turns tracing on for the process, and sends the spans.
pub struct Exporter {
    client: legacy::Client<HttpsConnector<HttpConnector>, String>,
    url: Uri,
    resource: Vec<(&'static str, otlp::Value)>,
    finished: mpsc::Receiver<Box<Record>>,
    /// Why the last batch was lost, so that an outage is logged once.
    trouble: Option<String>,
}

impl Exporter {
    /// From now on, traces this `ratio` of reconciles. `endpoint` is the collector's base URL, and `resource` has the
    /// attributes of the process, such as `service.name`. Nothing is dialled yet.
    pub fn install(endpoint: &str, ratio: f64, resource: Vec<(&'static str, String)>) -> Result<Self, ExporterError> {
        let url = traces_url(endpoint).ok_or(ExporterError::Endpoint)?;
        #[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds with no extra tools")]
        let tls = ClientConfig::builder_with_provider(ring::default_provider().into());
        let tls = tls.with_safe_default_protocol_versions().map_err(ExporterError::Trust)?;
        let tls = match url.scheme_str() {
            Some("https") => tls.with_platform_verifier().map_err(ExporterError::Trust)?,
            _ => tls.with_root_certificates(RootCertStore::empty()),
        };
        let connector = HttpsConnectorBuilder::new().with_tls_config(tls.with_no_client_auth());
        let client =
            legacy::Client::builder(TokioExecutor::new()).build(connector.https_or_http().enable_http1().build());

        let (sender, finished) = mpsc::channel(QUEUE);
        TRACER.set(Tracer { ratio, finished: sender }).map_err(|_| ExporterError::Duplicate)?;
        for outcome in ["exported", "dropped"] {
            metrics::SPANS.with_label_values(&[outcome]).inc_by(0);
        }
        let resource = resource.into_iter().map(|(name, value)| (name, value.into())).collect();
        Ok(Self { client, url, resource, finished, trouble: None })
    }

    /// Exports until `stop`, and then for a moment more. A batch that the collector does not take is dropped.
    pub async fn run(mut self, stop: impl Future<Output = ()>) {
        let stop = stop.shared();
        let export = async {
            while stop.clone().now_or_never().is_none() {
                timeout(PAUSE, stop.clone()).await.ok();
                self.flush().await;
            }
            self.flush().await;
        };
        select(pin!(export), pin!(stop.clone().then(|()| sleep(FAREWELL)))).await;
    }

    async fn flush(&mut self) {
        loop {
            let batch: Vec<_> = std::iter::from_fn(|| self.finished.try_recv().ok()).take(BATCH).collect();
            if batch.is_empty() {
                return;
            }
            let post = self.post(otlp::request(&self.resource, batch.iter().map(Box::as_ref)));
            let trouble = timeout(TIMEOUT, post).await.unwrap_or_else(|_| Err("it does not answer".into())).err();
            let outcome = if trouble.is_some() { "dropped" } else { "exported" };
            metrics::SPANS.with_label_values(&[outcome]).inc_by(batch.len() as u64);
            if let Some(error) = trouble.as_ref().filter(|_| trouble != self.trouble) {
                tracing::warn!(collector = %self.url, error, "cannot export traces");
            }
            self.trouble = trouble;
            if batch.len() < BATCH {
                return;
            }
        }
    }

    async fn post(&self, body: String) -> Result<(), String> {
        let request = Request::post(&self.url).header(CONTENT_TYPE, "application/json").body(body);
        let reply = self.client.request(request.map_err(|error| error.to_string())?).await;
        let reply = reply.map_err(|error| root_cause(&error).to_string())?;
        let status = reply.status();
        // Reading it to the end keeps the connection.
        Limited::new(reply.into_body(), LONGEST_REPLY).collect().await.ok();
        status.is_success().then_some(()).ok_or_else(|| format!("it answers {status}"))
    }
}

fn traces_url(endpoint: &str) -> Option<Uri> {
    let url: Uri =
        format!("{}/v1/traces", endpoint.trim_end_matches('/').trim_end_matches("/v1/traces")).parse().ok()?;
    let is_plain = matches!(url.scheme_str()?, "http" | "https") && !endpoint.contains(['@', '?', '#']);
    (is_plain && !url.host()?.is_empty()).then_some(url)
}

#[test]
fn an_endpoint_is_a_plain_url_with_or_without_the_path() {
    for endpoint in ["https://otel:4318/a", "https://otel:4318/a/", "https://otel:4318/a/v1/traces"] {
        assert_eq!(traces_url(endpoint).unwrap(), "https://otel:4318/a/v1/traces");
    }
    for endpoint in ["", "otel:4318", "http://", "http://:1", "grpc://otel", "http://me:secret@otel", "http://otel?a"] {
        assert_eq!(traces_url(endpoint), None, "{endpoint}");
    }
}
