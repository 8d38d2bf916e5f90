//! Keys and X.509, as far as the signing controllers need them. Nothing here knows of the API server.

mod authority;
mod files;
mod key;
mod request;
mod usage;

use std::path::PathBuf;

pub(super) use authority::{Authority, expiry_of};
pub(super) use files::AuthorityFiles;
pub(super) use key::PrivateKey;
pub(super) use request::{AltName, Request};
use rustls::pki_types::pem::{PemObject, SectionKind};

use crate::settings::FlagError;

/// Why a key or a certificate is of no use. It completes a sentence that begins with the file's name, and never
/// quotes the file.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum Unusable {
    #[error("is not valid PEM")]
    NotPem,
    #[error("holds no PEM private key")]
    NoKey,
    #[error("holds an encrypted key, and there is no way to give the password")]
    Encrypted,
    #[error("holds a key that is damaged")]
    DamagedKey,
    #[error("holds a key that is none of RSA, ECDSA on P-256 or P-384, and Ed25519")]
    UnknownAlgorithm,
    #[error("holds an RSA key that is damaged or not of 2048, 3072 or 4096 bits ({0})")]
    BadRsaKey(String),
    #[error("holds an ECDSA key without its public half, which `openssl ec -conv_form uncompressed` adds")]
    NoPublicHalf,
    #[error("holds {0} PEM certificates, where exactly one is needed")]
    CertificateCount(usize),
    #[error("holds a certificate that is damaged")]
    DamagedCertificate,
    #[error("holds a key that does not belong to the certificate")]
    Mismatched,
}

/// A file, and the flag that named it.
#[derive(Clone)]
pub(super) struct FlagFile {
    pub flag: String,
    pub path: PathBuf,
}

impl FlagFile {
    pub(super) fn read(&self) -> Result<Vec<u8>, FlagError> {
        std::fs::read(&self.path).map_err(|error| self.refuse(format!("cannot be read: {error}")))
    }

    pub(super) fn refuse(&self, problem: impl std::fmt::Display) -> FlagError {
        FlagError::new(&self.flag, format!("{:?} {problem}", self.path))
    }
}

impl Request {
    pub(crate) fn from_pem(text: &[u8]) -> Result<Self, request::Malformed> {
        match blocks(text).as_deref() {
            Ok([(SectionKind::Csr, der)]) if occurrences(text, "-----BEGIN") == 1 => Self::from_der(der),
            _ => Err(request::Malformed::Pem),
        }
    }
}

/// The PEM blocks of the known kinds. Anything around them is passed over.
fn blocks(text: &[u8]) -> Result<Vec<(SectionKind, Vec<u8>)>, Unusable> {
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    <(SectionKind, Vec<u8>)>::pem_slice_iter(text).collect::<Result<_, _>>().map_err(|_| Unusable::NotPem)
}

fn occurrences(text: &[u8], phrase: &str) -> usize {
    text.windows(phrase.len()).filter(|window| *window == phrase.as_bytes()).count()
}

#[cfg(test)]
pub(super) fn sample_path(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../testdata/pki").join(name)
}

#[cfg(test)]
pub(super) fn sample(name: &str) -> Vec<u8> {
    std::fs::read(sample_path(name)).unwrap()
}
