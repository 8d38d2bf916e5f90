//! A CA, the certificates that it issues, and the TLS settings that trust it. Nothing here does I/O.

use std::{sync::Arc, time::Duration};

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::{
    RootCertStore, ServerConfig,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, UnixTime, pem::PemObject},
    server::{WebPkiClientVerifier, danger::ClientCertVerifier},
    sign::CertifiedKey,
};
use sha2::{Digest, Sha256};
use shoal_api::{Audience, Credentials, SERVER_NAME};
use shoal_sharding::FleetName;
use time::OffsetDateTime;

/// Certificates are dated this far back, so that a machine whose clock is behind accepts them.
const CLOCK_SKEW: Duration = Duration::from_secs(60 * 60);

/// A key or a certificate cannot be made or read. The text never holds any part of a key.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Unusable(String);

fn unusable(error: impl std::fmt::Display) -> Unusable {
    Unusable(error.to_string())
}

/// What a server needs to prove itself and to judge its callers.
pub(crate) struct ServerTls {
    pub server: Arc<ServerConfig>,
    verifier: Arc<dyn ClientCertVerifier>,
}

impl ServerTls {
    /// Whom a certificate is for, if the CA issued it and it is valid now.
    pub fn audience(&self, certificate: &CertificateDer) -> Option<Audience> {
        self.verifier.verify_client_cert(certificate, &[], UnixTime::now()).ok()?;
        let (_, parsed) = x509_parser::parse_x509_certificate(certificate).ok()?;
        let name = parsed.subject().iter_common_name().next()?.as_str().ok()?;
        Audience::ALL.into_iter().find(|audience| audience.name() == name)
    }
}

pub(super) struct Authority {
    pub credentials: Credentials,
    /// The SHA-256 of its certificate, in hexadecimal.
    pub fingerprint: String,
    pub tls: Arc<ServerTls>,
    signer: Signer,
}

impl Authority {
    pub fn create(fleet: &FleetName, now: OffsetDateTime, lifetime: Duration) -> Result<Self, Unusable> {
        let mut params = named(&fleet.object_name("ca"), (now - CLOCK_SKEW, now + lifetime));
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let key = KeyPair::generate().map_err(unusable)?;
        let certificate = params.self_signed(&key).map_err(unusable)?.pem();
        Self::load(Credentials { ca: certificate.clone(), certificate, key: key.serialize_pem() })
    }

    pub fn load(credentials: Credentials) -> Result<Self, Unusable> {
        let (certificate, _) = parse(&credentials)?;
        let (_, parsed) = x509_parser::parse_x509_certificate(&certificate).map_err(unusable)?;
        let validity = (parsed.validity().not_before.to_datetime(), parsed.validity().not_after.to_datetime());
        let key = KeyPair::from_pem(&credentials.key).map_err(unusable)?;
        let issuer = Issuer::from_ca_cert_der(&certificate, key).map_err(unusable)?;
        let signer = Signer { issuer, validity, ca: credentials.certificate.clone() };

        let fingerprint = format!("{:x}", Sha256::digest(&certificate));
        let mut roots = RootCertStore::empty();
        roots.add(certificate).map_err(unusable)?;
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots.into(), provider()).build().map_err(unusable)?;
        let (own, own_key) = parse(&signer.sign(SERVER_NAME, ExtendedKeyUsagePurpose::ServerAuth)?)?;
        let mut server = ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .and_then(|builder| {
                builder.with_client_cert_verifier(verifier.clone()).with_single_cert(vec![own], own_key)
            })
            .map_err(unusable)?;
        server.alpn_protocols = vec![b"h2".to_vec()];
        Ok(Self { credentials, fingerprint, tls: Arc::new(ServerTls { server: server.into(), verifier }), signer })
    }

    pub fn is_valid(&self, now: OffsetDateTime) -> bool {
        (self.signer.validity.0..self.signer.validity.1).contains(&now)
    }

    /// Whether it is valid, with more than a third of its life left.
    pub fn is_fresh(&self, now: OffsetDateTime) -> bool {
        let (start, end) = self.signer.validity;
        self.is_valid(now) && end - now > (end - start - CLOCK_SKEW) / 3
    }

    pub fn issue(&self, audience: Audience) -> Result<Credentials, Unusable> {
        self.signer.sign(audience.name(), ExtendedKeyUsagePurpose::ClientAuth)
    }

    /// Whether a client with `credentials` could connect as `audience`.
    pub fn vouches_for(&self, credentials: &Credentials, audience: Audience) -> bool {
        credentials.ca == self.signer.ca
            && parse(credentials).is_ok_and(|(certificate, _)| self.tls.audience(&certificate) == Some(audience))
    }
}

