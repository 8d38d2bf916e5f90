//! Sends requests with the kubeconfig's credentials, and takes up new ones when the server turns those down.
//!
//! kube itself reloads only token files. A certificate that `kubeadm certs renew` replaces is in the kubeconfig.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use http::{HeaderValue, Request, Response, StatusCode, header::USER_AGENT};
use kube::{
    Config,
    client::{Body, ConfigExt},
    config::AuthInfo,
};
use parking_lot::Mutex;
use tokio::time::Instant;
use tower::{BoxError, ServiceBuilder, ServiceExt, util::BoxCloneSyncService};

use crate::{
    ClientOptions, ConnectError, config,
    pool::{Pool, ReplyBody},
};

/// Every request fails once a certificate has expired, and one look at the disk serves them all.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) type Service = BoxCloneSyncService<Request<Body>, Response<ReplyBody>, BoxError>;

pub(crate) struct Login {
    options: ClientOptions,
    /// The kubeconfig as it was first read.
    pub first: Config,
    /// The one API server to call, in place of the kubeconfig's.
    address: Option<SocketAddr>,
    pub pool: Arc<Pool>,
    session: Mutex<Session>,
}

struct Session {
    service: Service,
    credentials: Credentials,
    next_look: Instant,
}

/// All that logs a client in. It is only compared.
#[derive(PartialEq)]
struct Credentials {
    user: Option<String>,
    files: [Option<Vec<u8>>; 2],
}

impl Credentials {
    fn of(user: &AuthInfo) -> Self {
        let files = [&user.client_certificate, &user.client_key].map(|path| std::fs::read(path.as_ref()?).ok());
        Self { user: serde_json::to_string(user).ok(), files }
    }
}

impl Login {
    pub fn new(options: ClientOptions, first: Config, address: Option<SocketAddr>) -> Result<Self, ConnectError> {
        let (credentials, config) = (Credentials::of(&first.auth_info), aimed(&first, address)?);
        let pool = Arc::new(Pool::new(&config)?);
        let service = service(&options, &config, &pool)?;
        let session = Mutex::new(Session { service, credentials, next_look: Instant::now() });
        Ok(Self { options, first, address, pool, session })
    }

    /// The same, for one of the servers behind the Service `default/kubernetes`.
    pub fn for_server(&self, address: SocketAddr) -> Result<Self, ConnectError> {
        Self::new(self.options.clone(), self.first.clone(), Some(address))
    }

    /// The request that meets stale credentials still fails. Its retry has the new ones.
    pub async fn send(self: Arc<Self>, request: Request<Body>) -> Result<Response<ReplyBody>, BoxError> {
        let service = self.session.lock().service.clone();
        let reply = service.oneshot(request).await;
        // Boxed, so that it does not add to the size of every request.
        if reply.as_ref().is_ok_and(|response| response.status() == StatusCode::UNAUTHORIZED)
            && self.is_time_to_look()
            && let Err(error) = Box::pin(self.renew()).await
        {
            tracing::warn!(%error, "cannot look for new credentials");
        }
        reply
    }

    fn is_time_to_look(&self) -> bool {
        let (mut session, now) = (self.session.lock(), Instant::now());
        let is_time = session.next_look <= now;
        if is_time {
            session.next_look = now + LOOK_INTERVAL;
        }
        is_time
    }

    async fn renew(&self) -> Result<(), ConnectError> {
        let latest = config::load(&self.options).await?;
        let credentials = Credentials::of(&latest.auth_info);
        // A kubeconfig that has been switched to another cluster has that one's secrets.
        let is_foreign = latest.cluster_url != self.first.cluster_url || latest.root_cert != self.first.root_cert;
        // One that is being edited may have no user. The server never answers that with 401, so it would be for good.
        let is_anonymous = credentials == Credentials::of(&AuthInfo::default());
        if is_foreign || is_anonymous || credentials == self.session.lock().credentials {
            return Ok(());
        }
        let config = aimed(&latest, self.address)?;
        let service = service(&self.options, &config, &self.pool)?;
        self.pool.redial(&config)?;
        let mut session = self.session.lock();
        (session.service, session.credentials) = (service, credentials);
        tracing::info!("using the kubeconfig's new credentials");
        Ok(())
    }
}

fn aimed(config: &Config, address: Option<SocketAddr>) -> Result<Config, ConnectError> {
    address.map_or_else(|| Ok(config.clone()), |address| config::for_server(config, address))
}

fn service(options: &ClientOptions, config: &Config, pool: &Arc<Pool>) -> Result<Service, ConnectError> {
    let user_agent = HeaderValue::from_str(&options.user_agent).unwrap_or(HeaderValue::from_static("shoal"));
    let pool = pool.clone();
    let transport = tower::service_fn(move |mut request: Request<Body>| {
        request.headers_mut().insert(USER_AGENT, user_agent.clone());
        let pool = pool.clone();
        async move { pool.send(request).await.map_err(BoxError::from) }
    });
    Ok(Service::new(
        ServiceBuilder::new()
            .layer(config.base_uri_layer())
            .option_layer(config.auth_layer().map_err(|error| ConnectError::credentials(&error))?)
            .layer(config.extra_headers_layer().map_err(|error| ConnectError::credentials(&error))?)
            .service(transport),
    ))
}
