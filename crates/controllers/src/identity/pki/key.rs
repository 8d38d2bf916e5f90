//! A private key, from any of the PEM forms that Go reads: PKCS #1, SEC 1 and PKCS #8.

use ring::{
    error::Unspecified,
    rand::SystemRandom,
    signature::{self, EcdsaKeyPair, EcdsaSigningAlgorithm, Ed25519KeyPair, KeyPair, RsaKeyPair},
};
use rustls::pki_types::pem::SectionKind;
use yasna::{ASN1Result, BERReaderSeq, DERWriter, Tag, models::ObjectIdentifier};

use super::{Unusable, blocks, occurrences};

const RSA: &[u64] = &[1, 2, 840, 113_549, 1, 1, 1];
const RSA_WITH_SHA256: &[u64] = &[1, 2, 840, 113_549, 1, 1, 11];
const ELLIPTIC: &[u64] = &[1, 2, 840, 10045, 2, 1];
const ED25519: &[u64] = &[1, 3, 101, 112];

/// Each curve signs with the hash of its own size, in one encoding for certificates and another for tokens.
struct Curve {
    id: &'static [u64],
    scalar_bytes: usize,
    x509_id: &'static [u64],
    x509: &'static EcdsaSigningAlgorithm,
    jws_name: &'static str,
    jws: &'static EcdsaSigningAlgorithm,
}

static CURVES: [Curve; 2] = [
    Curve {
        id: &[1, 2, 840, 10045, 3, 1, 7],
        scalar_bytes: 32,
        x509_id: &[1, 2, 840, 10045, 4, 3, 2],
        x509: &signature::ECDSA_P256_SHA256_ASN1_SIGNING,
        jws_name: "ES256",
        jws: &signature::ECDSA_P256_SHA256_FIXED_SIGNING,
    },
    Curve {
        id: &[1, 3, 132, 0, 34],
        scalar_bytes: 48,
        x509_id: &[1, 2, 840, 10045, 4, 3, 3],
        x509: &signature::ECDSA_P384_SHA384_ASN1_SIGNING,
        jws_name: "ES384",
        jws: &signature::ECDSA_P384_SHA384_FIXED_SIGNING,
    },
];

pub(crate) struct PrivateKey(Pair);

enum Pair {
    Rsa(Box<RsaKeyPair>),
    Ecdsa { curve: &'static Curve, x509: Box<EcdsaKeyPair>, jws: Box<EcdsaKeyPair> },
    Ed25519(Box<Ed25519KeyPair>),
}

impl PrivateKey {
    /// The first key in `text`. `public` is its public half, if that is known from a certificate.
    pub(in crate::identity) fn from_pem(text: &[u8], public: Option<&[u8]>) -> Result<Self, Unusable> {
        let parse = |(kind, der): (SectionKind, Vec<u8>)| match kind {
            SectionKind::RsaPrivateKey => Some(Pair::pkcs1(&der)),
            SectionKind::EcPrivateKey => Some(Pair::sec1(&der, None, public)),
            SectionKind::PrivateKey => Some(Pair::pkcs8(&der, public)),
            _ => None,
        };
        let pair = blocks(text).and_then(|blocks| blocks.into_iter().find_map(parse).unwrap_or(Err(Unusable::NoKey)));
        let key =
            Self(pair.map_err(|error| if occurrences(text, "ENCRYPTED") > 0 { Unusable::Encrypted } else { error })?);
        if public.is_some_and(|public| public != key.public()) { Err(Unusable::Mismatched) } else { Ok(key) }
    }

    /// The public half, as a DER `SubjectPublicKeyInfo`.
    pub(crate) fn public_key_info(&self) -> Vec<u8> {
        yasna::construct_der(|der| {
            der.write_sequence(|info| {
                match &self.0 {
                    Pair::Rsa(_) => write_algorithm(info.next(), RSA, None),
                    Pair::Ecdsa { curve, .. } => write_algorithm(info.next(), ELLIPTIC, Some(curve.id)),
                    Pair::Ed25519(_) => write_algorithm(info.next(), ED25519, None),
                }
                info.next().write_bitvec_bytes(self.public(), self.public().len() * 8);
            });
        })
    }

