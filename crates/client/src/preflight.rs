//! Finds at start-up what would otherwise fail later and less clearly: bad credentials and missing permissions.
//!
//! Stock asks none of these questions, so one that the server will not answer is left open.

use std::{collections::BTreeMap, fmt, time::Duration};

use futures::{StreamExt, TryStreamExt};
use http::Method;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use shoal_seams::{Instant, backoff::Backoff};
use shoal_sharding::KubeVersion;
use shoal_telemetry::Health;
use tokio::time::timeout;

use crate::{ApiError, Client, JSON, Request, reply::timed_out};

/// The `/readyz` check that fails until the permissions have been confirmed.
const CHECK: &str = "permissions";

/// For each request. None of them reads etcd.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

/// For how long a question is repeated to a server that answers others. That outlasts a few chance errors.
const INSISTENCE: Duration = Duration::from_secs(2);

/// A server that is starting denies everything until it has loaded its RBAC rules, which takes a few seconds. Its
/// `/readyz` says when that is over, but also fails for good if a single object cannot be decrypted.
const LONGEST_STARTUP: Duration = Duration::from_secs(20);

/// How many permissions are asked about at once.
const CONCURRENCY: usize = 8;

/// How many of the missing permissions an error spells out.
const MOST_NAMED: usize = 8;

/// No namespace can have this name, so the rules in it are those that hold in the whole cluster.
const NO_NAMESPACE: &str = "*";

/// Something that RBAC must allow.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Permission {
    namespace: String,
    group: String,
    resource: String,
    subresource: String,
    name: String,
    verb: String,
}

impl Permission {
    /// `verb` on every object of `resource` in `group`. A subresource follows a slash.
    pub fn new(verb: &str, group: &str, resource: &str) -> Self {
        let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
        let [verb, group, resource, subresource] = [verb, group, resource, subresource].map(str::to_owned);
        Self { group, resource, subresource, verb, ..Self::default() }
    }

    /// Only in `namespace`.
    pub fn in_namespace(self, namespace: impl Into<String>) -> Self {
        Self { namespace: namespace.into(), ..self }
    }

    /// Only on the object called `name`.
    pub fn named(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Whether it is to list or to watch.
    pub fn only_lists(&self) -> bool {
        matches!(&*self.verb, "list" | "watch")
    }
}

impl fmt::Display for Permission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.verb, self.resource)?;
        [(".", &self.group), ("/", &self.subresource), (" ", &self.name), (" in namespace ", &self.namespace)]
            .into_iter()
            .filter(|(_, part)| !part.is_empty())
            .try_for_each(|(separator, part)| write!(f, "{separator}{part}"))
    }
}

/// What the server says that we may do. It need not tell all, so only a match means anything.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Rule {
    verbs: Vec<String>,
    api_groups: Vec<String>,
    resources: Vec<String>,
    resource_names: Vec<String>,
}

impl Rule {
    fn allows(&self, Permission { group, resource, subresource, name, verb, .. }: &Permission) -> bool {
        let covers = |list: &[String], wanted: &str| list.iter().any(|item| item == "*" || item == wanted);
        let path = if subresource.is_empty() { resource.clone() } else { format!("{resource}/{subresource}") };
        covers(&self.verbs, verb)
            && covers(&self.api_groups, group)
            && covers(&self.resources, &path)
            && (self.resource_names.is_empty() || self.resource_names.contains(name))
    }
}

/// The API server will not work with us as we are configured.
#[derive(Debug, thiserror::Error)]
pub enum PreflightError {
    /// The server does not know who we are.
    #[error(
        "the API server rejects the kubeconfig's credentials ({0}); renew them, or name another kubeconfig with --kubeconfig"
    )]
    Unauthenticated(ApiError),
    /// What answers is not the server that the kubeconfig describes.
    #[error("{0}; check the server, the certificate authority and the credentials in the kubeconfig")]
    WrongServer(ApiError),
    /// RBAC does not allow all that we need.
    #[error("missing permission to {}; grant that with RBAC, or use a kubeconfig with more rights", summary(.0))]
    Forbidden(Vec<Permission>),
}

