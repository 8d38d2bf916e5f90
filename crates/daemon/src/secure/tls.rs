//! The secure port's certificate, and the terms of its handshakes.

use std::{
    fs,
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, ServerConfig, SignatureScheme, SupportedCipherSuite,
    client::danger::HandshakeSignatureValid,
    crypto::{self, CryptoProvider, SupportedKxGroup, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, PrivateKeyDer, SubjectPublicKeyInfoDer, UnixTime, pem::PemObject},
    server::{
        ClientHello, ResolvesServerCert,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
    sign::{CertifiedKey, SingleCertAndKey},
    version::{TLS12, TLS13},
};
use shoal_controllers::settings::FlagError;

use super::{SecureFlags, flags::TlsVersion};

/// How soon a renewed certificate is served.
const REREAD: Duration = Duration::from_secs(1);

/// The suites that Go has and we lack. Naming one does no harm.
const LACKING: [&str; 16] = [
    "TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA",
    "TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA256",
    "TLS_ECDHE_ECDSA_WITH_AES_256_CBC_SHA",
    "TLS_ECDHE_ECDSA_WITH_RC4_128_SHA",
    "TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA",
    "TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA256",
    "TLS_ECDHE_RSA_WITH_AES_256_CBC_SHA",
    "TLS_ECDHE_RSA_WITH_RC4_128_SHA",
    "TLS_ECDHE_RSA_WITH_3DES_EDE_CBC_SHA",
    "TLS_RSA_WITH_3DES_EDE_CBC_SHA",
    "TLS_RSA_WITH_AES_128_CBC_SHA",
    "TLS_RSA_WITH_AES_128_CBC_SHA256",
    "TLS_RSA_WITH_AES_128_GCM_SHA256",
    "TLS_RSA_WITH_AES_256_CBC_SHA",
    "TLS_RSA_WITH_AES_256_GCM_SHA384",
    "TLS_RSA_WITH_RC4_128_SHA",
];

/// Go's key exchanges: P-256, P-384, P-521, X25519, and the hybrids with ML-KEM.
const GO_GROUPS: [u16; 7] = [23, 24, 25, 29, 4587, 4588, 4589];

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds with no extra tools")]
pub(super) fn provider() -> CryptoProvider {
    crypto::ring::default_provider()
}

pub(super) fn server_config(flags: &SecureFlags) -> Result<ServerConfig> {
    let mut provider = provider();
    narrow_groups(&mut provider.kx_groups, &flags.tls_curve_preferences)?;
    let mut versions = vec![&TLS13];
    if flags.tls_min_version != Some(TlsVersion::Tls13) {
        narrow(&mut provider.cipher_suites, &flags.tls_cipher_suites)?;
        let takes_ecdsa = |suite: &SupportedCipherSuite| suite.suite().as_str().is_some_and(|it| it.contains("ECDSA"));
        if flags.tls_cert_file.is_none() && !provider.cipher_suites.iter().any(takes_ecdsa) {
            tracing::warn!(
                "--tls-cipher-suites has no ECDSA suite, which a certificate that shoal signs itself needs for TLS 1.2; \
                 add one, or set --tls-cert-file"
            );
        }
        versions.push(&TLS12);
    }
    let clients = Arc::new(AnyClient(provider.signature_verification_algorithms));
    Ok(ServerConfig::builder_with_provider(provider.into())
        .with_protocol_versions(&versions)?
        .with_client_cert_verifier(clients)
        .with_cert_resolver(certificate(flags)?))
}

/// Keeps the suites that are named, if any is. As in Go, those of TLS 1.3 cannot be turned off.
fn narrow(suites: &mut Vec<SupportedCipherSuite>, names: &[String]) -> Result<(), FlagError> {
    if names.iter().all(String::is_empty) {
        return Ok(());
    }
    // Go also takes the ChaCha20 suites without their hash, and rustls has a prefix of its own for TLS 1.3.
    let is_called = |suite: &SupportedCipherSuite, name: &str| {
        let ours = suite.suite().as_str().unwrap_or_default().replace("TLS13_", "TLS_");
        name == ours || (name.ends_with("POLY1305") && format!("{name}_SHA256") == ours)
    };
    let is_known =
        |name: &str| name.is_empty() || LACKING.contains(&name) || suites.iter().any(|it| is_called(it, name));
    if let Some(name) = names.iter().find(|name| !is_known(name)) {
        return Err(FlagError::new("tls-cipher-suites", format!("there is no suite {name:?}")));
    }
    let is_named = |suite: &SupportedCipherSuite| names.iter().any(|name| is_called(suite, name));
    if !suites.iter().any(is_named) {
        return Err(FlagError::new(
            "tls-cipher-suites",
            "shoal has only the suites with AES-GCM or ChaCha20, and ECDHE",
        ));
    }
    suites.retain(|suite| suite.tls13().is_some() || is_named(suite));
    Ok(())
}

/// Keeps the key exchanges that are named, if any is.
fn narrow_groups(groups: &mut Vec<&dyn SupportedKxGroup>, numbers: &[String]) -> Result<(), FlagError> {
    let refuse = |problem: String| FlagError::new("tls-curve-preferences", problem);
    let parse = |text: &String| {
        let number = text.trim().parse().ok().filter(|number| GO_GROUPS.contains(number));
        number.ok_or_else(|| refuse(format!("there is no curve {text:?}")))
    };
    let named: Vec<u16> = numbers.iter().filter(|text| !text.is_empty()).map(parse).collect::<Result<_, _>>()?;
    groups.retain(|group| named.is_empty() || named.contains(&group.name().into()));
    if groups.is_empty() {
        return Err(refuse("shoal has only the curves 23, 24 and 29".into()));
    }
    Ok(())
}

fn certificate(flags: &SecureFlags) -> Result<Arc<dyn ResolvesServerCert>> {
    let self_signed = || {
        let mut names = vec!["localhost".to_owned(), "127.0.0.1".to_owned()];
        names.extend((!flags.bind_address.is_unspecified()).then(|| flags.bind_address.to_string()));
        names.dedup();
        let made = rcgen::generate_simple_self_signed(names)?;
        anyhow::Ok((made.cert.pem(), made.signing_key.serialize_pem()))
    };
    match (&flags.tls_cert_file, &flags.tls_private_key_file, &flags.cert_dir) {
        (Some(chain), Some(key), _) => {
            let files = Files::open(chain.clone(), key.clone());
            Ok(files
                .map_err(|error| FlagError::new("tls-cert-file or --tls-private-key-file", format!("{error:#}")))?)
        }
        (Some(_), None, _) | (None, Some(_), _) => {
            bail!("give both --tls-cert-file and --tls-private-key-file, or neither")
        }
        (None, None, Some(dir)) => {
            // Stock's names, so that a certificate that a scraper has pinned survives the switch.
            let [chain, key] = ["crt", "key"].map(|ending| dir.join("kube-controller-manager").with_extension(ending));
            let open = || {
                if !chain.exists() && !key.exists() {
                    let (chain_pem, key_pem) = self_signed()?;
                    fs::create_dir_all(dir)?;
                    fs::File::options()
                        .write(true)
                        .create_new(true)
                        .mode(0o600)
                        .open(&key)?
                        .write_all(key_pem.as_bytes())?;
                    fs::write(&chain, chain_pem)?;
                }
                Files::open(chain, key)
            };
            Ok(open().map_err(|error| FlagError::new("cert-dir", format!("cannot use {dir:?}: {error:#}")))?)
        }
        (None, None, None) => {
            let (chain, key) = self_signed()?;
            Ok(Arc::new(SingleCertAndKey::from(pair(chain.as_bytes(), key.as_bytes())?)))
        }
    }
}

/// No error quotes its input, which may hold a key.
fn pair(chain: &[u8], key: &[u8]) -> Result<CertifiedKey> {
    let chain = CertificateDer::pem_slice_iter(chain).collect::<Result<Vec<_>, _>>();
    let chain = chain.ok().filter(|chain| !chain.is_empty()).context("the certificate is not PEM")?;
    let key = PrivateKeyDer::from_pem_slice(key).ok().context("the key is not PEM")?;
    CertifiedKey::from_der(chain, key, &provider()).context("the key does not suit the certificate")
}

/// A certificate that may be replaced on disk. The last good one is served while the files do not make a pair.
#[derive(Debug)]
struct Files {
    chain: PathBuf,
    key: PathBuf,
    latest: Mutex<(Instant, Arc<CertifiedKey>)>,
}

impl Files {
    fn open(chain: PathBuf, key: PathBuf) -> Result<Arc<Self>> {
        let latest = Mutex::new((Instant::now(), Self::read(&chain, &key)?));
        Ok(Arc::new(Self { chain, key, latest }))
    }

    fn read(chain: &Path, key: &Path) -> Result<Arc<CertifiedKey>> {
        let read = |path: &Path| fs::read(path).with_context(|| format!("cannot read {path:?}"));
        pair(&read(chain)?, &read(key)?).map(Arc::new)
    }
}

impl ResolvesServerCert for Files {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let (read_at, latest) = &mut *self.latest.lock();
        if read_at.elapsed() >= REREAD {
            *read_at = Instant::now();
            match Self::read(&self.chain, &self.key) {
                Ok(read) => *latest = read,
                Err(error) => tracing::warn!("the secure port keeps its old certificate: {error:#}"),
            }
        }
        Some(latest.clone())
    }
}