    /// Writes the `AlgorithmIdentifier` of [`Self::sign_certificate`].
    pub(super) fn write_signature_algorithm(&self, der: DERWriter) {
        let id = match &self.0 {
            Pair::Rsa(_) => RSA_WITH_SHA256,
            Pair::Ecdsa { curve, .. } => curve.x509_id,
            Pair::Ed25519(_) => ED25519,
        };
        write_algorithm(der, id, None);
    }

    pub(super) fn sign_certificate(&self, message: &[u8]) -> Result<Vec<u8>, Unspecified> {
        let random = SystemRandom::new();
        match &self.0 {
            Pair::Rsa(pair) => {
                let mut signature = vec![0; pair.public().modulus_len()];
                pair.sign(&signature::RSA_PKCS1_SHA256, &random, message, &mut signature).map(|()| signature)
            }
            Pair::Ecdsa { x509, .. } => Ok(x509.sign(&random, message)?.as_ref().to_vec()),
            Pair::Ed25519(pair) => Ok(pair.sign(message).as_ref().to_vec()),
        }
    }

    /// The JWS name for [`Self::sign_token`], if the API server can verify such a token.
    pub(crate) fn token_algorithm(&self) -> Option<&'static str> {
        match &self.0 {
            Pair::Rsa(_) => Some("RS256"),
            Pair::Ecdsa { curve, .. } => Some(curve.jws_name),
            Pair::Ed25519(_) => None,
        }
    }

    pub(crate) fn sign_token(&self, message: &[u8]) -> Result<Vec<u8>, Unspecified> {
        match &self.0 {
            Pair::Ecdsa { jws, .. } => Ok(jws.sign(&SystemRandom::new(), message)?.as_ref().to_vec()),
            Pair::Rsa(_) | Pair::Ed25519(_) => self.sign_certificate(message),
        }
    }

    fn public(&self) -> &[u8] {
        match &self.0 {
            Pair::Rsa(pair) => pair.public().as_ref(),
            Pair::Ecdsa { x509, .. } => x509.public_key().as_ref(),
            Pair::Ed25519(pair) => pair.public_key().as_ref(),
        }
    }
}

impl Pair {
    fn pkcs1(der: &[u8]) -> Result<Self, Unusable> {
        let pair = RsaKeyPair::from_der(der).map_err(|rejected| Unusable::BadRsaKey(rejected.to_string()))?;
        Ok(Self::Rsa(Box::new(pair)))
    }

    fn pkcs8(der: &[u8], public: Option<&[u8]>) -> Result<Self, Unusable> {
        let ((algorithm, parameters), inner) = read_fields(der, |fields| {
            fields.next().read_u8()?;
            let algorithm = fields
                .next()
                .read_sequence(|id| Ok((id.next().read_oid()?, id.read_optional(|value| value.read_der())?)))?;
            Ok((algorithm, fields.next().read_bytes()?))
        })?;
        match algorithm.components().as_slice() {
            RSA => Self::pkcs1(&inner),
            ELLIPTIC => Self::sec1(&inner, parameters, public),
            ED25519 => match Ed25519KeyPair::from_pkcs8_maybe_unchecked(der) {
                Ok(pair) => Ok(Self::Ed25519(Box::new(pair))),
                Err(_) => Err(Unusable::DamagedKey),
            },
            _ => Err(Unusable::UnknownAlgorithm),
        }
    }

    /// `parameters` name the curve, where a PKCS #8 wrapping has done so.
    fn sec1(der: &[u8], parameters: Option<Vec<u8>>, public: Option<&[u8]>) -> Result<Self, Unusable> {
        let (scalar, own_parameters, own_public) = read_fields(der, |fields| {
            fields.next().read_u8()?;
            let scalar = fields.next().read_bytes()?;
            let parameters = fields.read_optional(|field| field.read_tagged(Tag::context(0), |it| it.read_der()))?;
            let public =
                fields.read_optional(|field| field.read_tagged(Tag::context(1), |it| it.read_bitvec_bytes()))?;
            Ok((scalar, parameters, public.map(|(bytes, _)| bytes)))
        })?;
        let id = parameters.or(own_parameters).and_then(|der| yasna::parse_der(&der, |id| id.read_oid()).ok());
        let curve = id.and_then(|id| CURVES.iter().find(|curve| id.components() == curve.id));
        let curve = curve.ok_or(Unusable::UnknownAlgorithm)?;

        // Some writers strip the scalar's leading zeros, and some add one.
        let digits = &scalar[scalar.iter().take_while(|byte| **byte == 0).count()..];
        let scalar = [&vec![0; curve.scalar_bytes.saturating_sub(digits.len())][..], digits].concat();
        // ring cannot derive the public half, nor expand a compressed one, but it does check the one that it is given.
        let own_public = own_public.filter(|point| point.len() > 2 * curve.scalar_bytes);
        let point = own_public.as_deref().or(public).ok_or(Unusable::NoPublicHalf)?;
        let pair = |algorithm| {
            let pair = EcdsaKeyPair::from_private_key_and_public_key(algorithm, &scalar, point, &SystemRandom::new());
            pair.map(Box::new)
                .map_err(|_| if own_public.is_some() { Unusable::DamagedKey } else { Unusable::Mismatched })
        };
        Ok(Self::Ecdsa { curve, x509: pair(curve.x509)?, jws: pair(curve.jws)? })
    }
}

