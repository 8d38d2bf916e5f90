//! The CAs that vouch for callers of the secure port: from files, or else those that the API server publishes.

use std::{collections::BTreeMap, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use parking_lot::Mutex;
use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, UnixTime, pem::PemObject},
    server::{WebPkiClientVerifier, danger::ClientCertVerifier},
};
use shoal_controllers::settings::FlagError;

use super::{SecureFlags, flags::ProxyRules, tls, ttl_cache::TtlCache, user::User};

/// The ConfigMap in `kube-system` where the API server says whom it trusts.
const PUBLISHED: &str = "extension-apiserver-authentication";

/// How soon a changed CA takes effect.
const REREAD: Duration = Duration::from_secs(10);

/// Well within a scrape's 10 s, so that the last good CAs can stand in for a ConfigMap that hangs.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) struct Authorities(Arc<dyn ClientCertVerifier>);

impl Authorities {
    fn parse(pem: &[u8]) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        for certificate in CertificateDer::pem_slice_iter(pem) {
            roots.add(certificate.ok().context("it is not PEM")?)?;
        }
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), tls::provider().into()).build();
        Ok(Self(verifier.ok().context("it holds no certificate")?))
    }

    fn read(flag: &str, path: Option<&Path>) -> Result<Option<Self>, FlagError> {
        let read = |path: &Path| {
            let authorities = std::fs::read(path).map_err(Into::into).and_then(|pem| Self::parse(&pem));
            authorities.map_err(|error| FlagError::new(flag, format!("cannot use {path:?}: {error}")))
        };
        path.map(read).transpose()
    }

    /// Whom a client's chain names, if it leads to one of these and is valid now.
    pub fn subject(&self, chain: &[CertificateDer<'_>]) -> Option<User> {
        let (leaf, intermediates) = chain.split_first()?;
        self.0.verify_client_cert(leaf, intermediates, UnixTime::now()).ok()?;
        let (_, leaf) = x509_parser::parse_x509_certificate(leaf).ok()?;
        let name = leaf.subject().iter_common_name().last()?.as_str().ok().filter(|name| !name.is_empty())?;
        let groups = leaf.subject().iter_organization().filter_map(|group| Some(group.as_str().ok()?.to_owned()));
        Some(User { name: name.into(), groups: groups.collect(), ..User::default() })
    }
}

pub(super) struct Trust {
    pub clients: Option<Authorities>,
    pub proxies: Option<(Authorities, ProxyRules)>,
}

impl Trust {
    fn from_files(flags: &SecureFlags) -> Result<Self, FlagError> {
        let proxies = Authorities::read("requestheader-client-ca-file", flags.requestheader_client_ca_file.as_deref())?;
        Ok(Self {
            clients: Authorities::read("client-ca-file", flags.client_ca_file.as_deref())?,
            proxies: proxies.map(|authorities| (authorities, flags.proxy.clone())),
        })
    }

    /// Takes from the API server's ConfigMap what no flag gave.
    fn complete(&mut self, published: &BTreeMap<String, String>) -> Result<()> {
        let authorities = |key: &str| published.get(key).map(|pem| Authorities::parse(pem.as_bytes())).transpose();
        let list = |name: &str| match published.get(&format!("requestheader-{name}")) {
            Some(list) => serde_json::from_str::<Option<Vec<String>>>(list).map(Option::unwrap_or_default),
            None => Ok(Vec::new()),
        };
        if self.clients.is_none() {
            self.clients = authorities("client-ca-file")?;
        }
        if self.proxies.is_none()
            && let Some(authorities) = authorities("requestheader-client-ca-file")?
        {
            let rules = ProxyRules {
                allowed_names: list("allowed-names")?,
                username_headers: list("username-headers")?,
                uid_headers: list("uid-headers")?,
                group_headers: list("group-headers")?,
                extra_prefixes: list("extra-headers-prefix")?,
            };
            self.proxies = Some((authorities, rules));
        }
        Ok(())
    }
}

