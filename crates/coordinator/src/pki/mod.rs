//! The fleet's CA and client certificates, kept in Secrets.
//!
//! They are replaced all together, when two thirds of their life has passed or the CA's Secret is deleted. Clients read
//! their Secret for each connection, so no overlap is needed, and a replacement revokes everything before it.

mod authority;

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures::future::try_join_all;
use k8s_openapi::api::core::v1::Secret;
use shoal_api::{Audience, ClusterError, Credentials, Directory};
use time::OffsetDateTime;

pub(crate) use self::authority::ServerTls;
use self::authority::{Authority, Unusable};
use crate::{config::Coordinator, error::Error};

/// How long a deleted or damaged Secret may stay so. Only new connections need it.
const CHECK_EVERY: Duration = Duration::from_secs(30);

/// A short life is checked this often, so that several checks fall in its last third.
const CHECKS_PER_LIFETIME: u32 = 12;

pub(crate) struct Pki<'a> {
    coordinator: &'a Coordinator,
    authority: Option<Authority>,
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Retry(#[from] ClusterError),
    #[error(transparent)]
    Fatal(#[from] Unusable),
}

impl<'a> Pki<'a> {
    pub fn new(coordinator: &'a Coordinator) -> Self {
        Self { coordinator, authority: None }
    }

    /// Returns once every Secret is sound.
    pub async fn establish(&mut self) -> Result<Arc<ServerTls>, Error> {
        loop {
            match self.repair().await {
                Ok(tls) => return Ok(tls),
                Err(Failure::Retry(error)) => tracing::warn!(%error, "cannot keep the fleet's certificates"),
                Err(Failure::Fatal(error)) => return Err(Error::Certificates(error.to_string())),
            }
            tokio::time::sleep(self.coordinator.timers.period()).await;
        }
    }

    /// Keeps them so, and shows `checked` the TLS settings after each look.
    pub async fn rotate(&mut self, checked: impl Fn(Arc<ServerTls>)) -> Result<Infallible, Error> {
        loop {
            tokio::time::sleep(CHECK_EVERY.min(self.coordinator.certificate_lifetime / CHECKS_PER_LIFETIME)).await;
            checked(self.establish().await?);
        }
    }

    async fn repair(&mut self) -> Result<Arc<ServerTls>, Failure> {
        let (directory, now) = (&self.coordinator.directory, OffsetDateTime::now_utc());
        let name = directory.fleet().object_name("ca");
        let (stored, version) = read(directory, &name).await?;
        let current = stored.and_then(|stored| {
            let known = self.authority.take().filter(|known| known.credentials == stored);
            known.or_else(|| Authority::load(stored).ok())
        });
        let authority = match current.filter(|authority| authority.is_fresh(now)) {
            Some(authority) => authority,
            None => {
                tracing::info!("issuing a new CA and new certificates");
                let lifetime = self.coordinator.certificate_lifetime;
                let authority = Authority::create(directory.fleet(), now, lifetime)?;
                directory.write::<Secret>(&name, version.as_deref(), authority.credentials.to_secret()).await?;
                authority
            }
        };
        let authority = &*self.authority.insert(authority);
        try_join_all(Audience::ALL.map(|audience| repair_client(directory, authority, audience))).await?;
        Ok(authority.tls.clone())
    }
}

async fn repair_client(directory: &Directory, authority: &Authority, audience: Audience) -> Result<(), Failure> {
    let name = audience.secret_name(directory.fleet());
    let (stored, version) = read(directory, &name).await?;
    if !stored.is_some_and(|stored| authority.vouches_for(&stored, audience)) {
        directory.write::<Secret>(&name, version.as_deref(), authority.issue(audience)?.to_secret()).await?;
    }
    Ok(())
}

/// What a Secret holds, and its resourceVersion.
async fn read(directory: &Directory, name: &str) -> Result<(Option<Credentials>, Option<String>), ClusterError> {
    let Some(secret) = directory.read::<Secret>(name).await? else { return Ok((None, None)) };
    Ok((Credentials::from_secret(&secret), secret.metadata.resource_version))
}
