//! Carries a process's requests to the API server and its replies back, late or not at all.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{FutureExt, StreamExt, stream};
use http::{Method, StatusCode, header::CONTENT_TYPE};
use http_body_util::{BodyExt, BodyStream, Full, StreamBody, combinators::UnsyncBoxBody};
use kube::client::Body;
use serde_json::json;
use shoal_runtime::{ApiError, Client};
use shoal_seams::Instant;
use tokio::time::sleep;
use tower::ServiceExt;

use crate::{
    cluster::{Cluster, FLEET_USER},
    network::{Broken, Impairment, Process, Route},
    request::{Request, Verb},
    scenario::millis,
    trace::Landmark,
};

type Response = http::Response<UnsyncBoxBody<Bytes, ApiError>>;

/// After this long, an API server gives up on a request that waits for etcd.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

impl From<Broken> for ApiError {
    fn from(_: Broken) -> Self {
        Self::NoReply("the connection broke".into())
    }
}

pub fn client(cluster: &Arc<Cluster>, process: &Process, route: Route) -> Client {
    let (cluster, process) = (cluster.clone(), process.clone());
    Client::from_dialler(move || {
        let transport =
            Transport { cluster: cluster.clone(), process: process.clone(), route, dialled: Instant::now() };
        tower::service_fn(move |message| transport.clone().send(message))
    })
}

/// One connection.
#[derive(Clone)]
struct Transport {
    cluster: Arc<Cluster>,
    process: Process,
    route: Route,
    dialled: Instant,
}

impl Transport {
    async fn send(self, message: http::Request<Body>) -> Result<Response, ApiError> {
        let Self { cluster, process, route, .. } = &self;
        if process.ended.is_cancelled() || cluster.network.impairments(&process.host).contains(&Impairment::Cut(*route))
        {
            return Err(ApiError::Unreachable("connection refused".into()));
        }
        let request = Arc::new(Request::new(process, &message));
        if cluster.hazards.kill(&request) {
            return Err(Broken.into());
        }
        cluster.sent(&request);
        let delivery = self.clone().deliver(request.clone(), message);
        // A write that has left arrives, whether or not its sender still waits.
        let response = match request.verb {
            Verb::Write => tokio::spawn(delivery).await.map_err(|_| Broken)??,
            _ => delivery.await?,
        };

        sleep(self.latency() + self.extra_latency(&request)).await;
        cluster.network.pass(&process.host, *route, |_| false).await?;
        let may_be_lost = cluster.network.impairments(&process.host).contains(&Impairment::LostReplies);
        if request.verb == Verb::Write && may_be_lost && shoal_seams::rng().bool() {
            return Err(Broken.into());
        }
        cluster.checker.lock().answered(&request, response.status());
        Ok(response)
    }

    async fn deliver(self, request: Arc<Request>, message: http::Request<Body>) -> Result<Response, Broken> {
        let (cluster, is_write) = (self.cluster.clone(), request.verb == Verb::Write);
        sleep(self.latency() + if is_write { self.extra_latency(&request) } else { Duration::ZERO }).await;
        let holds = |it| match it {
            Impairment::HeldWrites => is_write && self.route == Route::Controllers,
            Impairment::FleetObjectsHang(resource) => self.is_fleets_own(&request, resource),
            Impairment::HeldLists(resource) => {
                request.verb == Verb::List && request.resource == resource && request.namespace.is_none()
            }
            Impairment::SlowLists(resource) => request.verb == Verb::List && request.resource == resource,
            _ => false,
        };
        cluster.network.pass(&self.process.host, self.route, holds).await?;
        let response = match self.refusal(&request) {
            // Its watches open, and have nothing to send.
            None if self.is_stranded() && request.verb != Verb::Watch => {
                sleep(REQUEST_TIMEOUT).await;
                refuse(504)
            }
            Some(code) => refuse(code),
            None => {
                cluster.arrives(&request);
                let Ok(response) = cluster.server.as_user(FLEET_USER).oneshot(message).await;
                if response.status() == StatusCode::FORBIDDEN && !self.has_other_cause_for_403(&request) {
                    cluster.trace.lock().landmarks.insert(Landmark::FencedWrite);
                }
                response.map(|body| match request.verb {
                    Verb::Watch => self.relay(request.clone(), body),
                    _ => body.map_err(|never| match never {}).boxed_unsync(),
                })
            }
        };
        cluster.trace.lock().answered(&request, response.status());
        Ok(response)
    }

