//! What a caller of the secure port may read.

use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::authorization::v1::{NonResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec};
use kube::{Api, api::PostParams};

use super::{SecureFlags, ttl_cache::TtlCache, user::User};

/// Allowed everything, even while the API server is down.
const SUPERUSERS: &str = "system:masters";

pub(super) struct Authorizer {
    open_paths: Vec<String>,
    reviews: Option<Api<SubjectAccessReview>>,
    /// By user, verb and path.
    verdicts: TtlCache<(User, String, String), bool>,
    allowed_for: Duration,
    denied_for: Duration,
}

impl Authorizer {
    pub fn new(flags: &SecureFlags, client: Option<kube::Client>) -> Self {
        Self {
            open_paths: flags.authorization_always_allow_paths.clone(),
            reviews: client.map(Api::all),
            verdicts: TtlCache::new(),
            allowed_for: flags.authorization_webhook_cache_authorized_ttl,
            denied_for: flags.authorization_webhook_cache_unauthorized_ttl,
        }
    }

    /// Whether anyone may read `path`.
    pub fn is_open(&self, path: &str) -> bool {
        self.open_paths.iter().any(|pattern| matches(pattern, path))
    }

    pub async fn allows(&self, user: &User, verb: &str, path: &str) -> Result<bool> {
        if user.groups.iter().any(|group| group == SUPERUSERS) {
            return Ok(true);
        }
        let Some(reviews) = &self.reviews else { return Ok(false) };
        let question = (user.clone(), verb.to_owned(), path.to_owned());
        if let Some(allowed) = self.verdicts.get(&question) {
            return Ok(allowed);
        }
        let (User { name, uid, groups, extra }, verb, path) = question.clone();
        let spec = SubjectAccessReviewSpec {
            user: Some(name),
            uid,
            groups: Some(groups),
            extra: Some(extra),
            non_resource_attributes: Some(NonResourceAttributes { path: Some(path), verb: Some(verb) }),
            ..Default::default()
        };
        let review = SubjectAccessReview { spec, ..Default::default() };
        let review = reviews.create(&PostParams::default(), &review).await.context("no SubjectAccessReview")?;
        let allowed = review.status.is_some_and(|status| status.allowed);
        Ok(self.verdicts.keep(question, allowed, if allowed { self.allowed_for } else { self.denied_for }))
    }
}

/// The first slash of either is optional.
fn matches(pattern: &str, path: &str) -> bool {
    let [bare, path] = [pattern, path].map(|text| text.strip_prefix('/').unwrap_or(text));
    !pattern.is_empty() && bare.strip_suffix('*').map_or(bare == path, |start| path.starts_with(start))
}

#[test]
fn an_open_path_is_exact_unless_it_ends_in_a_star() {
    assert!(matches("/healthz", "/healthz") && matches("healthz", "/healthz") && matches("/met*", "/metrics"));
    assert!(!matches("/healthz", "/healthz/../metrics") && !matches("", "/") && !matches("/healthz/*", "/metrics"));
}
