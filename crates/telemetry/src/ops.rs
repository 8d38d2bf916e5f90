//! `/metrics`, `/healthz` and `/readyz`, over plain HTTP.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    fmt::{self, Write},
    io,
    net::SocketAddr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use http::{HeaderValue, Response, StatusCode, Uri, header::CONTENT_TYPE};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::{net::TcpListener, task::JoinSet};

use crate::metrics::{self, slis};

/// After a failed `accept`, usually for lack of file descriptors, so as not to spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// The checks that `/readyz` reports. A process is ready when it has some, and all of them pass.
#[derive(Clone, Default)]
pub struct Health(Arc<Checks>);

#[derive(Default)]
struct Checks {
    states: Mutex<BTreeMap<&'static str, Result<(), String>>>,
    details: OnceLock<Box<dyn Fn() -> String + Send + Sync>>,
}

impl fmt::Debug for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Health").field(&self.0.states).finish()
    }
}

impl Health {
    /// Records the state of one check, with the reason if it fails.
    pub fn set(&self, check: &'static str, state: Result<(), String>) {
        self.0.states.lock().insert(check, state);
    }

    /// Has a check fail for this reason until it is first set.
    pub fn await_check(&self, check: &'static str, reason: &str) {
        self.0.states.lock().entry(check).or_insert_with(|| Err(reason.to_owned()));
    }

    /// Has `/readyz?verbose` add the lines that `details` returns. They do not bear on readiness. Call it once.
    pub fn detail_with(&self, details: impl Fn() -> String + Send + Sync + 'static) {
        self.0.details.get_or_init(|| Box::new(details));
    }

    fn report(&self, verbose: bool) -> (StatusCode, String) {
        let checks = self.0.states.lock().clone();
        let ready = !checks.is_empty() && checks.values().all(Result::is_ok);
        let mut text = String::new();
        for (check, state) in checks.iter() {
            slis::record(check, "readyz", state.is_ok());
            // Writing to a `String` cannot fail.
            let _ = match state {
                Ok(()) => writeln!(text, "[+]{check} ok"),
                Err(reason) => writeln!(text, "[-]{check} failed: {}", reason.replace(char::is_control, " ")),
            };
        }
        text.extend(self.0.details.get().filter(|_| verbose).map(|details| details()));
        if ready { (StatusCode::OK, text + "ready\n") } else { (StatusCode::SERVICE_UNAVAILABLE, text + "not ready\n") }
    }
}

/// The address for `/metrics` and the probes cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {address}: {cause}; free that address, or choose another with --metrics-listen")]
pub struct BindError {
    address: SocketAddr,
    cause: io::Error,
}

/// A bound socket that is not served yet.
pub struct Listener(TcpListener);

impl Listener {
    /// Takes the address, so that a clash is found before any work begins.
    pub async fn bind(address: SocketAddr) -> Result<Self, BindError> {
        TcpListener::bind(address).await.map(Self).map_err(|cause| BindError { address, cause })
    }

    /// Answers requests until the future is dropped. Metrics come from prometheus' default registry.
    pub async fn serve(self, health: Health) {
        let mut connections = JoinSet::new();
        loop {
            let Ok((socket, _)) = self.0.accept().await else {
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            };
            while connections.try_join_next().is_some() {}
            let health = health.clone();
            let service = service_fn(move |request| {
                std::future::ready(Ok::<_, Infallible>(answer(target(request.uri()), &health)))
            });
            connections
                .spawn(http1::Builder::new().timer(TokioTimer::new()).serve_connection(TokioIo::new(socket), service));
        }
    }
}

/// The path and query of a request, for [`answer`].
pub fn target(uri: &Uri) -> &str {
    uri.path_and_query().map_or("", |target| target.as_str())
}

/// The reply to a request for `path`, which may have a query.
pub fn answer(path: &str, health: &Health) -> Response<String> {
    let (path, query) = path.split_once('?').unwrap_or((path, ""));
    let (status, text) = match path {
        "/healthz" | "/livez" => {
            slis::record("ping", &path[1..], true);
            (StatusCode::OK, "ok\n".to_owned())
        }
        "/readyz" => health.report(form_urlencoded::parse(query.as_bytes()).any(|(name, _)| name == "verbose")),
        "/metrics" => scraped(metrics::page()),
        "/metrics/slis" => scraped(slis::page()),
        _ => (StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz\n".to_owned()),
    };
    plain(status, text)
}

fn scraped(page: prometheus::Result<String>) -> (StatusCode, String) {
    page.map_or_else(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()), |text| (StatusCode::OK, text))
}

/// A reply in plain text.
pub fn plain(status: StatusCode, text: String) -> Response<String> {
    let mut response = Response::new(text);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"));
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn readiness_needs_every_check_and_liveness_none() {
        let health = Health::default();
        assert_eq!(answer("/readyz", &health).status(), 503);
        health.set("caches", Ok(()));
        assert_eq!(answer("/readyz", &health).status(), 200);

        health.set("api-server", Err("connection\nrefused".to_owned()));
        let unready = answer("/readyz", &health);
        assert_eq!(unready.status(), 503);
        assert_eq!(unready.body(), "[-]api-server failed: connection refused\n[+]caches ok\nnot ready\n");
        assert_eq!(answer("/healthz", &health).status(), 200);
    }

    #[test]
    fn details_are_given_only_when_asked_for() {
        let health = Health::default();
        health.set("caches", Ok(()));
        health.detail_with(|| "more\n".into());
        assert_eq!(answer("/readyz?terse", &health).body(), "[+]caches ok\nready\n");
        for target in ["/readyz?verbose", "/readyz?a=b&verbose=1"] {
            assert_eq!(answer(target, &health).body(), "[+]caches ok\nmore\nready\n");
        }
    }
}
