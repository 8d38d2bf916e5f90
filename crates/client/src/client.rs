//! The handle through which every request leaves.

use std::{net::SocketAddr, sync::Arc};

use bytes::Bytes;
use http::{Method, Response};
use kube::client::Body;
use shoal_kinds::{DecodeError, Kind, ObjectKey, Payload, Wire};
use shoal_sharding::KubeVersion;
use tower::{BoxError, ServiceExt};

use crate::{
    ApiError, ClientOptions, ConnectError, JSON, Reply, Request, RequestMetrics, config,
    login::{Login, Service},
    pool::{Link, Pool, boxed},
    reply,
};

/// A handle on one pool of connections to the API server.
#[derive(Clone)]
pub struct Client {
    pub(crate) service: Service,
    kube: kube::Client,
    server: http::Uri,
    metrics: RequestMetrics,
    /// `None` for a client that was made from a service.
    pub(crate) pool: Option<Arc<Pool>>,
    /// `None` also for one that was made from a dialler.
    login: Option<Arc<Login>>,
}

impl Client {
    /// Reads the kubeconfig. Nothing is dialled until the first request.
    pub async fn connect(options: &ClientOptions) -> Result<Self, ConnectError> {
        Login::new(options.clone(), config::load(options).await?, None).map(Self::logged_in)
    }

    /// A client whose requests go to `service`, with only a path and a query for their address. An error of the service
    /// that is no [`ApiError`] counts as a lost reply.
    pub fn from_service<S, B>(service: S) -> Self
    where
        S: tower::Service<http::Request<Body>, Response = Response<B>> + Clone + Send + Sync + 'static,
        S::Error: Into<BoxError>,
        S::Future: Send,
        B: hyper::body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        Self::new(Service::new(service.map_response(boxed).map_err(Into::into)), None, None)
    }

    /// The same with a pool of connections, each of which is a service that `dial` returns.
    pub fn from_dialler<S, B>(dial: impl Fn() -> S + Send + 'static) -> Self
    where
        S: tower::Service<http::Request<Body>, Response = Response<B>, Error = ApiError>
            + Clone
            + Send
            + Sync
            + 'static,
        S::Future: Send,
        B: hyper::body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let pool = Arc::new(Pool::with_dialler(Box::new(move || Link::new(dial().map_response(boxed)))));
        let sender = pool.clone();
        let service = tower::service_fn(move |request| {
            let pool = sender.clone();
            async move { pool.send(request).await.map_err(BoxError::from) }
        });
        Self::new(Service::new(service), Some(pool), None)
    }

    /// A client with the same credentials, for one of the servers behind the Service `default/kubernetes`.
    pub fn for_server(&self, address: SocketAddr) -> Result<Self, ConnectError> {
        match &self.login {
            Some(login) => login.for_server(address).map(Self::logged_in),
            None => Ok(self.clone()),
        }
    }

    fn logged_in(login: Login) -> Self {
        let login = Arc::new(login);
        let sender = login.clone();
        let service = Service::new(tower::service_fn(move |request| sender.clone().send(request)));
        Self::new(service, Some(login.pool.clone()), Some(login))
    }

    fn new(service: Service, pool: Option<Arc<Pool>>, login: Option<Arc<Login>>) -> Self {
        let config = login.as_ref().map(|login| &login.first);
        Self {
            kube: kube::Client::new(service.clone(), config.map_or("default", |config| &config.default_namespace)),
            server: config.map(|config| config.cluster_url.clone()).unwrap_or_default(),
            metrics: pool.as_ref().map(|pool| pool.metrics.clone()).unwrap_or_default(),
            service,
            pool,
            login,
        }
    }

    /// A client for kube's typed calls, on the same connections. It has no timeouts and no retries.
    pub fn kube(&self) -> kube::Client {
        self.kube.clone()
    }

    /// The API server's address in the kubeconfig.
    pub fn server(&self) -> &http::Uri {
        &self.server
    }

    /// The certificates by which the kubeconfig trusts the server.
    pub fn root_ca_pem(&self) -> Option<String> {
        config::root_ca_pem(&self.login.as_ref()?.first)
    }

    /// The version of Kubernetes that the server emulates, which by default is its own.
    pub async fn version(&self) -> Result<KubeVersion, ApiError> {
        let reply = self.exchange(&Request::new(Method::GET, "/version".to_owned(), JSON)).await?.json()?;
        KubeVersion::of_server(&reply).ok_or_else(|| DecodeError::Framing("/version names no version").into())
    }

    /// The metrics of its requests.
    pub fn metrics(&self) -> &RequestMetrics {
        &self.metrics
    }

    /// Reads one object, if it exists.
    pub async fn fetch(&self, kind: &Kind, wire: Wire, key: &ObjectKey) -> Result<Option<Payload>, ApiError> {
        if !key.fits_in_a_path() {
            return Ok(None);
        }
        match self.exchange(&Request::new(Method::GET, kind.path(&key.namespace, &key.name, ""), wire.accept())).await {
            Err(error) if error.code() == Some(404) => Ok(None),
            reply => reply.map(Some),
        }
    }

    /// Sends a request, and reads the one object in its reply.
    pub async fn exchange(&self, request: &Request) -> Result<Payload, ApiError> {
        self.send(request).await?.object().await
    }

    /// Sends a request, and waits for the reply to begin. An error status is an error.
    pub async fn send(&self, request: &Request) -> Result<Reply, ApiError> {
        self.transmit(request).await?.successful().await
    }

    /// Like [`Client::send`], but any status will do.
    pub async fn transmit(&self, request: &Request) -> Result<Reply, ApiError> {
        let sent = self.service.clone().oneshot(request.to_http()?);
        let Ok(response) = tokio::time::timeout(request.timeout, sent).await else {
            let error = reply::timed_out(request.timeout);
            self.pool.iter().for_each(|pool| pool.report(Err(&error)));
            return Err(error);
        };
        let response = response.map_err(|error| match error.downcast::<ApiError>() {
            Ok(error) => *error,
            // Whatever else fails in a login does so before the request leaves.
            Err(error) if self.login.is_some() => ApiError::Unsendable(format!("no credentials: {error}")),
            Err(error) => ApiError::NoReply(error.to_string()),
        })?;
        Ok(Reply::new(response, request.timeout))
    }
}
