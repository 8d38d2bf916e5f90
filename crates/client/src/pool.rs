//! The connections to the API server: HTTP/2 where the server offers it, HTTP/1.1 where it does not.

use std::{
    fmt::Display,
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytes::Bytes;
use futures::StreamExt;
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, BodyStream, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::{Body as _, Frame};
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use kube::client::{Body, ConfigExt};
use parking_lot::Mutex;
use shoal_seams::Instant;
use shoal_telemetry::{Health, root_cause, traces::Span};
use tokio_util::sync::CancellationToken;
use tower::{BoxError, ServiceExt, util::BoxCloneSyncService};

use crate::{ApiError, ConnectError, RequestMetrics};

/// The API server allows 100 streams on a connection, and hyper queues the rest. With a watch on every kind they
/// could wait for ever, so a full connection gets a sibling.
const STREAMS_PER_LANE: usize = 90;

/// Well within the 10 s for which a worker may write, so that a dead address costs one attempt and not the grant.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// A connection that has been quiet for this long is pinged, and one that takes as long to answer is closed.
const PING_INTERVAL: Duration = Duration::from_secs(10);

/// The connection's window exceeds all its streams' windows together, so that unread watches cannot block replies.
const STREAM_WINDOW: u32 = 1 << 20;
const CONNECTION_WINDOW: u32 = 128 << 20;

/// The `/readyz` check that says whether the last request got an answer.
const REACHABLE: &str = "api-server";

const TURNED_DOWN: &str = "it does not accept the credentials; renew those in the kubeconfig";

pub(crate) type ReplyBody = UnsyncBoxBody<Bytes, BoxError>;

/// What carries the requests of one connection.
pub(crate) type Link = BoxCloneSyncService<Request<Body>, Response<ReplyBody>, ApiError>;

type Dialler = Box<dyn Fn() -> Link + Send>;

pub(crate) struct Pool {
    lanes: Mutex<Lanes>,
    pub(crate) metrics: RequestMetrics,
    health: OnceLock<Health>,
}

/// One HTTP/2 connection. Each open stream holds a clone, so the reference count is the number of streams. A request
/// that has one among its extensions is sent on it.
pub(crate) type Lane = Arc<Connection>;

pub(crate) struct Connection {
    link: Link,
    /// When its server last showed that it reaches etcd. Lists and watches show nothing, as they come from a cache.
    pub(crate) proven_at: Mutex<Instant>,
    /// Ends its watches, and the requests that have no reply yet.
    retired: CancellationToken,
}

struct Lanes {
    dialler: Dialler,
    open: Vec<Lane>,
}

impl Lanes {
    fn new(config: &kube::Config) -> Result<Self, ConnectError> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        tcp.set_keepalive(Some(PING_INTERVAL));

        let tls = config.rustls_client_config().map_err(|error| ConnectError::credentials(&error))?;
        let mut https = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
        if let Some(name) = config.tls_server_name.clone() {
            let name = name.try_into().map_err(|error| ConnectError::credentials(&error))?;
            https = https.with_server_name_resolver(FixedServerNameResolver::new(name));
        }
        let connector = https.enable_all_versions().wrap_connector(tcp);
        let dialler = move || {
            let client = legacy::Client::builder(TokioExecutor::new())
                .timer(TokioTimer::new())
                .pool_timer(TokioTimer::new())
                .http2_initial_stream_window_size(STREAM_WINDOW)
                .http2_initial_connection_window_size(CONNECTION_WINDOW)
                .http2_keep_alive_interval(PING_INTERVAL)
                .http2_keep_alive_timeout(PING_INTERVAL)
                .build::<_, Body>(connector.clone());
            Link::new(client.map_response(boxed).map_err(|error| classify(&error)))
        };
        Ok(Self { dialler: Box::new(dialler), open: Vec::new() })
    }

    /// It connects with its first request.
    fn dial(&self) -> Lane {
        let link = (self.dialler)();
        Arc::new(Connection { link, proven_at: Mutex::new(Instant::now()), retired: CancellationToken::new() })
    }
}

impl Pool {
    pub(crate) fn new(config: &kube::Config) -> Result<Self, ConnectError> {
        Ok(Self {
            lanes: Mutex::new(Lanes::new(config)?),
            metrics: RequestMetrics {
                host: config.cluster_url.authority().map_or("", |authority| authority.as_str()).into(),
            },
            health: OnceLock::new(),
        })
    }

    /// A pool whose connections come from `dialler`.
    pub(crate) fn with_dialler(dialler: Dialler) -> Self {
        let lanes = Mutex::new(Lanes { dialler, open: Vec::new() });
        Self { lanes, metrics: RequestMetrics::default(), health: OnceLock::new() }
    }

    /// Sends later requests on new connections, made with `config`. Those under way keep theirs.
    pub(crate) fn redial(&self, config: &kube::Config) -> Result<(), ConnectError> {
        *self.lanes.lock() = Lanes::new(config)?;
        Ok(())
    }

