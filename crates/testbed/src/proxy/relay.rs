//! Carries requests from a client to the API server, and replies back, doing to each what the faults say.

use std::sync::Arc;

use anyhow::{Result, anyhow, bail};
use bytes::Bytes;
use futures::stream;
use http::header::{CONTENT_TYPE, HOST, RETRY_AFTER};
use http::{Request, Response, Version};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use parking_lot::Mutex;
use rustls::ClientConfig;
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use super::faults::{Faults, OpenWatch};
use super::{Fault, SeenRequest};
use crate::cluster::transport::{Transport, transport};

type Body = UnsyncBoxBody<Bytes, anyhow::Error>;

pub(super) struct Relay {
    pub acceptor: TlsAcceptor,
    pub upstream_url: Mutex<String>,
    /// For clients that show a certificate.
    pub as_identity: ClientConfig,
    /// For those that do not, such as stock's controllers. Their tokens speak for them.
    pub as_nobody: ClientConfig,
    pub faults: Mutex<Faults>,
}

impl Relay {
    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        loop {
            let stream = match listener.accept().await {
                Ok((stream, _)) => stream,
                Err(error) => return tracing::error!("the fault proxy has stopped: {error}"),
            };
            let Some(closed) = self.faults.lock().admit_connection() else { continue };
            let relay = self.clone();
            tokio::spawn(closed.run_until_cancelled_owned(async move {
                if let Err(error) = relay.serve_connection(stream).await {
                    tracing::debug!("a connection to the fault proxy failed: {error:#}");
                }
            }));
        }
    }

    async fn serve_connection(self: Arc<Self>, stream: TcpStream) -> Result<()> {
        stream.set_nodelay(true)?;
        let stream = self.acceptor.accept(stream).await?;
        let has_certificate = stream.get_ref().1.peer_certificates().is_some();
        // One upstream connection for each of the client's, so that the server's limit on streams is not shared.
        let upstream = transport(if has_certificate { &self.as_identity } else { &self.as_nobody }.clone());
        let url: Arc<str> = self.upstream_url.lock().as_str().into();
        let service = service_fn(move |request| {
            let exchange = self.clone().exchange(upstream.clone(), url.clone(), request);
            // A task of its own, so that a request which was held back still goes out after its client has gone.
            async move { tokio::spawn(exchange).await? }
        });
        let mut server = auto::Builder::new(TokioExecutor::new());
        // The API server's own limit. With a higher one, a client's requests would wait behind its watches upstream.
        server.http2().max_concurrent_streams(100);
        server.serve_connection(TokioIo::new(stream), service).await.map_err(|error| anyhow!(error))
    }

    /// An error breaks the request off: HTTP/2 resets the stream, and HTTP/1.1 closes the connection.
    async fn exchange(
        self: Arc<Self>,
        upstream: Transport,
        url: Arc<str>,
        request: Request<Incoming>,
    ) -> Result<Response<Body>> {
        let (mut head, body) = request.into_parts();
        let body = body.collect().await?.to_bytes();
        let seen = SeenRequest::parse(&head);
        let (index, verdict) = {
            let mut faults = self.faults.lock();
            faults.seen.push(seen.clone());
            (faults.seen.len() - 1, faults.judge(&seen))
        };
        match &verdict {
            Some((Fault::Status(code), _)) => return refusal(*code),
            Some((Fault::Delay(delay), _)) => tokio::time::sleep(*delay).await,
            Some((Fault::Hold, lifted)) => lifted.cancelled().await,
            Some((Fault::LoseReply | Fault::Stall, _)) | None => {}
        }

        head.uri = format!("{url}{}", seen.uri).parse()?;
        head.version = Version::HTTP_2;
        head.headers.remove(HOST);
        let mut response = upstream.request(Request::from_parts(head, body.into())).await?;
        *response.version_mut() = seen.version;

        let mut faults = self.faults.lock();
        faults.seen[index].upstream_code = Some(response.status().as_u16());
        let stall = match verdict {
            Some((Fault::LoseReply, _)) => bail!("the reply was lost on purpose"),
            Some((Fault::Stall, lifted)) => Some(lifted),
            _ => None,
        };
        Ok(match seen.verb {
            "watch" => response.map(|events| watch_body(events, faults.open_watch(seen, stall))),
            _ => response.map(|body| body.map_err(Into::into).boxed_unsync()),
        })
    }
}

fn watch_body(events: Incoming, watch: Arc<OpenWatch>) -> Body {
    let frames = stream::try_unfold((events, watch), |(mut events, watch)| async move {
        let next = async {
            let frame = events.frame().await;
            let next_stall = || watch.stalls.lock().pop();
            while let Some(stall) = next_stall() {
                stall.cancelled().await;
            }
            frame
        };
        let Some(frame) = watch.broken.run_until_cancelled(next).await else {
            bail!("the watch was dropped on purpose")
        };
        Ok(frame.transpose()?.map(|frame| (frame, (events, watch))))
    });
    StreamBody::new(frames).boxed_unsync()
}

fn refusal(code: u16) -> Result<Response<Body>> {
    let reason = match code {
        401 => "Unauthorized",
        403 => "Forbidden",
        404 => "NotFound",
        409 => "Conflict",
        410 => "Expired",
        422 => "Invalid",
        429 => "TooManyRequests",
        500 => "InternalError",
        503 => "ServiceUnavailable",
        504 => "Timeout",
        _ => "",
    };
    let status = json!({
        "apiVersion": "v1",
        "kind": "Status",
        "metadata": {},
        "status": "Failure",
        "message": "injected by the fault proxy",
        "reason": reason,
        "code": code,
    });
    let mut response = Response::builder().status(code).header(CONTENT_TYPE, "application/json");
    if code == 429 {
        response = response.header(RETRY_AFTER, "1");
    }
    Ok(response.body(Full::from(status.to_string()).map_err(Into::into).boxed_unsync())?)
}