fn summary(missing: &[Permission]) -> String {
    let named = missing.iter().take(MOST_NAMED).map(ToString::to_string).collect::<Vec<_>>().join(", ");
    match missing.len().saturating_sub(MOST_NAMED) {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}

/// Returns `error` if waiting may cure it.
fn passing(error: ApiError) -> Result<ApiError, PreflightError> {
    match (&error, error.code()) {
        (_, Some(401 | 403)) => Err(PreflightError::Unauthenticated(error)),
        (ApiError::Untrusted(_) | ApiError::Undecodable(_) | ApiError::Unsendable(_), _) | (_, Some(300..429)) => {
            Err(PreflightError::WrongServer(error))
        }
        _ => Ok(error),
    }
}

impl Client {
    /// Waits until the API server answers, then makes sure that it allows all of `needed`. From this call on,
    /// `health` says whether the server can be reached.
    pub async fn preflight(&self, needed: &[Permission], health: &Health) -> Result<(), PreflightError> {
        match self.inquire(health, || self.missing(needed), |missing| !missing.is_empty()).await? {
            Ok(missing) if missing.is_empty() => {}
            Ok(missing) => return Err(PreflightError::Forbidden(missing)),
            Err(error) => tracing::warn!(%error, "going on without a check of permissions"),
        }
        health.set(CHECK, Ok(()));
        Ok(())
    }

    /// Waits as [`Client::preflight`] does, and returns the server's [version](Client::version) if it tells that.
    pub async fn await_version(&self, health: &Health) -> Result<Option<KubeVersion>, PreflightError> {
        let ask = || async { timeout(ANSWER_TIMEOUT, self.version()).await.map_err(|_| timed_out(ANSWER_TIMEOUT))? };
        let version = self.inquire(health, ask, |_| false).await?;
        Ok(version.inspect_err(|error| tracing::warn!(%error, "going on without the API server's version")).ok())
    }

    /// Asks until there is an answer, or an error that waiting will not cure. The inner error is that of a question
    /// which a working server leaves unanswered.
    async fn inquire<T, Answer: Future<Output = Result<T, ApiError>>>(
        &self,
        health: &Health,
        ask: impl Fn() -> Answer,
        is_denial: impl Fn(&T) -> bool,
    ) -> Result<Result<T, ApiError>, PreflightError> {
        self.pool.iter().for_each(|pool| pool.report_to(health));
        health.await_check(CHECK, "not confirmed yet");
        let (mut backoff, mut has_started) = (Backoff::reconnect(), false);
        let (mut first_denial, mut first_failure) = (None, None);
        loop {
            let asked = Instant::now();
            let error = match ask().await {
                Ok(answer) if has_started || !is_denial(&answer) => return Ok(Ok(answer)),
                Ok(_) => None,
                Err(error) => match self.greet().await {
                    Ok(()) if first_failure.get_or_insert(asked).elapsed() > INSISTENCE => return Ok(Err(error)),
                    Ok(()) => {
                        backoff.wait().await;
                        continue;
                    }
                    Err(error) => Some(error).filter(|error| has_started || error.code() != Some(403)),
                },
            };
            first_failure = None;
            match error {
                Some(error) => tracing::warn!(error = %passing(error)?, "waiting for the API server"),
                None if first_denial.get_or_insert(asked).elapsed() > LONGEST_STARTUP || self.is_ready().await => {
                    has_started = true;
                    continue;
                }
                None => tracing::warn!("waiting for the API server, which denies a permission but is not ready"),
            }
            backoff.wait().await;
        }
    }

    /// Succeeds if this is an API server, and it knows us.
    async fn greet(&self) -> Result<(), ApiError> {
        #[derive(Deserialize)]
        struct Versions {
            #[serde(rename = "versions")]
            _versions: Vec<String>,
        }
        let request = Request::new(Method::GET, "/api".to_owned(), JSON).timeout(ANSWER_TIMEOUT);
        Ok(self.exchange(&request).await?.json::<Versions>().map(drop)?)
    }

    async fn is_ready(&self) -> bool {
        self.send(&Request::new(Method::GET, "/readyz".to_owned(), "*/*").timeout(ANSWER_TIMEOUT)).await.is_ok()
    }

    async fn missing(&self, needed: &[Permission]) -> Result<Vec<Permission>, ApiError> {
        // A worker needs well over a hundred permissions, and a few lists of rules settle most of them.
        let (mut rules, mut verdicts) = (BTreeMap::new(), Vec::new());
        for permission in needed {
            let namespace = if permission.namespace.is_empty() { NO_NAMESPACE } else { &permission.namespace };
            if !rules.contains_key(namespace) {
                // The first also opens the connection that the reviews then share.
                let listed = match self.rules(namespace).await {
                    Err(ApiError::Refused(_) | ApiError::Undecodable(_)) => Vec::new(),
                    listed => listed?,
                };
                rules.insert(namespace, listed);
            }
            if !rules[namespace].iter().any(|rule| rule.allows(permission)) {
                verdicts.push(self.denied(permission));
            }
        }
        let denied: Vec<_> = futures::stream::iter(verdicts).buffered(CONCURRENCY).try_collect().await?;
        Ok(denied.into_iter().flatten().collect())
    }

    async fn rules(&self, namespace: &str) -> Result<Vec<Rule>, ApiError> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Rules {
            resource_rules: Vec<Rule>,
        }
        let rules: Rules = self.review("selfsubjectrulesreviews", json!({"namespace": namespace})).await?;
        Ok(rules.resource_rules)
    }

    async fn denied(&self, permission: &Permission) -> Result<Option<Permission>, ApiError> {
        #[derive(Deserialize)]
        struct Verdict {
            allowed: bool,
        }
        let verdict: Verdict =
            self.review("selfsubjectaccessreviews", json!({"resourceAttributes": permission})).await?;
        Ok((!verdict.allowed).then(|| permission.clone()))
    }

    /// Puts a question to the server's authorizer, and returns the status that answers it.
    async fn review<Status: DeserializeOwned>(&self, resource: &str, spec: Value) -> Result<Status, ApiError> {
        #[derive(Deserialize)]
        struct Review<Status> {
            status: Status,
        }
        let path = format!("/apis/authorization.k8s.io/v1/{resource}");
        let request =
            Request::new(Method::POST, path, JSON).timeout(ANSWER_TIMEOUT).body(JSON, &json!({"spec": spec}))?;
        Ok(self.exchange(&request).await?.json::<Review<Status>>()?.status)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_allows_only_what_it_names() {
        let rule = |rule| serde_json::from_value::<Rule>(rule).unwrap();
        let get = |resource| Permission::new("get", "", resource);

        let pods = rule(json!({"verbs": ["get"], "apiGroups": [""], "resources": ["pods"]}));
        assert!(pods.allows(&get("pods")) && pods.allows(&get("pods").named("web")));
        assert!(!pods.allows(&get("pods/status")) && !pods.allows(&get("nodes")));
        assert!(
            !pods.allows(&Permission::new("list", "", "pods")) && !pods.allows(&Permission::new("get", "apps", "pods"))
        );

        let named =
            rule(json!({"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"], "resourceNames": ["web", "*"]}));
        assert!(named.allows(&get("pods/status").named("web")));
        assert!(!named.allows(&get("pods")) && !named.allows(&get("pods").named("db")));
    }
}
