//! The [`kube::Client`] that an operator is given. Within a reconcile, its writes belong to that reconcile's shard.

use std::sync::Arc;

use http::{HeaderMap, HeaderValue, Method, Request, Response};
use http_body_util::BodyExt;
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use kube::{
    api::PostParams,
    client::{Body, retry::RetryPolicy},
};
use shoal_runtime::{Permission, Relay};
use shoal_sharding::FleetName;
use tokio::runtime::Handle;
use tower::{BoxError, retry::Retry};

tokio::task_local! {
    /// The way out of the reconcile that this task runs, and the engine's runtime.
    pub(crate) static RELAY: (Arc<Relay>, Handle);
}

/// Only a request that impersonates can carry an epoch, so a worker impersonates itself.
pub(crate) struct Identity {
    headers: HeaderMap,
    pub permissions: Vec<Permission>,
}

impl Identity {
    pub async fn ask(client: kube::Client, fleet: &FleetName) -> Result<Self, BoxError> {
        let review = kube::Api::all(client).create(&PostParams::default(), &SelfSubjectReview::default()).await?;
        let user = review.status.and_then(|status| status.user_info).unwrap_or_default();
        let name = user.username.ok_or("the API server names no user")?;
        let right = |resource: &str| Permission::new("impersonate", "", resource);
        let extra = format!("userextras/{}", fleet.epoch_key());
        let mut permissions = vec![Permission::new("impersonate", "authentication.k8s.io", &extra)];
        let mut headers = HeaderMap::new();
        headers.insert("impersonate-user", HeaderValue::try_from(&name)?);
        // The server adds a ServiceAccount's groups, and everybody's, by itself.
        if let Some((namespace, account)) =
            name.strip_prefix("system:serviceaccount:").and_then(|it| it.split_once(':'))
        {
            permissions.push(right("serviceaccounts").in_namespace(namespace).named(account));
        } else {
            permissions.push(right("users").named(name.as_str()));
            for group in user.groups.iter().flatten().filter(|group| *group != "system:authenticated") {
                headers.append("impersonate-group", HeaderValue::try_from(group)?);
                permissions.push(right("groups").named(group.as_str()));
            }
        }
        Ok(Self { headers, permissions })
    }

    /// A client that sends a reconcile's writes through its relay, and everything else through `plain`.
    pub fn client(&self, plain: kube::Client) -> kube::Client {
        let (headers, namespace) = (Arc::new(self.headers.clone()), plain.default_namespace().to_owned());
        // kube calls this on a task of its own, but it is the caller that polls the future.
        let service = tower::service_fn(move |request| send(request, plain.clone(), headers.clone()));
        kube::Client::new(Retry::new(RetryPolicy::server_retry(), service), namespace)
    }
}

async fn send(
    request: Request<Body>,
    plain: kube::Client,
    identity: Arc<HeaderMap>,
) -> Result<Response<Body>, BoxError> {
    let Some((relay, engine)) = RELAY.try_with(Clone::clone).ok().filter(|_| request.method() != Method::GET) else {
        return Ok(plain.send(request).await?);
    };
    let (mut head, body) = request.into_parts();
    head.headers.extend(HeaderMap::clone(&identity));
    let request = Request::from_parts(head, body.collect().await?.to_bytes());
    // It runs to its end even if the reconcile is dropped, so that a handoff learns what became of it.
    Ok(engine.spawn(async move { relay.send(request).await }).await??.map(Body::from))
}
