//! Signs the tokens, which never expire and are valid for as long as their Secret holds them.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use serde_json::json;
use sha2::{Digest, Sha256};
use shoal_runtime::{Error, Meta, Result};

use crate::{
    identity::pki::{FlagFile, PrivateKey},
    settings::FlagError,
};

/// Its key is read once. The API server does not reload the keys that it verifies with either.
pub(super) struct TokenSigner {
    key: PrivateKey,
    header: String,
}

impl TokenSigner {
    pub(super) fn open(file: &FlagFile) -> Result<Self, FlagError> {
        let key = PrivateKey::from_pem(&file.read()?, None).map_err(|problem| file.refuse(problem))?;
        let algorithm =
            key.token_algorithm().ok_or_else(|| file.refuse("holds a key that is neither RSA nor ECDSA"))?;
        // The API server finds its copy of the key by this digest.
        let header = json!({"alg": algorithm, "kid": BASE64.encode(Sha256::digest(key.public_key_info()))});
        Ok(Self { key, header: BASE64.encode(header.to_string()) })
    }

    pub(super) fn sign(&self, account: &Meta, secret: &str) -> Result<String> {
        let claims = json!({
            "iss": "kubernetes/serviceaccount",
            "kubernetes.io/serviceaccount/namespace": account.namespace,
            "kubernetes.io/serviceaccount/secret.name": secret,
            "kubernetes.io/serviceaccount/service-account.name": account.name,
            "kubernetes.io/serviceaccount/service-account.uid": account.uid,
            "sub": format!("system:serviceaccount:{}:{}", account.namespace, account.name),
        });
        let signed = format!("{}.{}", self.header, BASE64.encode(claims.to_string()));
        let signature = self.key.sign_token(signed.as_bytes()).map_err(|_| Error::failed("the key did not sign"))?;
        Ok(format!("{signed}.{}", BASE64.encode(signature)))
    }
}

#[cfg(test)]
mod tests {
    use ring::signature::{self, UnparsedPublicKey, VerificationAlgorithm};
    use x509_parser::{prelude::FromDer, x509::SubjectPublicKeyInfo};

    use super::*;
    use crate::identity::pki::sample_path;

    fn open(name: &str) -> Result<TokenSigner, FlagError> {
        TokenSigner::open(&FlagFile { flag: "key".into(), path: sample_path(name) })
    }

    #[test]
    fn a_token_is_signed_as_its_header_says() {
        let cases: [(&str, &str, &'static dyn VerificationAlgorithm); 3] = [
            ("rsa.pkcs1.key", "RS256", &signature::RSA_PKCS1_2048_8192_SHA256),
            ("p256.sec1.key", "ES256", &signature::ECDSA_P256_SHA256_FIXED),
            ("p384.sec1.key", "ES384", &signature::ECDSA_P384_SHA384_FIXED),
        ];
        for (file, name, algorithm) in cases {
            let signer = open(file).unwrap();
            let token = signer.sign(&Meta::default(), "secret").unwrap();
            let header = BASE64.decode(token.split_once('.').unwrap().0).unwrap();
            assert_eq!(serde_json::from_slice::<serde_json::Value>(&header).unwrap()["alg"], name);
            let (info, (signed, signature)) = (signer.key.public_key_info(), token.rsplit_once('.').unwrap());
            let public = SubjectPublicKeyInfo::from_der(&info).unwrap().1.subject_public_key.data;
            UnparsedPublicKey::new(algorithm, public)
                .verify(signed.as_bytes(), &BASE64.decode(signature).unwrap())
                .unwrap();
        }
        assert!(open("ed25519.pkcs8.key").is_err());
    }
}
