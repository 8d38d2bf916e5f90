//! The fleet's CA and client certificates, kept in Secrets.
//!
//! They are replaced all together, when two thirds of their life has passed or the CA's Secret is deleted. Clients read
//! their Secret for each connection, so no overlap is needed, and a replacement revokes everything before it.
//!
//! A Secret that cannot be read or written holds nothing up. The leader goes on with the CA that it has, or else with
//! one that lives only in its memory, and keeps trying. A standby's copy of the CA may have been revoked since it was
//! read, so the leader records its CA's fingerprint in the coordinator Lease, which every successor must read.

mod authority;
#[cfg(test)]
mod tests;

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures::future::join_all;
use k8s_openapi::api::core::v1::Secret;
use shoal_api::{Audience, ClusterError, Credentials, Directory, StoredLease};
use shoal_seams::Instant;
use time::OffsetDateTime;
use tokio::time::{sleep, timeout};

pub(crate) use self::authority::ServerTls;
use self::authority::{Authority, Unusable};
use crate::{config::Coordinator, error::Error};

/// How long a deleted or damaged Secret may stay so. Only new connections need it.
const CHECK_EVERY: Duration = Duration::from_secs(30);

/// A short life is checked this often, so that several checks fall in its last third.
const CHECKS_PER_LIFETIME: u32 = 12;

pub(crate) struct Pki<'a> {
    coordinator: &'a Coordinator,
    authority: Option<Arc<Authority>>,
    /// Whether the CA's Secret has held `authority`. If that then holds something else, `authority` is revoked.
    was_stored: bool,
    /// What kept the last check from leaving every Secret sound.
    trouble: Option<String>,
}

/// What a check leaves the leader with.
pub(crate) struct Certificates {
    pub tls: Arc<ServerTls>,
    /// Why a worker that starts now cannot get a certificate.
    pub lockout: Option<String>,
    /// Some Secret could not be read or written.
    pub is_stuck: bool,
}

/// What a Secret holds, and its resourceVersion.
type StoredSecret = (Option<Credentials>, Option<String>);

impl From<Unusable> for Error {
    fn from(error: Unusable) -> Self {
        Self::Certificates(error.to_string())
    }
}

impl<'a> Pki<'a> {
    pub fn new(coordinator: &'a Coordinator) -> Self {
        Self { coordinator, authority: None, was_stored: false, trouble: None }
    }

    /// Keeps a copy of the CA while another leads, as its Secret may be unreadable when this one's turn comes.
    pub async fn follow(&mut self) -> Infallible {
        loop {
            if let Ok((stored, _)) = read(&self.coordinator.directory, &self.secret_name()).await {
                self.authority = None;
                self.adopt(stored.as_ref(), OffsetDateTime::now_utc());
            }
            sleep(if self.authority.is_some() { self.interval() } else { self.coordinator.timers.period() }).await;
        }
    }

    /// Drops a copy of the CA that is not the one recorded in the coordinator Lease, as this process has just won that.
    pub fn drop_if_superseded(&mut self, lease: &StoredLease) {
        if self.authority.take_if(|kept| lease.ca().is_some_and(|recorded| recorded != kept.fingerprint)).is_some() {
            tracing::info!("the CA has been replaced since this coordinator read it");
        }
    }

    /// The certificates with which to begin a term. A CA that is at hand spares the wait for Secrets that hang.
    pub async fn establish(&mut self) -> Result<Certificates, Error> {
        self.trouble = None;
        if self.authority.is_some() {
            if let Ok(checked) = timeout(self.coordinator.timers.heartbeat(), self.check()).await {
                return checked;
            }
            if let Some(authority) = self.authority.clone().filter(|it| it.is_valid(OffsetDateTime::now_utc())) {
                self.trouble = Some("the Secrets are not checked yet".into());
                return self.serve(&authority, None);
            }
        }
        self.check().await
    }

    /// Keeps every Secret sound, and shows `checked` the outcome of each look.
    pub async fn rotate(&mut self, checked: impl Fn(Certificates)) -> Result<Infallible, Error> {
        loop {
            sleep(if self.trouble.is_some() { self.coordinator.timers.period() } else { self.interval() }).await;
            checked(self.check().await?);
        }
    }

