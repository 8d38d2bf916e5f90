//! Issues certificates with the fields and extensions that stock gives them.

use jiff::{SignedDuration, Timestamp};
use ring::rand::{SecureRandom, SystemRandom};
use rustls::pki_types::pem::SectionKind;
use x509_parser::{extensions::ParsedExtension, parse_x509_certificate};
use yasna::{
    DERWriter, DERWriterSeq, Tag,
    models::{ObjectIdentifier, TaggedDerValue},
    tags,
};

use super::{AltName, PrivateKey, Request, Unusable, blocks, request::SUBJECT_ALT_NAME, usage::Usages};

const KEY_USAGE: &[u64] = &[2, 5, 29, 15];
const BASIC_CONSTRAINTS: &[u64] = &[2, 5, 29, 19];
const AUTHORITY_KEY_ID: &[u64] = &[2, 5, 29, 35];
const EXTENDED_KEY_USAGE: &[u64] = &[2, 5, 29, 37];

/// A certificate begins this long ago, for the sake of clocks that are behind.
const BACKDATING: SignedDuration = SignedDuration::from_mins(5);

/// From this lifetime on, the backdating counts as part of it.
const LONG_LIFETIME: SignedDuration = SignedDuration::from_hours(8);

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum IssueError {
    #[error("the signer's own certificate expired at {0}")]
    Expired(Timestamp),
    #[error("{0:?} is not a known usage")]
    UnknownUsage(String),
    #[error("the key did not sign")]
    Crypto,
}

impl From<ring::error::Unspecified> for IssueError {
    fn from(_: ring::error::Unspecified) -> Self {
        Self::Crypto
    }
}

/// What is needed of a CA's certificate.
pub(super) struct Issuer {
    name: Vec<u8>,
    key_id: Option<Vec<u8>>,
    public_key: Vec<u8>,
    expiry: Timestamp,
}

impl Issuer {
    pub(super) fn from_pem(text: &[u8]) -> Result<Self, Unusable> {
        match certificates(text)?.as_slice() {
            [der] => Self::from_der(der).ok_or(Unusable::DamagedCertificate),
            others => Err(Unusable::CertificateCount(others.len())),
        }
    }

    fn from_der(der: &[u8]) -> Option<Self> {
        let (_, certificate) = parse_x509_certificate(der).ok()?;
        let key_id = certificate.extensions().iter().find_map(|extension| match extension.parsed_extension() {
            ParsedExtension::SubjectKeyIdentifier(id) => Some(id.0.to_vec()),
            _ => None,
        });
        Some(Self {
            name: certificate.subject().as_raw().to_vec(),
            key_id,
            public_key: certificate.public_key().subject_public_key.data.to_vec(),
            // The year 9999, which means never, ends a day after the last timestamp.
            expiry: Timestamp::from_second(certificate.validity().not_after.timestamp()).unwrap_or(Timestamp::MAX),
        })
    }

    /// When a certificate that is issued `now` begins and ends. None outlives its issuer.
    fn validity(&self, now: Timestamp, lifetime: SignedDuration) -> Result<[Timestamp; 2], IssueError> {
        if now >= self.expiry {
            return Err(IssueError::Expired(self.expiry));
        }
        let start = now - BACKDATING;
        let end = if lifetime < LONG_LIFETIME { now } else { start }.checked_add(lifetime).unwrap_or(Timestamp::MAX);
        Ok([start, end.min(self.expiry)])
    }
}

/// When the first of the certificates in `text` expires.
pub(crate) fn expiry_of(text: &[u8]) -> Option<Timestamp> {
    Some(Issuer::from_der(certificates(text).ok()?.first()?)?.expiry)
}

fn certificates(text: &[u8]) -> Result<Vec<Vec<u8>>, Unusable> {
    Ok(blocks(text)?.into_iter().filter(|(kind, _)| *kind == SectionKind::Certificate).map(|(_, der)| der).collect())
}

