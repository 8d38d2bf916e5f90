//! Retires the tokens that old releases generated and nobody uses: after one period it marks them invalid, and after
//! another it deletes them.
//!
//! It sweeps once a day, as stock does, so whoever removes the mark to revive a token has time to use it. So rare a
//! sweep reads live, and needs no cache of Secrets or pods.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp, civil::Date, tz::TimeZone};
use serde::Deserialize;
use serde_json::{Value, json};
use shoal_runtime::{
    Cache, Context, Controller, Deletion, Meta, Object, ObjectKey, Patch, Query, Registration, Resource, Result, Role,
    Scope, TextMap, kinds::Pod,
};

use super::{ServiceAccount, TokenSecret};
use crate::{Settings, identity::config_map::CONFIG_MAP, settings::FlagError};

const LAST_USED: &str = "kubernetes.io/legacy-token-last-used";
const INVALID_SINCE: &str = "kubernetes.io/legacy-token-invalid-since";

const SWEEP_PERIOD: Duration = Duration::from_secs(24 * 60 * 60);

pub(crate) fn register(settings: &Settings) -> Result<Registration, FlagError> {
    let period = settings.identity.legacy_service_account_token_clean_up_period;
    if period.is_zero() {
        return Err(FlagError::new("legacy-service-account-token-clean-up-period", "the period must be positive"));
    }
    Ok(Registration::new(move |setup| {
        setup.require(&["list"], TokenSecret::KIND);
        setup.require(&["get"], ServiceAccount::KIND);
        setup.require(&["list"], Pod::KIND);
        Cleaner { period: period.try_into().unwrap_or(SignedDuration::MAX), tracking: setup.watch_primary() }
    }))
}

struct Cleaner {
    period: SignedDuration,
    tracking: Cache<Tracking>,
}

impl Controller for Cleaner {
    const NAME: &'static str = "legacy-serviceaccount-token-cleaner";
    const ACCOUNT: Option<&'static str> = Some("legacy-service-account-token-cleaner");
    const SCOPE: Scope = Scope::Role(Role::Housekeeping);

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        cx.wake_after(SWEEP_PERIOD);
        let now = cx.now();
        let cutoff = now.checked_sub(self.period).unwrap_or(Timestamp::MIN);
        // Until uses have been tracked for a whole period, a token with no label may be in use.
        let tracked_since = self.tracking.get(key).and_then(|tracking| date(tracking.data.get("since")?));
        if tracked_since.is_none_or(|since| since >= day_of(cutoff)) {
            return Ok(());
        }
        let query = Query { fields: TokenSecret::FIELD_SELECTOR.map(Into::into), ..Query::default() };
        let mut secrets = cx.api::<TokenSecret>().list(&query).await?;
        secrets.retain(|secret| step(&secret.metadata, cutoff).is_some());
        let mut outcome = Ok(());
        for neighbours in secrets.chunk_by(|a, b| a.metadata.namespace == b.metadata.namespace) {
            outcome = outcome.and(sweep(neighbours, cutoff, now, cx).await);
        }
        outcome
    }
}

/// Takes the next step for each of `secrets`, which share a namespace, unless somebody made it or a pod names it.
async fn sweep(secrets: &[TokenSecret], cutoff: Timestamp, now: Timestamp, cx: &Context) -> Result {
    let (api, mut pods, mut outcome) = (cx.api::<TokenSecret>(), None, Ok(()));
    for secret in secrets {
        let (meta, account_ref) = (&secret.metadata, secret.account_ref());
        let account = cx.api::<ServiceAccount>().get(&account_ref.key).await?;
        if !account.is_some_and(|account| account_ref.is(&account) && account.lists(&meta.name)) {
            continue;
        }
        if pods.is_none() {
            pods = Some(cx.api::<PodSpec>().list(&Query::in_namespace(meta.namespace.clone())).await?);
        }
        if pods.iter().flatten().any(|pod| names_secret(&pod.spec, &meta.name)) {
            continue;
        }
        // A use since the list has changed the Secret's label, and so makes either write a conflict.
        outcome = outcome.and(match step(meta, cutoff) {
            Some(Step::Invalidate) => {
                let labels = json!({INVALID_SINCE: day_of(now).to_string()});
                api.patch(meta, Patch::Merge(json!({"metadata": {"labels": labels}}))).await.map(drop)
            }
            Some(Step::Delete) => api.delete(meta, Deletion { only_if_unchanged: true, ..Deletion::default() }).await,
            None => Ok(()),
        });
    }
    outcome
}

