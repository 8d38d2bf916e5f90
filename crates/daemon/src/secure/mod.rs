//! The secure port: probes, metrics and settings over HTTPS, for the callers that the API server vouches for.
//!
//! The paths that everyone may read are answered first, so that a probe never depends on the API server.

mod authentication;
mod authorization;
mod flags;
mod pages;
mod tls;
mod trust;
mod ttl_cache;
mod user;

use std::{
    collections::VecDeque,
    convert::Infallible,
    io,
    net::{Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use futures::FutureExt;
use http::{Response, StatusCode, request::Parts};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::pki_types::CertificateDer;
use shoal_controllers::settings::{FlagError, go::OptionalFile};
use shoal_runtime::{Client, ClientOptions, Health, ops};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    time::timeout,
};
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use self::{authentication::Authenticator, authorization::Authorizer};
pub use self::{
    flags::SecureFlags,
    pages::{FlagValues, Pages},
};

/// Where probes and scrapers look for stock.
pub const STOCK_PORT: u16 = 10257;

/// For a handshake, and for the API server's verdict on a caller. Prometheus gives up on a scrape after as long.
const PATIENCE: Duration = Duration::from_secs(10);

/// Far fewer than a process may have files open. One more closes the oldest, so idle ones cannot lock out a probe.
const MAX_CONNECTIONS: usize = 256;

/// Running out of file descriptors must not become a busy loop.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A bound port that is not served yet.
pub struct SecurePort {
    listener: TcpListener,
    handler: Arc<Handler>,
}

struct Handler {
    acceptor: TlsAcceptor,
    authenticator: Authenticator,
    authorizer: Authorizer,
    health: Health,
    pages: Pages,
}

impl SecurePort {
    /// Checks the flags and takes the port, unless that is 0. Nothing is dialled.
    pub async fn bind(flags: &SecureFlags, default_port: u16, health: Health, pages: Pages) -> Result<Option<Self>> {
        let address = SocketAddr::new(flags.bind_address, flags.secure_port.unwrap_or(default_port));
        if address.port() == 0 {
            return Ok(None);
        }
        let (authentication, authorization) = (&flags.authentication_kubeconfig, &flags.authorization_kubeconfig);
        let handler = Handler {
            acceptor: Arc::new(tls::server_config(flags)?).into(),
            authenticator: Authenticator::new(flags, delegate("authentication-kubeconfig", authentication).await?)?,
            authorizer: Authorizer::new(flags, delegate("authorization-kubeconfig", authorization).await?),
            health,
            pages: pages.on_port(address.port()),
        };
        let listener = listen(address, flags.permit_port_sharing).map_err(|error| {
            anyhow!("cannot listen on {address}: {error}; free that address, or give another --secure-port (0 is none)")
        })?;
        Ok(Some(Self { listener, handler: handler.into() }))
    }

    /// Answers requests until the future is dropped.
    pub async fn serve(self) {
        let mut connections = VecDeque::<AbortOnDropHandle<()>>::new();
        loop {
            let Ok((socket, peer)) = self.listener.accept().await else {
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            };
            connections.retain(|connection| !connection.is_finished());
            if connections.len() == MAX_CONNECTIONS {
                connections.pop_front();
            }
            let handler = self.handler.clone();
            connections.push_back(AbortOnDropHandle::new(tokio::spawn(async move {
                if let Err(error) = handler.converse(socket).await {
                    tracing::debug!(%peer, %error, "a connection to the secure port failed");
                }
            })));
        }
    }
}

impl Handler {
    async fn converse(self: Arc<Self>, socket: TcpStream) -> Result<()> {
        let stream = timeout(PATIENCE, self.acceptor.accept(socket)).await??;
        let chain = stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
        let service = service_fn(move |request: http::Request<Incoming>| {
            let (handler, chain, (request, _)) = (self.clone(), chain.clone(), request.into_parts());
            async move { Ok::<_, Infallible>(handler.answer(&request, &chain).await) }.boxed()
        });
        Ok(http1::Builder::new().timer(TokioTimer::new()).serve_connection(TokioIo::new(stream), service).await?)
    }

    async fn answer(&self, request: &Parts, chain: &[CertificateDer<'static>]) -> Response<String> {
        let verdict = timeout(PATIENCE, self.refusal(request, chain)).await.context("the API server does not answer");
        let (status, text) = match verdict.flatten() {
            Ok(None) => return self.page(request),
            Ok(Some(refusal)) => refusal,
            Err(error) => {
                tracing::warn!(error = format!("{error:#}"), "cannot judge a caller of the secure port");
                (StatusCode::INTERNAL_SERVER_ERROR, "cannot check the caller's rights".to_owned())
            }
        };
        ops::plain(status, text + "\n")
    }

    fn page(&self, request: &Parts) -> Response<String> {
        self.pages.answer(request).unwrap_or_else(|| ops::answer(ops::target(&request.uri), &self.health))
    }

    /// Why a request gets no answer, if it does not.
    async fn refusal(
        &self,
        request: &Parts,
        chain: &[CertificateDer<'static>],
    ) -> Result<Option<(StatusCode, String)>> {
        let (verb, path) = (request.method.as_str().to_ascii_lowercase(), request.uri.path());
        if self.authorizer.is_open(path) {
            return Ok(None);
        }
        let Some(user) = self.authenticator.identify(&request.headers, chain).await? else {
            return Ok(Some((StatusCode::UNAUTHORIZED, "Unauthorized".to_owned())));
        };
        let allowed = self.authorizer.allows(&user, &verb, path).await?;
        Ok((!allowed)
            .then(|| (StatusCode::FORBIDDEN, format!("forbidden: User {:?} cannot {verb} path {path:?}", user.name))))
    }
}

/// The API server that judges callers: that of `kubeconfig`, or else that of the pod, if this is one with a token.
async fn delegate(flag: &str, kubeconfig: &OptionalFile) -> Result<Option<kube::Client>, FlagError> {
    if kubeconfig.is_none() && std::env::var_os("KUBERNETES_SERVICE_HOST").is_none() {
        return Ok(None);
    }
    let options =
        ClientOptions { kubeconfig: kubeconfig.clone(), user_agent: crate::USER_AGENT.into(), ..Default::default() };
    match Client::connect(&options).await {
        Ok(client) => Ok(Some(client.kube())),
        Err(error) if kubeconfig.is_some() => Err(FlagError::new(flag, error.cause())),
        Err(_) => Ok(None),
    }
}

/// As in Go, a wildcard of either family stands for both, where the machine has both.
fn listen(address: SocketAddr, share_port: bool) -> io::Result<TcpListener> {
    const BACKLOG: u32 = 1024;
    let bind = |address: SocketAddr| {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        if address.is_ipv6() {
            socket2::SockRef::from(&socket).set_only_v6(false)?;
        }
        socket.set_reuseaddr(true)?;
        socket.set_reuseport(share_port)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    match address.ip().is_unspecified() {
        true => bind((Ipv6Addr::UNSPECIFIED, address.port()).into()).or_else(|_| bind(address)),
        false => bind(address),
    }
}

#[tokio::test]
async fn a_port_is_shared_only_when_that_is_permitted() {
    let first = listen((std::net::Ipv4Addr::LOCALHOST, 0).into(), true).unwrap();
    let address = first.local_addr().unwrap();
    assert!(listen(address, false).is_err() && listen(address, true).is_ok());
}