    async fn check(&mut self) -> Result<Certificates, Error> {
        let (directory, stored) = (&self.coordinator.directory, self.read_authority().await);
        let (now, mut failures) = (OffsetDateTime::now_utc(), Vec::new());
        let in_secret = stored.as_ref().ok().and_then(|(stored, _)| stored.as_ref());
        self.adopt(in_secret, now);
        let is_due = |authority: &Authority| {
            let is_revoked = self.was_stored && in_secret != Some(&authority.credentials);
            stored.is_ok() && (is_revoked || !authority.is_fresh(now))
        };
        let authority = match self.authority.clone().filter(|authority| authority.is_valid(now)) {
            Some(present) if !is_due(&present) => present,
            Some(present) => {
                // The workers' Secret goes first: if that is refused, the present CA still lets them in.
                let next = self.create(now)?;
                match repair_client(directory, &next, Audience::Worker).await? {
                    Ok(()) => self.change_to(next),
                    Err(error) => {
                        failures.push(error);
                        present
                    }
                }
            }
            None => self.change_to(self.create(now)?),
        };
        // A CA that is made up while the Secret is unreadable revokes nothing, and must not cost a standby its copy.
        if stored.is_ok() {
            failures.extend(self.record(&authority).await.err());
        }
        match stored {
            Ok((_, version)) if !self.was_stored => {
                let content = authority.credentials.to_secret();
                let written = directory.write::<Secret>(&self.secret_name(), version.as_deref(), content).await;
                self.was_stored = written.is_ok();
                failures.extend(written.err());
            }
            Ok(_) => {}
            Err(error) => failures.push(error),
        }
        let (repairs, mut lockout) = (Audience::ALL.map(|it| repair_client(directory, &authority, it)), None);
        for (audience, repaired) in Audience::ALL.into_iter().zip(join_all(repairs).await) {
            let Err(error) = repaired? else { continue };
            if audience == Audience::Worker {
                lockout = Some(format!("workers that start cannot get a certificate: {error}"));
            }
            failures.push(error);
        }
        self.note(failures.first().map(ToString::to_string));
        self.serve(&authority, lockout)
    }

    /// Puts the fingerprint into the coordinator Lease, unless another has taken that.
    async fn record(&self, authority: &Authority) -> Result<(), ClusterError> {
        let (lease, own) = (self.coordinator.directory.coordinator_lease(), self.coordinator.identity.to_string());
        let lacks_it = |seen: &StoredLease| seen.record.holder == own && seen.ca() != Some(&authority.fingerprint);
        while let Some(seen) = lease.read().await?.filter(lacks_it) {
            match lease.record_ca(&seen, &authority.fingerprint).await {
                // A renewal came between.
                Err(ClusterError::Conflict(_)) => {}
                outcome => return outcome,
            }
        }
        Ok(())
    }

    /// To make up a CA has every client connect twice, so one that knows none insists a little.
    async fn read_authority(&self) -> Result<StoredSecret, ClusterError> {
        let (Coordinator { directory, timers, .. }, started) = (self.coordinator, Instant::now());
        loop {
            let stored = read(directory, &self.secret_name()).await;
            if stored.is_ok() || self.authority.is_some() || started.elapsed() > timers.period() {
                return stored;
            }
            sleep(timers.period() / 8).await;
        }
    }

    /// Takes up the CA in the Secret, unless this process has replaced it and could not store the replacement.
    fn adopt(&mut self, stored: Option<&Credentials>, now: OffsetDateTime) {
        if self.authority.as_ref().is_some_and(|known| Some(&known.credentials) == stored) {
            self.was_stored = true;
        } else if let Some(stored) = stored.and_then(|stored| Authority::load(stored.clone()).ok())
            && (stored.is_fresh(now) || (stored.is_valid(now) && (self.was_stored || self.authority.is_none())))
        {
            (self.authority, self.was_stored) = (Some(stored.into()), true);
        }
    }

    fn create(&self, now: OffsetDateTime) -> Result<Authority, Unusable> {
        Authority::create(self.coordinator.directory.fleet(), now, self.coordinator.certificate_lifetime)
    }

    fn change_to(&mut self, authority: Authority) -> Arc<Authority> {
        tracing::info!("issuing a new CA and new certificates");
        self.was_stored = false;
        self.authority.insert(authority.into()).clone()
    }

    fn serve(&self, authority: &Authority, lockout: Option<String>) -> Result<Certificates, Error> {
        let Coordinator { directory, identity, .. } = self.coordinator;
        directory.lend_credentials(identity.clone(), authority.issue(Audience::Worker)?);
        Ok(Certificates { tls: authority.tls.clone(), lockout, is_stuck: self.trouble.is_some() })
    }

    fn note(&mut self, trouble: Option<String>) {
        match &trouble {
            _ if trouble == self.trouble => {}
            Some(error) => tracing::warn!(%error, "cannot keep the fleet's certificates"),
            None => tracing::info!("the fleet's certificates are sound"),
        }
        self.trouble = trouble;
    }

    fn interval(&self) -> Duration {
        CHECK_EVERY.min(self.coordinator.certificate_lifetime / CHECKS_PER_LIFETIME)
    }

    fn secret_name(&self) -> String {
        self.coordinator.directory.fleet().object_name("ca")
    }
}

/// Makes the Secret of `audience` hold a certificate from `authority`. Only the inner error can pass.
async fn repair_client(
    directory: &Directory,
    authority: &Authority,
    audience: Audience,
) -> Result<Result<(), ClusterError>, Unusable> {
    let name = audience.secret_name(directory.fleet());
    Ok(match read(directory, &name).await {
        Ok((Some(stored), _)) if authority.vouches_for(&stored, audience) => Ok(()),
        Ok((_, version)) => {
            let content = authority.issue(audience)?.to_secret();
            directory.write::<Secret>(&name, version.as_deref(), content).await.map(drop)
        }
        Err(error) => Err(error),
    })
}

async fn read(directory: &Directory, name: &str) -> Result<StoredSecret, ClusterError> {
    let Some(secret) = directory.read::<Secret>(name).await? else { return Ok((None, None)) };
    Ok((Credentials::from_secret(&secret), secret.metadata.resource_version))
}