pub(super) struct TrustSource {
    flags: SecureFlags,
    lookup: Option<Api<ConfigMap>>,
    latest: TtlCache<(), Arc<Trust>>,
    /// It stands in while a file is half written, or the API server is away.
    last_good: Mutex<Option<Arc<Trust>>>,
}

impl TrustSource {
    pub fn new(flags: &SecureFlags, client: Option<kube::Client>) -> Result<Self, FlagError> {
        let Trust { clients, proxies } = Trust::from_files(flags)?;
        let is_needed = (clients.is_none() || proxies.is_none()) && !flags.authentication_skip_lookup;
        let lookup = client.filter(|_| is_needed).map(|client| Api::namespaced(client, "kube-system"));
        Ok(Self { flags: flags.clone(), lookup, latest: TtlCache::new(), last_good: Mutex::default() })
    }

    pub async fn current(&self) -> Result<Arc<Trust>> {
        if let Some(trust) = self.latest.get(&()) {
            return Ok(trust);
        }
        let trust = match self.read().await {
            Ok(trust) => self.last_good.lock().insert(trust.into()).clone(),
            Err(error) => self.stand_in(error)?,
        };
        Ok(self.latest.keep((), trust, REREAD))
    }

    async fn read(&self) -> Result<Trust> {
        let mut trust = Trust::from_files(&self.flags)?;
        if let Some(lookup) = &self.lookup {
            let completed = match tokio::time::timeout(LOOKUP_TIMEOUT, lookup.get_opt(PUBLISHED)).await {
                Ok(Ok(published)) => trust.complete(&published.and_then(|it| it.data).unwrap_or_default()),
                Ok(Err(error)) => Err(error.into()),
                Err(late) => Err(late.into()),
            };
            completed.with_context(|| format!("cannot use ConfigMap kube-system/{PUBLISHED}"))?;
        }
        Ok(trust)
    }

    fn stand_in(&self, error: anyhow::Error) -> Result<Arc<Trust>> {
        let last_good = self.last_good.lock().clone();
        let trust = match last_good {
            Some(trust) => trust,
            None if self.flags.authentication_tolerate_lookup_failure => Trust::from_files(&self.flags)?.into(),
            None => return Err(error),
        };
        tracing::warn!("the secure port goes on with the client CAs that it has: {error:#}");
        Ok(trust)
    }
}

#[tokio::test(start_paused = true)]
async fn the_last_good_authorities_outlast_a_damaged_file() {
    use clap::{Args, Command, FromArgMatches};

    let file = tempfile::NamedTempFile::new().unwrap();
    let made = rcgen::generate_simple_self_signed(["ca".to_owned()]).unwrap();
    std::fs::write(&file, made.cert.pem()).unwrap();
    let flag = format!("--client-ca-file={}", file.path().display());
    let matches = SecureFlags::augment_args(Command::new("shoal")).get_matches_from(["shoal", &flag]);
    let source = TrustSource::new(&SecureFlags::from_arg_matches(&matches).unwrap(), None).unwrap();
    let first = source.current().await.unwrap();

    for (content, is_kept) in [(String::new(), true), (made.cert.pem(), false)] {
        std::fs::write(&file, content).unwrap();
        tokio::time::advance(REREAD).await;
        assert_eq!(Arc::ptr_eq(&source.current().await.unwrap(), &first), is_kept);
    }
}

#[tokio::test(start_paused = true)]
async fn the_last_good_authorities_outlast_a_lookup_that_hangs() {
    use clap::{Args, Command, FromArgMatches};

    let hang = tower::service_fn(|_| std::future::pending::<std::io::Result<http::Response<kube::client::Body>>>());
    let matches = SecureFlags::augment_args(Command::new("shoal")).get_matches_from(["shoal"]);
    let flags = SecureFlags::from_arg_matches(&matches).unwrap();
    let source = TrustSource::new(&flags, Some(kube::Client::new(hang, "default"))).unwrap();
    let known = source.last_good.lock().insert(Trust::from_files(&flags).unwrap().into()).clone();
    assert!(Arc::ptr_eq(&source.current().await.unwrap(), &known));
}