/// Asks for a certificate, and checks only that the client has its key. Who issued it is judged for each request, as a
/// connection can outlive both the certificate and the CA.
#[derive(Debug)]
struct AnyClient(WebPkiSupportedAlgorithms);

impl ClientCertVerifier for AnyClient {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        // rustls checks against a bare key only by the rules of TLS 1.3, which are the stricter.
        crypto::verify_tls12_signature(message, certificate, signature, &self.0)
            .or_else(|_| self.verify_tls13_signature(message, certificate, signature))
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        // rustls cannot read an X.509 v1 certificate, whose holder may still probe, or show a token.
        let (_, parsed) =
            x509_parser::parse_x509_certificate(certificate).map_err(|_| CertificateError::BadEncoding)?;
        let key = SubjectPublicKeyInfoDer::from(parsed.public_key().raw);
        crypto::verify_tls13_signature_with_raw_key(message, &key, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}

#[test]
fn named_suites_narrow_only_tls_1_2() {
    let narrowed = |names: &[&str]| {
        let (mut suites, names) = (provider().cipher_suites, names.iter().map(ToString::to_string).collect::<Vec<_>>());
        narrow(&mut suites, &names).ok()?;
        let current = suites.iter().filter(|suite| suite.tls13().is_some()).count();
        Some((current, suites.len() - current))
    };
    assert_eq!(narrowed(&[""]), Some((3, 6)));
    assert_eq!(narrowed(&["TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305", "TLS_RSA_WITH_RC4_128_SHA"]), Some((3, 1)));
    assert_eq!(narrowed(&["TLS_AES_128_GCM_SHA256"]), Some((3, 0)));
    assert_eq!(narrowed(&["TLS_RSA_WITH_RC4_128_SHA"]), None);
    assert_eq!(narrowed(&["TLS_AES_128_GCM_SHA256", "TLS_AES_256_GCM"]), None);
}

#[test]
fn a_client_older_than_the_least_version_is_turned_away() {
    use clap::{Args, Command, FromArgMatches};

    let takes_tls_1_2 = |flag: &str| {
        let matches = SecureFlags::augment_args(Command::new("shoal")).get_matches_from(["shoal", flag]);
        let server = server_config(&SecureFlags::from_arg_matches(&matches).unwrap()).unwrap();
        let client = rustls::ClientConfig::builder_with_provider(provider().into()).with_protocol_versions(&[&TLS12]);
        let client = client.unwrap().with_root_certificates(rustls::RootCertStore::empty()).with_no_client_auth();
        let mut client = rustls::ClientConnection::new(client.into(), "localhost".try_into().unwrap()).unwrap();
        let (mut server, mut hello) = (rustls::ServerConnection::new(server.into()).unwrap(), Vec::<u8>::new());
        client.write_tls(&mut hello).unwrap();
        server.read_tls(&mut hello.as_slice()).unwrap();
        server.process_new_packets().is_ok()
    };
    assert!(takes_tls_1_2("--tls-min-version=VersionTLS10") && !takes_tls_1_2("--tls-min-version=VersionTLS13"));
}

#[test]
fn a_client_with_a_version_1_certificate_needs_only_its_key() {
    let [ours, theirs] = [(); 2].map(|()| rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap());
    let key = |of: &rcgen::CertifiedKey<rcgen::KeyPair>| PrivateKeyDer::Pkcs8(of.signing_key.serialize_der().into());
    let mut old = theirs.cert.der().to_vec();
    let version = old.windows(5).position(|field| field == [0xa0, 3, 2, 1, 2]).unwrap();
    old[version + 4] = 0;

    let shakes_hands = |version, signer| {
        let clients = Arc::new(AnyClient(provider().signature_verification_algorithms));
        let server = ServerConfig::builder_with_provider(provider().into()).with_protocol_versions(&[version]).unwrap();
        let server =
            server.with_client_cert_verifier(clients).with_single_cert(vec![ours.cert.der().clone()], key(&ours));
        let mut roots = rustls::RootCertStore::empty();
        roots.add(ours.cert.der().clone()).unwrap();
        let shown =
            CertifiedKey::new(vec![old.clone().into()], provider().key_provider.load_private_key(key(signer)).unwrap());
        let client = rustls::ClientConfig::builder_with_provider(provider().into()).with_protocol_versions(&[version]);
        let client = client
            .unwrap()
            .with_root_certificates(roots)
            .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(shown)));
        let mut client = rustls::ClientConnection::new(client.into(), "localhost".try_into().unwrap()).unwrap();
        let mut server = rustls::ServerConnection::new(server.unwrap().into()).unwrap();
        while server.is_handshaking() {
            let (mut sent, mut answer) = (Vec::<u8>::new(), Vec::<u8>::new());
            client.write_tls(&mut sent).unwrap();
            server.read_tls(&mut sent.as_slice()).unwrap();
            if sent.is_empty() || server.process_new_packets().is_err() {
                return false;
            }
            server.write_tls(&mut answer).unwrap();
            client.read_tls(&mut answer.as_slice()).unwrap();
            client.process_new_packets().unwrap();
        }
        true
    };
    for version in [&TLS12, &TLS13] {
        assert!(shakes_hands(version, &theirs) && !shakes_hands(version, &ours), "{version:?}");
    }
}

#[test]
fn only_the_curves_that_are_named_are_offered() {
    let offered = |list: &str| {
        let (mut groups, numbers) = (provider().kx_groups, Vec::from_iter(list.split(',').map(String::from)));
        narrow_groups(&mut groups, &numbers).map(|()| Vec::from_iter(groups.iter().map(|it| u16::from(it.name()))))
    };
    assert_eq!(offered("").unwrap().len(), 3);
    assert_eq!(offered("4588,24").unwrap(), [24]);
    assert!(offered("4588").unwrap_err().to_string().contains("only the curves"));
    assert!(offered("29,X25519").unwrap_err().to_string().contains("no curve \"X25519\""));
}
