//! Who a caller of the secure port is: by a proxy's word, by a certificate, or by a token.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result};
use http::{HeaderMap, header::AUTHORIZATION};
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use kube::{Api, api::PostParams};
use percent_encoding::percent_decode_str;
use rustls::pki_types::CertificateDer;
use sha2::{Digest, Sha256};
use shoal_controllers::settings::FlagError;

use super::{
    SecureFlags,
    flags::ProxyRules,
    trust::{Trust, TrustSource},
    ttl_cache::TtlCache,
    user::User,
};

pub(super) struct Authenticator {
    trust: TrustSource,
    reviews: Option<Api<TokenReview>>,
    /// By the token's hash.
    holders: TtlCache<Vec<u8>, Option<User>>,
    remembered_for: Duration,
}

impl Authenticator {
    pub fn new(flags: &SecureFlags, client: Option<kube::Client>) -> Result<Self, FlagError> {
        Ok(Self {
            trust: TrustSource::new(flags, client.clone())?,
            reviews: client.map(Api::all),
            holders: TtlCache::new(),
            remembered_for: flags.authentication_token_webhook_cache_ttl,
        })
    }

    /// `None` if the caller showed credentials and none is good. One who showed none that we can judge is anonymous.
    pub async fn identify(&self, headers: &HeaderMap, chain: &[CertificateDer<'_>]) -> Result<Option<User>> {
        let mut rejected = false;
        if !chain.is_empty() {
            let Trust { clients, proxies } = &*self.trust.current().await?;
            let proxied = proxies.as_ref().and_then(|(authorities, rules)| {
                authorities.subject(chain).and_then(|proxy| vouched_for(&proxy.name, rules, headers))
            });
            if let Some(user) = proxied.or_else(|| clients.as_ref()?.subject(chain)) {
                return Ok(Some(user.authenticated()));
            }
            rejected = clients.is_some() || proxies.is_some();
        }
        match (bearer_token(headers), &self.reviews) {
            (Some(token), Some(reviews)) => self.holder(token, reviews).await,
            _ => Ok((!rejected).then(User::anonymous)),
        }
    }

    async fn holder(&self, token: &str, reviews: &Api<TokenReview>) -> Result<Option<User>> {
        let hash = Sha256::digest(token).to_vec();
        if let Some(holder) = self.holders.get(&hash) {
            return Ok(holder);
        }
        let spec = TokenReviewSpec { token: Some(token.into()), audiences: None };
        let review = TokenReview { spec, ..Default::default() };
        let review = reviews.create(&PostParams::default(), &review).await.context("no TokenReview")?;
        let holder = review.status.filter(|status| status.authenticated == Some(true)).and_then(|status| {
            let user = status.user?;
            let (groups, extra) = (user.groups.unwrap_or_default(), user.extra.unwrap_or_default());
            Some(User { name: user.username?, uid: user.uid, groups, extra }.authenticated())
        });
        Ok(self.holders.keep(hash, holder, self.remembered_for))
    }
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let mut words = headers.get(AUTHORIZATION)?.to_str().ok()?.split_whitespace();
    words.next().filter(|scheme| scheme.eq_ignore_ascii_case("bearer")).and(words.next())
}

/// The caller for whom a proxy speaks, if it may and does.
fn vouched_for(proxy: &str, rules: &ProxyRules, headers: &HeaderMap) -> Option<User> {
    let mut allowed = rules.allowed_names.iter().filter(|name| !name.is_empty()).peekable();
    if allowed.peek().is_some() && !allowed.any(|name| name == proxy) {
        return None;
    }
    let text = |value: &http::HeaderValue| String::from_utf8_lossy(value.as_bytes()).into_owned();
    let values = |names: &[String]| -> Vec<String> {
        names.iter().flat_map(|name| headers.get_all(name)).filter(|value| !value.is_empty()).map(text).collect()
    };
    let mut extra = BTreeMap::<_, Vec<_>>::new();
    for prefix in rules.extra_prefixes.iter().filter(|prefix| !prefix.is_empty()).map(|it| it.to_ascii_lowercase()) {
        for (name, value) in headers {
            if let Some(key) = name.as_str().strip_prefix(&prefix) {
                extra.entry(percent_decode_str(key).decode_utf8_lossy().into_owned()).or_default().push(text(value));
            }
        }
    }
    let [name, uid] = [&rules.username_headers, &rules.uid_headers].map(|names| values(names).into_iter().next());
    Some(User { name: name?, uid, groups: values(&rules.group_headers), extra })
}

#[test]
fn only_an_allowed_proxy_speaks_for_a_caller() {
    let one = |text: &str| vec![text.to_owned()];
    let rules = ProxyRules {
        allowed_names: one("front"),
        username_headers: one("X-User"),
        uid_headers: Vec::new(),
        group_headers: one("X-Group"),
        extra_prefixes: one("X-Extra-"),
    };
    let mut headers = HeaderMap::new();
    assert_eq!(vouched_for("front", &rules, &headers), None);
    for (name, value) in [("x-user", "ada"), ("x-group", "a"), ("x-group", "b"), ("x-extra-k%2fv", "1")] {
        headers.append(name, value.parse().unwrap());
    }
    let groups = vec!["a".into(), "b".into()];
    let ada = User { name: "ada".into(), uid: None, groups, extra: [("k/v".into(), one("1"))].into() };
    assert_eq!(vouched_for("front", &rules, &headers), Some(ada));
    assert_eq!(vouched_for("other", &rules, &headers), None);
}