/// Issues certificates that last as long as their CA.
struct Signer {
    issuer: Issuer<'static, KeyPair>,
    validity: (OffsetDateTime, OffsetDateTime),
    ca: String,
}

impl Signer {
    fn sign(&self, name: &str, purpose: ExtendedKeyUsagePurpose) -> Result<Credentials, Unusable> {
        let mut params = named(name, self.validity);
        if purpose == ExtendedKeyUsagePurpose::ServerAuth {
            params.subject_alt_names = vec![rcgen::SanType::DnsName(name.try_into().map_err(unusable)?)];
        }
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![purpose];
        let key = KeyPair::generate().map_err(unusable)?;
        let certificate = params.signed_by(&key, &self.issuer).map_err(unusable)?.pem();
        Ok(Credentials { ca: self.ca.clone(), certificate, key: key.serialize_pem() })
    }
}

fn named(name: &str, validity: (OffsetDateTime, OffsetDateTime)) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    (params.not_before, params.not_after) = validity;
    params
}

/// A certificate and its key, if they belong together.
fn parse(credentials: &Credentials) -> Result<(CertificateDer<'static>, PrivateKeyDer<'static>), Unusable> {
    let certificate = CertificateDer::from_pem_slice(credentials.certificate.as_bytes()).map_err(unusable)?;
    let key = PrivateKeyDer::from_pem_slice(credentials.key.as_bytes()).map_err(|_| unusable("the key is not PEM"))?;
    CertifiedKey::from_der(vec![certificate.clone()], key.clone_key(), &provider()).map_err(unusable)?;
    Ok((certificate, key))
}

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds with no extra tools")]
fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: Duration = Duration::from_secs(24 * 60 * 60);

    fn authority(age: Duration) -> Authority {
        Authority::create(&FleetName::default(), OffsetDateTime::now_utc() - age, 90 * DAY).unwrap()
    }

    #[test]
    fn a_certificate_is_good_for_its_own_audience_under_its_own_ca() {
        let (ours, other) = (authority(DAY), authority(DAY));
        let viewer = ours.issue(Audience::Viewer).unwrap();
        assert!(Authority::load(ours.credentials.clone()).unwrap().vouches_for(&viewer, Audience::Viewer));
        assert!(!ours.vouches_for(&viewer, Audience::Admin));
        assert_eq!(other.tls.audience(&parse(&viewer).unwrap().0), None);
    }

    #[test]
    fn an_expired_certificate_is_nobodys() {
        let expired = authority(91 * DAY);
        assert_eq!(expired.tls.audience(&parse(&expired.issue(Audience::Admin).unwrap()).unwrap().0), None);
    }

    #[test]
    fn a_ca_is_replaced_after_two_thirds_of_its_life() {
        let fresh = [59, 61, 91].map(|days| authority(days * DAY).is_fresh(OffsetDateTime::now_utc()));
        assert_eq!(fresh, [true, false, false]);
    }

    #[test]
    fn a_damaged_or_mismatched_key_is_noticed() {
        let ours = authority(DAY);
        for key in ["junk".into(), authority(DAY).credentials.key] {
            assert!(Authority::load(Credentials { key: key.clone(), ..ours.credentials.clone() }).is_err());
            assert!(!ours.vouches_for(&Credentials { key, ..ours.issue(Audience::Admin).unwrap() }, Audience::Admin));
        }
    }
}