/// A CA's certificate, with the key that belongs to it.
pub(crate) struct Authority {
    issuer: Issuer,
    key: PrivateKey,
}

impl Authority {
    pub(super) fn new(issuer: Issuer, key_pem: &[u8]) -> Result<Self, Unusable> {
        Ok(Self { key: PrivateKey::from_pem(key_pem, Some(&issuer.public_key))?, issuer })
    }

    /// A certificate, as PEM, for the request's key and names. It is never that of a CA.
    pub(crate) fn issue(
        &self,
        request: &Request,
        usages: &[String],
        lifetime: SignedDuration,
        now: Timestamp,
    ) -> Result<String, IssueError> {
        let usages = Usages::named(usages).map_err(|name| IssueError::UnknownUsage(name.to_owned()))?;
        let validity = self.issuer.validity(now, lifetime)?;
        let mut serial = [0; 16];
        SystemRandom::new().fill(&mut serial)?;

        let content = sequence(|fields| {
            fields.next().write_tagged(Tag::context(0), |version| version.write_u8(2));
            fields.next().write_bigint_bytes(&serial, true);
            self.key.write_signature_algorithm(fields.next());
            fields.next().write_der(&self.issuer.name);
            fields.next().write_sequence(|times| validity.into_iter().for_each(|time| write_time(times.next(), time)));
            request.write_subject(fields.next());
            fields.next().write_der(&request.public_key_info);
            fields.next().write_tagged(Tag::context(3), |der| {
                der.write_sequence(|extensions| self.write_extensions(extensions, request, &usages));
            });
        });
        let signature = self.key.sign_certificate(&content)?;
        let certificate = sequence(|fields| {
            fields.next().write_der(&content);
            self.key.write_signature_algorithm(fields.next());
            fields.next().write_bitvec_bytes(&signature, signature.len() * 8);
        });
        let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
        Ok(pem::encode_config(&pem::Pem::new("CERTIFICATE", certificate), config))
    }

    fn write_extensions(&self, extensions: &mut DERWriterSeq, request: &Request, usages: &Usages) {
        let mut add = |id: &[u64], critical: bool, value: &dyn Fn(DERWriter)| {
            extensions.next().write_sequence(|extension| {
                extension.next().write_oid(&ObjectIdentifier::from_slice(id));
                if critical {
                    extension.next().write_bool(true);
                }
                extension.next().write_bytes(&yasna::construct_der(value));
            });
        };
        if usages.has_key_usage() {
            add(KEY_USAGE, true, &|der| usages.write_key_usage(der));
        }
        if usages.has_purposes() {
            add(EXTENDED_KEY_USAGE, false, &|der| usages.write_purposes(der));
        }
        add(BASIC_CONSTRAINTS, true, &|der| der.write_sequence(|_| {}));
        if let Some(id) = &self.issuer.key_id {
            let id = TaggedDerValue::from_tag_and_bytes(Tag::context(0), id.clone());
            add(AUTHORITY_KEY_ID, false, &|der| der.write_sequence(|fields| fields.next().write_tagged_der(&id)));
        }
        if AltName::ALL.into_iter().any(|kind| request.has(kind)) {
            add(SUBJECT_ALT_NAME, !request.has_subject(), &|der| request.write_alt_names(der));
        }
    }
}

fn sequence(write: impl FnOnce(&mut DERWriterSeq)) -> Vec<u8> {
    yasna::construct_der(|der| der.write_sequence(write))
}

/// X.509 writes the years before 2050 with two digits.
fn write_time(der: DERWriter, time: Timestamp) {
    let text = time.strftime("%Y%m%d%H%M%SZ").to_string();
    let (tag, skip) = if text.as_str() < "2050" { (tags::TAG_UTCTIME, 2) } else { (tags::TAG_GENERALIZEDTIME, 0) };
    der.write_tagged_der(&TaggedDerValue::from_tag_and_bytes(tag, text.bytes().skip(skip).collect()));
}