#[derive(Debug, PartialEq)]
enum Step {
    Invalidate,
    Delete,
}

/// What is due for a Secret, going by its dates alone.
fn step(secret: &Meta, cutoff: Timestamp) -> Option<Step> {
    let is_old = |day: Date| day < day_of(cutoff);
    let unused = secret.labels.get(LAST_USED).is_none_or(|text| date(text).is_some_and(is_old));
    if !unused || secret.is_terminating() || secret.creation_timestamp? >= cutoff {
        return None;
    }
    match secret.labels.get(INVALID_SINCE).and_then(date) {
        None => Some(Step::Invalidate),
        Some(since) => is_old(since).then_some(Step::Delete),
    }
}

fn date(text: &str) -> Option<Date> {
    text.parse().ok().filter(|date: &Date| date.to_string() == text)
}

fn day_of(time: Timestamp) -> Date {
    TimeZone::UTC.to_datetime(time).date()
}

/// Whether any volume, variable or pull secret within `value` refers to the Secret. They all do it in a few ways, so
/// a kind of volume that is yet to come is likely to be seen too.
fn names_secret(value: &Value, secret: &str) -> bool {
    let refers = |field: &str, value: &Value| match (field, value) {
        ("secretName", name) => name == secret,
        ("imagePullSecrets", Value::Array(references)) => references.iter().any(|it| it["name"] == secret),
        ("secret" | "secretRef" | "secretKeyRef" | "nodePublishSecretRef", reference) => reference["name"] == secret,
        _ => false,
    };
    match value {
        Value::Object(fields) => {
            fields.iter().any(|(field, value)| refers(field, value) || names_secret(value, secret))
        }
        Value::Array(items) => items.iter().any(|item| names_secret(item, secret)),
        _ => false,
    }
}

/// The ConfigMap in which the API server says since when it has labelled the tokens that are used.
#[derive(Deserialize, Object, Resource)]
#[resource(kind = CONFIG_MAP)]
#[resource(
    field_selector = "metadata.namespace=kube-system,metadata.name=kube-apiserver-legacy-service-account-token-tracking"
)]
struct Tracking {
    metadata: Meta,
    #[serde(default)]
    data: TextMap,
}

#[derive(Deserialize, Object, Resource)]
#[resource(kind = Pod::KIND)]
struct PodSpec {
    metadata: Meta,
    spec: Value,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_dates_before_the_cutoff_s_day_are_old() {
        let step = |created: &str, labels: &[(&str, &str)]| {
            let creation_timestamp = format!("{created}T00:00:00Z").parse().ok();
            let secret = Meta { creation_timestamp, labels: labels.iter().copied().collect(), ..Meta::default() };
            step(&secret, "2025-06-10T12:00:00Z".parse().unwrap())
        };
        assert_eq!(step("2025-06-11", &[]), None);
        assert_eq!(step("2025-06-10", &[]), Some(Step::Invalidate));
        assert_eq!(step("2020-01-01", &[(LAST_USED, "2025-06-09")]), Some(Step::Invalidate));
        assert_eq!(step("2020-01-01", &[(LAST_USED, "2025-06-10"), (INVALID_SINCE, "2021-01-01")]), None);
        assert_eq!(step("2020-01-01", &[(LAST_USED, "20210101")]), None);
        assert_eq!(step("2020-01-01", &[(INVALID_SINCE, "soon")]), Some(Step::Invalidate));
        assert_eq!(step("2020-01-01", &[(INVALID_SINCE, "2025-06-10")]), None);
        assert_eq!(step("2020-01-01", &[(INVALID_SINCE, "2025-06-09")]), Some(Step::Delete));
    }

    #[test]
    fn every_way_to_name_a_secret_counts() {
        let name = json!({"name": "it"});
        let specs = [
            json!({"imagePullSecrets": [name]}),
            json!({"initContainers": [{"envFrom": [{"secretRef": name}]}]}),
            json!({"ephemeralContainers": [{"env": [{"valueFrom": {"secretKeyRef": name}}]}]}),
            json!({"volumes": [{"secret": {"secretName": "it"}}]}),
            json!({"volumes": [{"projected": {"sources": [{"secret": name}]}}]}),
            json!({"volumes": [{"csi": {"nodePublishSecretRef": name}}]}),
        ];
        assert!(specs.iter().all(|spec| names_secret(spec, "it") && !names_secret(spec, "other")));
        assert!(!names_secret(&json!({"volumes": [{"name": "it", "configMap": name}]}), "it"));
    }
}