    pub(crate) fn open_lanes(&self) -> Vec<Lane> {
        self.lanes.lock().open.clone()
    }

    /// A new lane, which gets only the requests that name it.
    pub(crate) fn spare_lane(&self) -> Lane {
        self.lanes.lock().dial()
    }

    /// Puts `new` in the place of `old`, and ends what waits on that.
    pub(crate) fn replace(&self, old: &Lane, new: Lane) {
        if let Some(place) = self.lanes.lock().open.iter_mut().find(|lane| Arc::ptr_eq(lane, old)) {
            *place = new;
        }
        old.retired.cancel();
    }

    /// From now on, tells `health` whether the server answers.
    pub(crate) fn report_to(&self, health: &Health) {
        self.health.get_or_init(|| health.clone());
    }

    pub(crate) async fn send(&self, mut request: Request<Body>) -> Result<Response<ReplyBody>, ApiError> {
        let lane = request.extensions_mut().remove::<Lane>().unwrap_or_else(|| self.lane());
        let method = request.method().clone();
        let needs_etcd = method != Method::GET || request.uri().path().contains("/leases/");
        // As in stock, a watch is counted and not timed.
        let is_watch = request.uri().query().is_some_and(|query| query.split('&').any(|pair| pair == "watch=true"));
        let mut exchange = (!is_watch).then(|| self.metrics.start(&method, request.body().size_hint().lower()));
        let span = Span::request(&mut request);
        let mut attempt = Attempt { metrics: &self.metrics, method, code: None, span };
        let reply = match lane.retired.run_until_cancelled(lane.link.clone().oneshot(request)).await {
            Some(reply) => reply,
            None => Err(ApiError::NoReply("its connection was given up for one that works".into())),
        };
        if needs_etcd && reply.as_ref().is_ok_and(|reply| reply.status().is_success()) {
            *lane.proven_at.lock() = Instant::now();
        }

        let (status, mut span) = (reply.as_ref().map(Response::status), attempt.span.take());
        attempt.code = status.ok().map(u16::from);
        match status {
            Ok(StatusCode::UNAUTHORIZED) => self.report(Err(&TURNED_DOWN)),
            status => self.report(status.map(drop)),
        }
        span.iter_mut().for_each(|span| conclude(span, status));

        Ok(reply?.map(|body| {
            let retired = is_watch.then(|| lane.retired.clone().cancelled_owned());
            // The lane is taken, and the request lasts, for as long as the body is held.
            let receive = move |frame: Frame<Bytes>| {
                let _ = (&lane, &span);
                exchange.iter_mut().for_each(|exchange| exchange.receive(frame.data_ref().map_or(0, Bytes::len)));
                frame
            };
            let body = body.map_frame(receive);
            match retired {
                Some(retired) => StreamBody::new(BodyStream::new(body).take_until(retired)).boxed_unsync(),
                None => body.boxed_unsync(),
            }
        }))
    }

    pub(crate) fn report(&self, outcome: Result<(), &impl Display>) {
        if let Some(health) = self.health.get() {
            health.set(REACHABLE, outcome.map_err(ToString::to_string));
        }
    }

    fn lane(&self) -> Lane {
        let mut lanes = self.lanes.lock();
        if let Some(lane) = lanes.open.iter().find(|lane| Arc::strong_count(lane) <= STREAMS_PER_LANE) {
            return lane.clone();
        }
        let lane = lanes.dial();
        lanes.open.push_mut(lane).clone()
    }
}

/// Counts a request when it is dropped, so that one that is given up, as on a timeout, counts too.
struct Attempt<'a> {
    metrics: &'a RequestMetrics,
    method: Method,
    code: Option<u16>,
    /// Until there is a reply or an error.
    span: Option<Span>,
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        self.metrics.answered(&self.method, self.code);
        self.span.iter_mut().for_each(|span| span.fail("it was given up"));
    }
}

pub(crate) fn boxed<B>(reply: Response<B>) -> Response<ReplyBody>
where
    B: hyper::body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    reply.map(|body| body.map_err(Into::into).boxed_unsync())
}

fn conclude(span: &mut Span, status: Result<StatusCode, &ApiError>) {
    match status {
        Ok(status) => {
            span.set("http.response.status_code", i64::from(status.as_u16()));
            if status.is_client_error() || status.is_server_error() {
                span.fail(status);
            }
        }
        Err(error) => span.fail(error),
    }
}

fn classify(error: &legacy::Error) -> ApiError {
    let cause = root_cause(error);
    if cause.is::<rustls::Error>() {
        ApiError::Untrusted(cause.to_string())
    } else if error.is_connect() {
        ApiError::Unreachable(cause.to_string())
    } else {
        ApiError::NoReply(cause.to_string())
    }
}