#[cfg(test)]
mod tests {
    use super::{super::sample, *};

    const HOUR: SignedDuration = SignedDuration::from_hours(1);

    fn authority(certificate: &str, key: &str) -> Result<Authority, Unusable> {
        Authority::new(Issuer::from_pem(&sample(certificate))?, &sample(key))
    }

    fn issue(authority: &Authority, usages: &[&str], now: &str) -> Result<String, IssueError> {
        let usages: Vec<_> = usages.iter().map(|usage| (*usage).to_owned()).collect();
        authority.issue(&Request::from_pem(&sample("greedy.csr")).unwrap(), &usages, HOUR, now.parse().unwrap())
    }

    #[test]
    fn each_kind_of_key_signs_what_its_certificate_verifies() {
        for name in ["rsa.pkcs1", "p256.sec1", "p256.bare", "p384.sec1", "ed25519.pkcs8"] {
            let file = format!("{}.crt", name.split_once('.').unwrap().0);
            let authority = authority(&file, &format!("{name}.key")).unwrap();
            let issued = issue(&authority, &["signing", "decipher only", "s/mime"], "2030-01-01T00:00:00Z").unwrap();
            let ders = [issued.into_bytes(), sample(&file)].map(|text| certificates(&text).unwrap().remove(0));
            let [leaf, root] = ders.each_ref().map(|der| parse_x509_certificate(der).unwrap().1);
            leaf.verify_signature(Some(root.public_key())).unwrap();
            assert!(leaf.issuer() == root.subject() && !leaf.is_ca(), "{name}");
            assert_eq!(leaf.key_usage().unwrap().unwrap().value.flags, 0x101);
            assert!(leaf.extended_key_usage().unwrap().unwrap().value.email_protection);
        }
    }

    #[test]
    fn a_key_must_belong_to_the_one_certificate() {
        for key in ["rsa.pkcs1.key", "p256.sec1.key", "p256.bare.key"] {
            assert_eq!(authority("p384.crt", key).err(), Some(Unusable::Mismatched), "{key}");
        }
        let chain = [sample("rsa.crt"), sample("p256.crt")].concat();
        assert_eq!(Issuer::from_pem(&chain).err(), Some(Unusable::CertificateCount(2)));
    }

    #[test]
    fn a_lifetime_is_backdated_and_ends_with_the_issuer_s() {
        let issuer = Issuer::from_pem(&sample("p256.crt")).unwrap();
        let now = issuer.expiry - HOUR * 100;
        assert_eq!(issuer.validity(now, HOUR), Ok([now - BACKDATING, now + HOUR]));
        assert_eq!(issuer.validity(now, HOUR * 8), Ok([now - BACKDATING, now + HOUR * 8 - BACKDATING]));
        assert_eq!(issuer.validity(now, SignedDuration::MAX), Ok([now - BACKDATING, issuer.expiry]));
        assert_eq!(issuer.validity(issuer.expiry, HOUR), Err(IssueError::Expired(issuer.expiry)));
    }

    #[test]
    fn times_on_both_sides_of_2050_are_read_back() {
        let authority = authority("p256.crt", "p256.pkcs8.key").unwrap();
        for now in ["2049-12-31T22:59:59Z", "2049-12-31T23:00:00Z"] {
            let issued = issue(&authority, &["any"], now).unwrap();
            assert_eq!(expiry_of(issued.as_bytes()), Some(now.parse::<Timestamp>().unwrap() + HOUR));
        }
    }

    #[test]
    fn an_unknown_usage_is_not_passed_over() {
        let refusal = issue(&authority("p256.crt", "p256.pkcs8.key").unwrap(), &["novel"], "2030-01-01T00:00:00Z");
        assert_eq!(refusal, Err(IssueError::UnknownUsage("novel".into())));
    }
}
