//! Signs the public `cluster-info` with each bootstrap token, so that a node that has only a token can trust it.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use ring::hmac;
use serde::Deserialize;
use serde_json::json;
use shoal_runtime::{
    Cache, Change, Context, Controller, Meta, Object, ObjectKey, Registration, Resource, Result, Role, Scope,
};

use super::BootstrapToken;
use crate::identity::{
    config_map::{CONFIG_MAP, Content},
    expiry_cleaner::Expiring,
};

/// The token's id follows.
const SIGNATURE_PREFIX: &str = "jws-kubeconfig-";

pub(crate) fn register() -> Registration {
    Registration::new(|setup| BootstrapSigner {
        info: setup.watch_primary(),
        tokens: setup.watch(|_: Change<&BootstrapToken>, keys| keys.add(ObjectKey::new("kube-public", "cluster-info"))),
    })
}

struct BootstrapSigner {
    info: Cache<ClusterInfo>,
    tokens: Cache<BootstrapToken>,
}

impl Controller for BootstrapSigner {
    const NAME: &'static str = "bootstrap-signer";
    const ACCOUNT: Option<&'static str> = Some(Self::NAME);
    const SCOPE: Scope = Scope::Role(Role::Housekeeping);

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let Some(info) = self.info.get(key) else { return Ok(()) };
        let Some(kubeconfig) = info.content.data.get("kubeconfig") else { return Ok(()) };
        let mut data = info.content.data.clone();
        data.extract(|key| key.starts_with(SIGNATURE_PREFIX));
        for token in self.tokens.all() {
            match token.expiry() {
                Some(expiry) if expiry <= cx.now() => continue,
                Some(expiry) => cx.wake_at(expiry),
                None => {}
            }
            if let Some((id, signature)) = sign(&token, kubeconfig) {
                data.insert(format!("{SIGNATURE_PREFIX}{id}"), signature);
            }
        }
        if data == info.content.data {
            return Ok(());
        }
        cx.api::<ClusterInfo>().update(&info.metadata, &info.content.with_data(data)).await.map(drop)
    }
}

/// The token's id and a JWS with its payload left out, if the token is well formed and meant for signing.
fn sign<'a>(token: &'a BootstrapToken, payload: &str) -> Option<(&'a str, String)> {
    let (id, secret) = (token.metadata.name.strip_prefix("bootstrap-token-")?, token.data.get("token-secret"));
    let well_formed = id.len() == 6 && id.bytes().all(|byte| byte.is_ascii_alphanumeric()) && !secret.is_empty();
    if !well_formed
        || token.data.get("token-id") != id.as_bytes()
        || token.data.get("usage-bootstrap-signing") != b"true"
    {
        return None;
    }
    // kubeadm signs again and compares the text, so the header must be spelled just so.
    let header = BASE64.encode(json!({"alg": "HS256", "kid": id}).to_string());
    let signed = format!("{header}.{}", BASE64.encode(payload));
    let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &secret), signed.as_bytes());
    Some((id, format!("{header}..{}", BASE64.encode(signature))))
}

#[derive(Deserialize, Object, Resource)]
#[resource(kind = CONFIG_MAP, field_selector = "metadata.namespace=kube-public,metadata.name=cluster-info")]
struct ClusterInfo {
    metadata: Meta,
    #[serde(flatten)]
    content: Content,
}
