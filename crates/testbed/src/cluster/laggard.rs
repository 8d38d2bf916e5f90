//! A second API server, whose caches are behind because etcd's watch events reach it late.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::{Stream, stream};
use http::{Request, Response};
use http_body_util::{BodyExt, Either, StreamBody};
use hyper::body::{Body, Frame, Incoming};
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use super::{Cluster, Shared, start_api_server, transport};
use crate::{Identity, Process, free_address};

/// An API server on a cluster's etcd whose watches lag. It writes to the same audit log, and ends when dropped.
pub struct Laggard {
    url: String,
    process: Arc<Process>,
    relay: AbortOnDropHandle<()>,
}

impl Laggard {
    /// Starts it, and waits until it is ready. See [`Proxy::route_to`](crate::Proxy::route_to).
    pub async fn start(cluster: &Cluster, lag: Duration) -> Result<Self> {
        let Shared { sandbox, assets, servers, options, authority, .. } = &*cluster.0;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let mut own = servers.clone();
        (own.api_server, own.etcd) = (free_address()?, listener.local_addr()?);
        let relay = AbortOnDropHandle::new(tokio::spawn(serve(listener, servers.etcd, lag)));
        let url = format!("https://{}", own.api_server);
        let client = transport::kube_client(&url, authority.client_tls(&Identity::superuser("admin"))?)?;
        let process = start_api_server("kube-apiserver-laggard", sandbox, assets, &own, options, &client).await?;
        Ok(Self { url, process, relay })
    }

    /// Its address.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Parts it from etcd for good. It goes on answering pings, and whatever its caches can.
    pub fn lose_etcd(&self) {
        self.relay.abort();
    }

    /// Its process.
    pub fn process(&self) -> Arc<Process> {
        self.process.clone()
    }
}

/// Relays gRPC to etcd.
async fn serve(listener: TcpListener, etcd: SocketAddr, lag: Duration) {
    let mut connections = JoinSet::new();
    while let Ok((stream, _)) = listener.accept().await {
        stream.set_nodelay(true).ok();
        let upstream = Client::builder(TokioExecutor::new()).http2_only(true).build(transport::tcp());
        let service = service_fn(move |mut request: Request<Incoming>| {
            let upstream = upstream.clone();
            async move {
                let is_watch = request.uri().path().starts_with("/etcdserverpb.Watch/");
                *request.uri_mut() = format!("http://{etcd}{}", request.uri().path()).parse()?;
                let response: Response<Incoming> = upstream.request(request).await?;
                anyhow::Ok(response.map(|body| match is_watch {
                    true => Either::Left(StreamBody::new(delayed(body, lag))),
                    false => Either::Right(body),
                }))
            }
        });
        connections.spawn(http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), service));
    }
}

/// Each frame is late by `lag`, and no more, however many come together.
fn delayed<B>(mut body: B, lag: Duration) -> impl Stream<Item = Result<Frame<B::Data>, B::Error>>
where
    B: Body<Data: Send, Error: Send> + Send + Unpin + 'static,
{
    let (sender, frames) = mpsc::unbounded_channel();
    let reader = AbortOnDropHandle::new(tokio::spawn(async move {
        while let Some(frame) = body.frame().await {
            // A broken body gives its error again each time that it is asked, without waiting.
            let is_last = frame.is_err();
            if sender.send((Instant::now() + lag, frame)).is_err() || is_last {
                return;
            }
        }
    }));
    stream::unfold((frames, reader), |(mut frames, reader)| async move {
        let (due, frame) = frames.recv().await?;
        sleep_until(due).await;
        Some((frame, (frames, reader)))
    })
}

#[cfg(test)]
mod tests {
    use futures::StreamExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_broken_body_is_read_only_up_to_its_first_error() {
        let errors = std::iter::repeat_with(|| Err::<Frame<bytes::Bytes>, _>("reset")).take(100);
        assert_eq!(delayed(StreamBody::new(stream::iter(errors)), Duration::from_secs(1)).count().await, 1);
    }
}