    fn refusal(&self, request: &Request) -> Option<u16> {
        self.cluster.network.impairments(&self.process.host).into_iter().find_map(|impairment| match impairment {
            Impairment::Errors(code) if shoal_seams::rng().bool() => Some(code),
            Impairment::FailingLists(resource) if request.verb == Verb::List && request.resource == resource => {
                Some(503)
            }
            Impairment::FleetObjectsFail(resource) if self.is_fleets_own(request, resource) => Some(500),
            Impairment::FleetWritesFail(resource) if self.is_fleets_own(request, resource) => {
                (request.verb == Verb::Write).then_some(500)
            }
            Impairment::UrlLimit(limit) if request.asks_for("metadata.namespace") => {
                (request.uri.to_string().len() > limit).then_some(414)
            }
            _ => None,
        })
    }

    fn is_stranded(&self) -> bool {
        self.cluster.network.is_stranded(&self.process.host, self.dialled)
    }

    /// Whether something besides the fence's verdict on an epoch can forbid it: a namespace that is going, or the
    /// fence's own probe.
    fn has_other_cause_for_403(&self, request: &Request) -> bool {
        let namespace = request.namespace.as_ref().and_then(|name| self.cluster.server.get("namespaces", "", name));
        !request.impersonates || (request.method == Method::POST && namespace.is_none_or(|it| it.is_terminating()))
    }

    fn is_fleets_own(&self, request: &Request, resource: &str) -> bool {
        self.route == Route::Membership && request.resource == resource
    }

    /// Passes on a watch's events. Those that the server has ready together arrive together.
    fn relay(self, request: Arc<Request>, body: shoal_apiserver::Body) -> UnsyncBoxBody<Bytes, ApiError> {
        let frames = stream::try_unfold((self, request, BodyStream::new(body)), async |(this, request, mut frames)| {
            let network = &this.cluster.network;
            let frame = match frames.next().now_or_never() {
                Some(frame) => frame,
                None => tokio::select! {
                    frame = frames.next() => sleep(this.latency()).map(|()| frame).await,
                    () = network.broken(&this.process, this.route) => return Err(Broken.into()),
                },
            };
            if this.is_stranded() {
                network.broken(&this.process, this.route).await;
                return Err(Broken.into());
            }
            let holds = |it| matches!(it, Impairment::StalledWatches(resource) if resource == request.resource);
            network.pass(&this.process.host, this.route, holds).await?;
            Ok(frame.map(|Ok(frame)| (frame, (this, request, frames))))
        });
        StreamBody::new(frames).boxed_unsync()
    }

    /// One way. A few messages are overtaken by many.
    fn latency(&self) -> Duration {
        let rng = &mut shoal_seams::rng();
        let range = if rng.u8(..50) == 0 && self.cluster.scenario.timed_event.is_none() { 10..150 } else { 1..5 };
        millis(rng, range)
    }

    fn extra_latency(&self, request: &Request) -> Duration {
        let (scenario, rng) = (&self.cluster.scenario, &mut shoal_seams::rng());
        match request.verb {
            Verb::List if scenario.slow_lists && (request.resource == "pods" || rng.u8(..8) == 0) => {
                millis(rng, 0..1500)
            }
            Verb::Write if scenario.slow_writes && self.route == Route::Controllers => millis(rng, 0..150),
            _ => Duration::ZERO,
        }
    }
}

fn refuse(code: u16) -> Response {
    let status =
        json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code, "message": "injected"});
    let body = Full::from(status.to_string()).map_err(|never| match never {}).boxed_unsync();
    let response = http::Response::builder().status(StatusCode::from_u16(code).expect("faults use real codes"));
    response.header(CONTENT_TYPE, "application/json").body(body).expect("the header is a constant")
}
