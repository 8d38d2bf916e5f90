//! Streams in memory between coordinators and their clients. The real TLS and gRPC run over them.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use futures::{Stream, StreamExt};
use http::Uri;
use hyper_util::rt::TokioIo;
use shoal_api::Connector;
use tokio::{
    io::{
        AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, ReadBuf, ReadHalf, WriteHalf, duplex, split,
    },
    sync::mpsc,
    time::sleep,
};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::server::{Connected, TcpConnectInfo};

use crate::{
    cluster::Cluster,
    network::{Impairment, Network, Process, Route},
    scenario::millis,
};

/// More than is ever in flight. Keys are random, so the sizes of handshakes must decide nothing.
const BUFFER: usize = 1 << 16;

/// The connections that are made to a coordinator's host.
pub fn listen(network: &Network, process: &Process) -> impl Stream<Item = io::Result<Accepted>> + use<> {
    let (listener, accepted) = mpsc::unbounded_channel();
    network.listeners.lock().insert(process.host.clone(), (process.clone(), listener));
    UnboundedReceiverStream::new(accepted).map(|stream| Ok(Accepted(stream)))
}

pub fn connector(cluster: &Arc<Cluster>, process: &Process) -> Connector {
    let (cluster, process) = (cluster.clone(), process.clone());
    Connector::new(tower::service_fn(move |uri: Uri| {
        std::future::ready(connect(&cluster, &process, uri.host().unwrap_or_default()).map(TokioIo::new))
    }))
}

fn connect(cluster: &Arc<Cluster>, client: &Process, host: &str) -> io::Result<DuplexStream> {
    let is_reachable = |end: &Process| {
        !end.ended.is_cancelled() && !cluster.network.impairments(&end.host).contains(&Impairment::Cut(Route::Grpc))
    };
    let listening = cluster.network.listeners.lock().get(host).cloned();
    let (server, listener) = listening
        .filter(|(server, _)| is_reachable(server) && is_reachable(client))
        .ok_or(io::ErrorKind::ConnectionRefused)?;
    let ((dialled, near), (far, accepted)) = (duplex(BUFFER), duplex(BUFFER));
    listener.send(accepted).map_err(|_| io::ErrorKind::ConnectionRefused)?;

    let (cluster, ends) = (cluster.clone(), [client.clone(), server]);
    tokio::spawn(async move {
        let (network, (from_client, to_client), (from_server, to_server)) = (&cluster.network, split(near), split(far));
        tokio::select! {
            _ = carry(network, &ends, from_client, to_server) => {}
            _ = carry(network, &ends, from_server, to_client) => {}
            () = network.broken(&ends[0], Route::Grpc) => {}
            () = network.broken(&ends[1], Route::Grpc) => {}
        }
    });
    Ok(dialled)
}

async fn carry(
    network: &Network,
    ends: &[Process; 2],
    mut from: ReadHalf<DuplexStream>,
    mut to: WriteHalf<DuplexStream>,
) -> Option<()> {
    let mut bytes = Vec::with_capacity(BUFFER);
    while from.read_buf(&mut bytes).await.ok()? > 0 {
        sleep(millis(&mut shoal_seams::rng(), 1..10)).await;
        for end in ends {
            network.pass(&end.host, Route::Grpc, |_| false).await.ok()?;
        }
        to.write_all(&bytes).await.ok()?;
        bytes.clear();
    }
    None
}

/// A coordinator's end of a stream. Tonic gives a client's certificate only for a stream that passes for TCP.
pub struct Accepted(DuplexStream);

impl Connected for Accepted {
    type ConnectInfo = TcpConnectInfo;

    fn connect_info(&self) -> TcpConnectInfo {
        TcpConnectInfo { local_addr: None, remote_addr: None }
    }
}

impl AsyncRead for Accepted {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buf)
    }
}

impl AsyncWrite for Accepted {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
