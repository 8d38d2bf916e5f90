//! Finding the leading coordinator through its Lease, and connecting with a certificate from a Secret.
//!
//! Both are read afresh for each connection, so neither a new leader nor new certificates need any notice. A worker
//! that cannot read its Secret goes on with the certificate that it has.

use std::{fmt, io, time::Duration};

use hyper_util::rt::TokioIo;
use k8s_openapi::{ByteString, api::core::v1::Secret};
use parking_lot::Mutex;
use serde_json::{Value, json};
use shoal_sharding::FleetName;
use shoal_telemetry::root_cause;
use tokio::io::DuplexStream;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};
use tower::util::BoxCloneSyncService;

use super::{ClusterError, Directory};

/// The name in every coordinator's certificate, whatever its address. Each fleet has its own CA.
pub const SERVER_NAME: &str = "coordinator.shoal.invalid";

/// Ample for a handshake within a cluster, and leaves an admin command time to explain itself within 5 s.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// A leader that is frozen, and has no successor, is noticed in twice this.
const KEEPALIVE: Duration = Duration::from_secs(3);

/// A worker that has a certificate waits this part of a call's time for a newer one.
const REREADS_PER_TIMEOUT: u32 = 5;

/// Opens streams to coordinators in place of TCP, as a simulation does.
pub type Connector = BoxCloneSyncService<http::Uri, TokioIo<DuplexStream>, io::Error>;

/// Who a client certificate is for. The right to read its Secret is the right to act as that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Audience {
    /// May join the fleet.
    Worker,
    /// May inspect and change the fleet.
    Admin,
    /// May inspect the fleet.
    Viewer,
}

impl Audience {
    /// All of them.
    pub const ALL: [Self; 3] = [Self::Worker, Self::Admin, Self::Viewer];

    /// The certificate's common name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Worker => "worker",
            Self::Admin => "admin",
            Self::Viewer => "viewer",
        }
    }

    /// The Secret that holds the certificate.
    pub fn secret_name(self, fleet: &FleetName) -> String {
        fleet.object_name(&format!("{}-tls", self.name()))
    }
}

/// A certificate, its key and its CA, in PEM. It has no `Debug`, so that the key cannot reach a log.
#[derive(Clone, PartialEq, Eq)]
pub struct Credentials {
    /// The CA's certificate.
    pub ca: String,
    /// The certificate.
    pub certificate: String,
    /// Its private key.
    pub key: String,
}

impl Credentials {
    /// What a Secret holds, if it has every part.
    pub fn from_secret(secret: &Secret) -> Option<Self> {
        let part = |key: &str| String::from_utf8(secret.data.as_ref()?.get(key)?.0.clone()).ok();
        Some(Self { ca: part("ca.crt")?, certificate: part("tls.crt")?, key: part("tls.key")? })
    }

    /// The content of a Secret that holds these.
    pub fn to_secret(&self) -> Value {
        let bytes = |text: &str| ByteString(text.into());
        json!({"data": {"ca.crt": bytes(&self.ca), "tls.crt": bytes(&self.certificate), "tls.key": bytes(&self.key)}})
    }
}

/// What the worker of this process has besides its Secret.
#[derive(Default)]
pub(super) struct SpareCredentials {
    last_read: Mutex<Option<Credentials>>,
    /// The last handshake failed on a certificate, so the Secret is worth waiting for.
    is_outdated: Mutex<bool>,
    /// From the coordinator of this process, for calling that one.
    lent: Mutex<Option<(LeaderAddress, Credentials)>>,
}

/// The holder of the coordinator Lease, which is written `NAME@HOST:PORT`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LeaderAddress {
    /// The coordinator's name.
    pub name: String,
    /// Where it serves gRPC.
    pub address: String,
}

impl fmt::Display for LeaderAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.name, self.address)
    }
}

impl LeaderAddress {
    /// How to speak to it over mutual TLS, by whatever way its port is reached.
    pub fn endpoint(&self, credentials: &Credentials) -> Result<Endpoint, tonic::transport::Error> {
        let tls = ClientTlsConfig::new()
            .domain_name(SERVER_NAME)
            .ca_certificate(Certificate::from_pem(&credentials.ca))
            .identity(Identity::from_pem(&credentials.certificate, &credentials.key));
        let endpoint = Endpoint::from_shared(format!("https://{}", self.address))?.tls_config(tls)?;
        Ok(endpoint.http2_keep_alive_interval(KEEPALIVE).keep_alive_timeout(KEEPALIVE))
    }

    /// Connects to its address.
    pub async fn connect(&self, credentials: &Credentials) -> Result<Channel, DialError> {
        self.connect_by(None, credentials).await
    }

