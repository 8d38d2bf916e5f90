//! HTTP/2 connections to the API server. kube's own client would open one connection for each request in flight.

use std::sync::Arc;

use anyhow::Result;
use http::header::USER_AGENT;
use http::{HeaderValue, Request};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use kube::client::Body;
use kube::client::middleware::BaseUriLayer;
use rustls::ClientConfig;
use rustls::crypto::CryptoProvider;
use tower::ServiceBuilder;

/// So much larger than a stream's window that watches which nobody reads cannot block the connection.
const CONNECTION_WINDOW: u32 = 1 << 30;

pub(crate) type Transport = Client<HttpsConnector<HttpConnector>, Body>;

#[expect(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but is the one provider that the workspace builds"
)]
pub(crate) fn crypto_provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

pub(super) fn tcp() -> HttpConnector {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp
}

pub(crate) fn transport(tls: ClientConfig) -> Transport {
    let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_only().enable_http2().wrap_connector(tcp());
    Client::builder(TokioExecutor::new())
        .http2_only(true)
        .http2_initial_connection_window_size(CONNECTION_WINDOW)
        .build(connector)
}

/// A client that never retries, so that a test sees each answer that the server gave.
pub(crate) fn kube_client(url: &str, tls: ClientConfig) -> Result<kube::Client> {
    let service = ServiceBuilder::new()
        .layer(BaseUriLayer::new(url.parse()?))
        .map_request(|mut request: Request<Body>| {
            request.headers_mut().insert(USER_AGENT, HeaderValue::from_static("shoal-testbed"));
            request
        })
        .service(transport(tls));
    Ok(kube::Client::new(service, "default"))
}
