//! The gRPC service through which shoal reaches a cloud, and the client that the controllers use.

use std::{error::Error, time::Duration};

use tokio::sync::OnceCell;
use tonic::{
    Code, Response, Status,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity},
};

use crate::v1::cloud_provider_client::CloudProviderClient;

/// The types generated from `proto/cloud.proto`.
#[allow(missing_docs, clippy::allow_attributes_without_reason, reason = "generated code")]
pub mod v1 {
    tonic::include_proto!("shoal.cloud.v1");
}

/// A dead address must not use up a whole call.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A connection on which a call has waited this long is pinged, and closed if that takes as long again.
const PING_INTERVAL: Duration = Duration::from_secs(10);
/// A provider's message goes into an Event.
const LONGEST_MESSAGE: usize = 500;

/// A call did not succeed. It may still have had its effect.
#[derive(Debug, thiserror::Error)]
pub enum CallError {
    /// The provider does not offer this, or leaves it to another controller.
    #[error("the cloud provider does not offer this")]
    Unimplemented,
    /// Anything else.
    #[error("{0}")]
    Failed(String),
}

/// The PEM that an `https` endpoint is dialled with.
pub struct Tls {
    /// Who vouches for the provider.
    pub authority: Vec<u8>,
    /// Our certificate and its key.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
}

/// A provider. Nothing is dialled until the first call.
#[derive(Clone)]
pub struct Provider {
    endpoint: Endpoint,
    channel: OnceCell<Channel>,
    timeout: Duration,
}

impl Provider {
    /// `address` is `unix:///PATH`, `http://HOST:PORT` or, with `tls`, `https://HOST:PORT`.
    pub fn new(address: &str, tls: Option<Tls>, timeout: Duration) -> Result<Self, String> {
        match (address.split_once("://").map(|(scheme, _)| scheme), &tls) {
            (Some("unix" | "http"), None) | (Some("https"), Some(_)) => {}
            (Some("https"), None) => return Err("an https endpoint needs the authority that vouches for it".to_owned()),
            (Some("unix" | "http"), Some(_)) => return Err("certificates need an https endpoint".to_owned()),
            _ => return Err(format!("{address:?} is not unix:///PATH, http://HOST:PORT or https://HOST:PORT")),
        }
        let mut endpoint = Endpoint::from_shared(address.to_owned()).map_err(|error| root_cause(&error))?;
        if let Some(Tls { authority, identity }) = tls {
            let config = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(authority));
            let config =
                identity.into_iter().fold(config, |config, (pem, key)| config.identity(Identity::from_pem(pem, key)));
            endpoint = endpoint.tls_config(config).map_err(|error| root_cause(&error))?;
        }
        let endpoint = endpoint.connect_timeout(CONNECT_TIMEOUT).http2_keep_alive_interval(PING_INTERVAL);
        Ok(Self { endpoint: endpoint.keep_alive_timeout(PING_INTERVAL), channel: OnceCell::new(), timeout })
    }

    /// Makes one call, within the time limit.
    pub async fn call<T, F>(&self, call: impl FnOnce(CloudProviderClient<Channel>) -> F) -> Result<T, CallError>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let _wait = shoal_client::ExternalWait::begin();
        let channel = self.channel.get_or_init(async || self.endpoint.connect_lazy()).await;
        match tokio::time::timeout(self.timeout, call(CloudProviderClient::new(channel.clone()))).await {
            Ok(Ok(reply)) => Ok(reply.into_inner()),
            Ok(Err(status)) if status.code() == Code::Unimplemented => Err(CallError::Unimplemented),
            Ok(Err(status)) => Err(CallError::Failed(match status.source() {
                Some(cause) => format!("cannot reach the cloud provider: {}", root_cause(cause)),
                None => status.message().chars().take(LONGEST_MESSAGE).collect(),
            })),
            Err(_) => Err(CallError::Failed(format!("the cloud provider did not answer within {:?}", self.timeout))),
        }
    }
}

fn root_cause(error: &dyn Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