    async fn connect_by(&self, connector: Option<Connector>, credentials: &Credentials) -> Result<Channel, DialError> {
        let connect = async {
            match connector {
                Some(connector) => self.endpoint(credentials)?.connect_with_connector(connector).await,
                None => self.endpoint(credentials)?.connect().await,
            }
        };
        let cause = match tokio::time::timeout(CONNECT_TIMEOUT, connect).await {
            Ok(Ok(channel)) => return Ok(channel),
            Ok(Err(error)) => match root_cause(&error) {
                cause if matches!(cause.downcast_ref(), Some(rustls::Error::InvalidCertificate(_))) => {
                    return Err(DialError::Untrusted { leader: self.clone(), cause: cause.to_string() });
                }
                cause => cause.to_string(),
            },
            Err(_) => format!("no answer within {CONNECT_TIMEOUT:?}"),
        };
        Err(DialError::Unreachable { leader: self.clone(), cause })
    }
}

/// There is no connection to the leader.
#[derive(Debug, thiserror::Error)]
pub enum DialError {
    /// The Lease or the Secret could not be read.
    #[error(transparent)]
    Cluster(#[from] ClusterError),
    /// Nobody holds the Lease.
    #[error(
        "no coordinator leads fleet {fleet} in namespace {namespace}: start one with `shoal coordinator`, or check \
         --fleet and --namespace"
    )]
    NoLeader {
        /// The fleet's name.
        fleet: FleetName,
        /// Its namespace.
        namespace: String,
    },
    /// The certificate is not there.
    #[error(
        "Secret {0} is missing or incomplete: the leading coordinator writes it within 30 s, or logs why it cannot"
    )]
    NoCredentials(String),
    /// The leader's certificate is not from the caller's CA, or is not valid now.
    #[error(
        "cannot trust coordinator {:?} at {:?} ({cause}): the fleet's certificates are being replaced, a clock is \
         wrong, or another fleet has that address",
        leader.name,
        leader.address
    )]
    Untrusted {
        /// Who holds the Lease.
        leader: LeaderAddress,
        /// What is wrong with its certificate.
        cause: String,
    },
    /// The leader did not answer, or the handshake failed for another reason.
    #[error(
        "cannot reach coordinator {:?} at {:?} ({cause}): check that it is running, and its --advertise-address",
        leader.name,
        leader.address
    )]
    Unreachable {
        /// Who holds the Lease.
        leader: LeaderAddress,
        /// What went wrong.
        cause: String,
    },
}

impl Directory {
    /// Who holds the coordinator Lease.
    pub async fn leader(&self) -> Result<LeaderAddress, DialError> {
        let lease = self.coordinator_lease().read().await?;
        let holder = lease.as_ref().and_then(|lease| lease.record.holder.rsplit_once('@'));
        let nobody = || DialError::NoLeader { fleet: self.fleet().clone(), namespace: self.namespace().into() };
        holder.map(|(name, address)| LeaderAddress { name: name.into(), address: address.into() }).ok_or_else(nobody)
    }

    /// The certificate for `audience`.
    pub async fn credentials(&self, audience: Audience) -> Result<Credentials, DialError> {
        let name = audience.secret_name(self.fleet());
        let credentials = self.read::<Secret>(&name).await?.as_ref().and_then(Credentials::from_secret);
        credentials.ok_or_else(|| DialError::NoCredentials(format!("{}/{name}", self.namespace())))
    }

    /// Lets a worker in the process of the coordinator `own` call that one, whatever becomes of the Secrets.
    pub fn lend_credentials(&self, own: LeaderAddress, worker: Credentials) {
        *self.spare_credentials.lent.lock() = Some((own, worker));
    }

    /// Connects to the leading coordinator as `audience`.
    pub async fn dial(&self, audience: Audience) -> Result<Channel, DialError> {
        self.dial_leader(&self.leader().await?, audience).await
    }

    /// The same, for a leader that has been looked up.
    pub async fn dial_leader(&self, leader: &LeaderAddress, audience: Audience) -> Result<Channel, DialError> {
        let credentials = match audience {
            Audience::Worker => self.worker_credentials(leader).await?,
            Audience::Admin | Audience::Viewer => self.credentials(audience).await?,
        };
        let channel = leader.connect_by(self.connector.clone(), &credentials).await;
        *self.spare_credentials.is_outdated.lock() = matches!(channel, Err(DialError::Untrusted { .. }));
        channel
    }

    async fn worker_credentials(&self, leader: &LeaderAddress) -> Result<Credentials, DialError> {
        let SpareCredentials { last_read, is_outdated, lent } = &*self.spare_credentials;
        if let Some((_, lent)) = lent.lock().clone().filter(|(lender, _)| lender == leader) {
            return Ok(lent);
        }
        let (known, read) = (last_read.lock().clone(), self.credentials(Audience::Worker));
        let patience = if *is_outdated.lock() { self.timeout } else { self.timeout / REREADS_PER_TIMEOUT };
        let credentials = match known {
            Some(known) => match tokio::time::timeout(patience, read).await {
                Ok(Ok(credentials)) => credentials,
                Ok(Err(_)) | Err(_) => known,
            },
            None => read.await?,
        };
        Ok(last_read.lock().insert(credentials).clone())
    }
}
