//! The gRPC listener, with its health and reflection services.

use std::{convert::Infallible, io, sync::Arc, time::Duration};

use futures::{Stream, StreamExt, future};
use shoal_api::{
    root_cause,
    v1::{
        self,
        admin_server::{self, AdminServer},
        fleet_server::{self, FleetServer},
    },
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::watch,
    time::timeout,
};

use tonic::transport::{
    Server,
    server::{Connected, TcpConnectInfo},
};
use tonic_health::{ServingStatus, server::HealthReporter};

use crate::{authorizer::Authorizer, error::Error, term::Term};

/// Clients give up after as long.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);

/// Far more than a fleet that reconnects at once, and far fewer than a process may have files open.
const CONCURRENT_HANDSHAKES: usize = 512;

/// Running out of file descriptors must not become a busy loop.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Only frees what a vanished peer held. Failures are detected by heartbeats.
const KEEPALIVE: Duration = Duration::from_secs(20);

/// A report is a few kilobytes, even with many custom resources.
const MAX_MESSAGE: usize = 1 << 20;

/// A stream from a client, before TLS.
pub trait Connection:
    AsyncRead + AsyncWrite + Connected<ConnectInfo = TcpConnectInfo> + Send + Unpin + 'static
{
}

impl<T: AsyncRead + AsyncWrite + Connected<ConnectInfo = TcpConnectInfo> + Send + Unpin + 'static> Connection for T {}

pub(crate) async fn serve(
    incoming: impl Stream<Item = io::Result<impl Connection>>,
    terms: watch::Receiver<Option<Arc<Term>>>,
) -> Error {
    let (authorizer, (reporter, health)) = (Authorizer(terms.clone()), tonic_health::server::health_reporter());
    // Clients are divided between two versions of the protocol.
    let (reflection, older_reflection) = match (reflection().build_v1(), reflection().build_v1alpha()) {
        (Ok(current), Ok(older)) => (current, older),
        (Err(error), _) | (_, Err(error)) => return Error::Serve(error.to_string()),
    };
    let accepted = incoming.filter_map(|connection| async {
        if let Err(error) = &connection {
            tracing::warn!(%error, "cannot accept a connection");
            tokio::time::sleep(ACCEPT_RETRY).await;
        }
        connection.ok()
    });
    let secured = accepted
        .map(|stream| {
            let peer = stream.connect_info().remote_addr.map(tracing::field::display);
            let handshake = timeout(HANDSHAKE_TIMEOUT, authorizer.clone().handshake(stream));
            async move { handshake.await.ok()?.inspect_err(|error| tracing::debug!(peer, %error, "no handshake")).ok() }
        })
        .buffer_unordered(CONCURRENT_HANDSHAKES)
        .filter_map(|stream| future::ready(stream.map(io::Result::Ok)));
    let served = Server::builder()
        .http2_keepalive_interval(Some(KEEPALIVE))
        .add_service(FleetServer::new(authorizer.clone()).max_decoding_message_size(MAX_MESSAGE))
        .add_service(AdminServer::new(authorizer.clone()).max_decoding_message_size(MAX_MESSAGE))
        .add_service(health)
        .add_service(reflection)
        .add_service(older_reflection)
        .serve_with_incoming(secured);
    let served = tokio::select! {
        served = served => served,
        never = report_health(reporter, terms) => match never {},
    };
    Error::Serve(served.map_or_else(|error| root_cause(&error), |()| "the listener closed".into()))
}

fn reflection() -> tonic_reflection::server::Builder<'static> {
    tonic_reflection::server::Builder::configure()
        .register_encoded_file_descriptor_set(v1::DESCRIPTORS)
        .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
}

/// Only a leader takes connections, but they can outlive its term.
async fn report_health(reporter: HealthReporter, mut terms: watch::Receiver<Option<Arc<Term>>>) -> Infallible {
    loop {
        let status =
            if terms.borrow_and_update().is_some() { ServingStatus::Serving } else { ServingStatus::NotServing };
        for service in ["", admin_server::SERVICE_NAME, fleet_server::SERVICE_NAME] {
            reporter.set_service_status(service, status).await;
        }
        if terms.changed().await.is_err() {
            return future::pending().await;
        }
    }
}