/// Reads the first fields of a sequence, and passes over the rest.
fn read_fields<T>(der: &[u8], read: impl FnOnce(&mut BERReaderSeq) -> ASN1Result<T>) -> Result<T, Unusable> {
    let all = |fields: &mut BERReaderSeq| {
        let first = read(fields)?;
        while fields.read_optional(|field| field.read_der())?.is_some() {}
        Ok(first)
    };
    yasna::parse_der(der, |sequence| sequence.read_sequence(all)).map_err(|_| Unusable::DamagedKey)
}

fn write_algorithm(der: DERWriter, id: &[u64], curve: Option<&[u64]>) {
    der.write_sequence(|algorithm| {
        algorithm.next().write_oid(&ObjectIdentifier::from_slice(id));
        match curve {
            Some(curve) => algorithm.next().write_oid(&ObjectIdentifier::from_slice(curve)),
            None if matches!(id, RSA | RSA_WITH_SHA256) => algorithm.next().write_null(),
            None => {}
        }
    });
}

#[cfg(test)]
mod tests {
    use super::{super::sample, *};

    fn public_half(text: &[u8]) -> Result<Vec<u8>, Unusable> {
        PrivateKey::from_pem(text, None).map(|key| key.public_key_info())
    }

    #[test]
    fn every_form_gives_the_key_of_its_certificate() {
        for name in ["rsa.pkcs1", "rsa.pkcs8", "p256.sec1", "p256.pkcs8", "p384.sec1", "ed25519.pkcs8"] {
            let certificate = sample(&format!("{}.crt", name.split_once('.').unwrap().0));
            let der = blocks(&certificate).unwrap().remove(0).1;
            let expected = x509_parser::parse_x509_certificate(&der).unwrap().1.public_key().raw.to_vec();
            let text = String::from_utf8(sample(&format!("{name}.key"))).unwrap();
            let spellings = [
                text.clone(),
                format!("\u{feff}{}", text.replace('\n', "\r\n")),
                text.replace('\n', " \n\n"),
                format!("Bag Attributes\n{}{}", String::from_utf8_lossy(&certificate), text.trim_end()),
            ];
            for spelling in spellings {
                assert_eq!(public_half(spelling.as_bytes()).as_ref(), Ok(&expected), "{name}");
            }
        }
    }

    #[test]
    fn a_key_of_no_use_says_why() {
        let cases = [
            ("p256.crt", Unusable::NoKey),
            ("p256.encrypted.key", Unusable::Encrypted),
            ("p256.bare.key", Unusable::NoPublicHalf),
            ("p521.sec1.key", Unusable::UnknownAlgorithm),
        ];
        for (name, expected) in cases {
            assert_eq!(public_half(&sample(name)), Err(expected), "{name}");
        }
        assert_eq!(public_half(&sample("rsa.pkcs1.key")[..200]), Err(Unusable::NotPem));
    }

    #[test]
    fn no_damage_causes_a_panic_or_yields_another_key() {
        for name in ["p256.sec1.key", "p256.pkcs8.key"] {
            let (intact, block) =
                (public_half(&sample(name)).unwrap(), pem::parse_many(sample(name)).unwrap().pop().unwrap());
            for at in 0..block.contents().len() {
                let mut der = block.contents().to_vec();
                der[at] ^= 0x41;
                let damaged = pem::encode(&pem::Pem::new(block.tag(), der));
                assert!(public_half(damaged.as_bytes()).ok().is_none_or(|key| key == intact), "{name} at {at}");
            }
        }
    }
}
