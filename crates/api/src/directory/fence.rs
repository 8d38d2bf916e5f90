//! The fence as a ValidatingAdmissionPolicy and its binding.
//!
//! The policy also refuses a dry run on one ConfigMap, with a message that spells out the fence. That shows which
//! version an API server enforces, and needs no right to impersonate.
//!
//! It must refuse nobody else. But the admission plugin's `Dispatch` fetches the namespace of every request that a
//! binding matches, before any match condition, and fails the request if there is none. So the binding has a namespace
//! selector, which fails first, and the policy ignores failures. Its own expressions cannot fail.

use std::collections::BTreeSet;

use http::Method;
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::{Value, json};
use shoal_sharding::{FENCE_REFUSAL, Fence, MAX_COUNTER};

use super::{ClusterError, Directory, applying};

const API: &str = "admissionregistration.k8s.io/v1";
const POLICIES: (&str, &str) = ("ValidatingAdmissionPolicy", "validatingadmissionpolicies");
const BINDINGS: (&str, &str) = ("ValidatingAdmissionPolicyBinding", "validatingadmissionpolicybindings");

/// Holds the fence as JSON, from which the rest of the policy is made.
const ANNOTATION: &str = "shoal.dev/fence";

/// Lists what a custom operator's fence covers, so that it outlasts the workers that asked for it.
const RESOURCES_ANNOTATION: &str = "shoal.dev/fenced-resources";

/// Every Namespace has it.
const NAME_LABEL: &str = "kubernetes.io/metadata.name";

/// From which minor and patch version an API server looks up a namespace that its cache lacks. Before, any policy gives
/// a 404 for what it matches in a new namespace, and no selector prevents that. All later minor versions look it up.
const LOOKS_UP_NAMESPACES: [(u32, u32); 3] = [(32, 11), (33, 7), (34, 3)];

/// The policy makes each write that it matches dearer, whoever sends it. These are the kinds of which a late creation
/// or deletion runs or stops something, or misroutes traffic. Updates carry a resourceVersion instead.
const FENCED: [(&str, &[&str]); 6] = [
    ("", &["persistentvolumeclaims", "pods"]),
    ("apps", &["controllerrevisions", "replicasets"]),
    ("batch", &["jobs"]),
    ("discovery.k8s.io", &["endpointslices"]),
    ("resource.k8s.io", &["resourceclaims"]),
    ("storage.k8s.io", &["volumeattachments"]),
];

/// A fleet's policy.
pub struct FenceHandle<'a> {
    directory: &'a Directory,
    custom: BTreeSet<String>,
}

/// The policy as it was read.
#[derive(Clone, Debug)]
pub struct StoredFence {
    /// What it was last told. One that is missing or damaged was told nothing.
    pub fence: Fence,
    policy: Option<Value>,
}

impl StoredFence {
    /// The resources of a custom operator that it covers.
    pub fn custom_resources(&self) -> impl Iterator<Item = &str> {
        let listed = self.policy.as_ref().and_then(|it| it["metadata"]["annotations"][RESOURCES_ANNOTATION].as_str());
        listed.into_iter().flat_map(str::split_whitespace)
    }
}

impl<'a> FenceHandle<'a> {
    pub(crate) fn new(directory: &'a Directory) -> Self {
        Self { directory, custom: BTreeSet::new() }
    }

    /// Has the policy cover every write to these resources, instead of the built-in controllers' riskiest. An
    /// operator's updates need not carry a resourceVersion. Each is spelled as for kubectl: `deployments.apps`.
    pub fn cover<'r>(&mut self, resources: impl IntoIterator<Item = &'r str>) {
        let is_plain = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.');
        let is_resource = |name: &&str| name.starts_with(char::is_alphanumeric) && name.bytes().all(is_plain);
        self.custom.extend(resources.into_iter().filter(is_resource).map(str::to_owned));
    }

    /// The name of the policy, and of its binding.
    pub fn name(&self) -> String {
        let name = self.directory.fleet().object_name("fence");
        if self.directory.epoch_prefix().is_empty() { name } else { format!("{name}.{}", self.directory.namespace()) }
    }

    /// Reads the policy.
    pub async fn read(&self) -> Result<StoredFence, ClusterError> {
        let policy = self.get(POLICIES).await?;
        let told = policy.as_ref().and_then(|policy| policy["metadata"]["annotations"][ANNOTATION].as_str());
        let fence = told.and_then(|told| serde_json::from_str::<Fence>(told).ok());
        let is_sane = |fence: &Fence| fence.newest.0 <= MAX_COUNTER / 2 && fence.live.last() <= Some(&fence.newest);
        Ok(StoredFence { fence: fence.filter(is_sane).unwrap_or_default(), policy })
    }

    /// Makes the policy say `fence`, if it is still as it was `seen`, and binds it. Returns whether anything changed.
    pub async fn write(&self, seen: &StoredFence, fence: &Fence) -> Result<bool, ClusterError> {
        let mut policy =
            json!({"metadata": {"annotations": {ANNOTATION: json!(fence).to_string()}}, "spec": self.spec(fence)});
        if !self.custom.is_empty() {
            policy["metadata"]["annotations"][RESOURCES_ANNOTATION] =
                Vec::from_iter(self.custom.clone()).join(" ").into();
        }
        let edited = self.put(POLICIES, seen.policy.clone(), policy).await?;
        let exists = json!({"matchExpressions": [{"key": NAME_LABEL, "operator": "Exists"}]});
        Ok(self.put(BINDINGS, self.get(BINDINGS).await?, self.binding(&exists)).await? || edited)
    }

    /// Has the binding, if there is one, match nothing until the next [`FenceHandle::write`].
    pub async fn suspend(&self) -> Result<(), ClusterError> {
        let Some(seen) = self.get(BINDINGS).await? else { return Ok(()) };
        let mut binding = self.binding(&json!({}));
        binding["spec"]["matchResources"]["excludeResourceRules"] = json!([rule("*", &["*/*"], &["*"])]);
        self.put(BINDINGS, Some(seen), binding).await.map(drop)
    }

    /// The API server's version, if a policy would make it refuse other clients' requests.
    pub async fn unfit_server(&self) -> Result<Option<String>, ClusterError> {
        let version = self.directory.fetch("/version", "the version").await?.unwrap_or_default();
        Ok(version["gitVersion"].as_str().filter(|version| misses_new_namespaces(version)).map(str::to_owned))
    }

    /// Whether the API server that answers enforces `fence`.
    pub async fn is_enforced(&self, fence: &Fence) -> Result<bool, ClusterError> {
        let name = self.probe_name();
        let probe = self.directory.apply::<ConfigMap>(&name, json!({}), applying().dry_run());
        match self.directory.bounded("a dry run", probe).await {
            Err(ClusterError::Refused(_, said)) if said.contains(FENCE_REFUSAL) => Ok(said.contains(&message(fence))),
            other => other.map(|_| false),
        }
    }

    /// Spells out every default, so that it equals what the server stores. No name in it can hold a quote.
    fn spec(&self, fence: &Fence) -> Value {
        let (directory, prefix) = (self.directory, self.directory.epoch_prefix());
        let mut probe = rule("", &["configmaps"], &["CREATE", "UPDATE"]);
        probe["resourceNames"] = json!([self.probe_name()]);
        let built_in = FENCED.iter().filter(|_| self.custom.is_empty());
        let custom = self.custom.iter().map(|name| name.split_once('.').unwrap_or((name, "")));
        let rules = built_in.map(|(group, resources)| rule(group, resources, &["CREATE", "DELETE"])).chain(
            custom.map(|(name, group)| rule(group, &[name, &format!("{name}/*")], &["CREATE", "UPDATE", "DELETE"])),
        );

        let (key, namespace) = (directory.fleet().epoch_key(), directory.namespace());
        let extra = "request.userInfo.extra";
        let is_probe = format!(
            "request.resource.resource == 'configmaps' && has(request.dryRun) && request.dryRun && \
             has(request.name) && request.name == '{}'",
            self.probe_name()
        );
        let is_ours = format!(
            "{is_probe} ? request.namespace == '{namespace}' : \
             has({extra}) && '{key}' in {extra} && {extra}['{key}'][0].matches('^{prefix}[0-9]{{1,18}}$')"
        );
        let epoch = format!("int({extra}['{key}'][0].substring({}))", prefix.len());
        let admits = format!(
            "!({is_probe}) && (variables.epoch > {} || variables.epoch in {})",
            fence.newest,
            json!(fence.live)
        );
        json!({
            "failurePolicy": "Ignore",
            "matchConstraints": {
                "matchPolicy": "Equivalent",
                "namespaceSelector": {},
                "objectSelector": {},
                "resourceRules": rules.chain([probe]).collect::<Value>(),
            },
            "matchConditions": [{"name": "from-the-fleet", "expression": is_ours}],
            "variables": [{"name": "epoch", "expression": epoch}],
            "validations": [{"expression": admits, "message": message(fence), "reason": "Forbidden"}],
        })
    }

    fn binding(&self, namespace_selector: &Value) -> Value {
        let matched =
            json!({"matchPolicy": "Equivalent", "namespaceSelector": namespace_selector, "objectSelector": {}});
        json!({"spec": {"policyName": self.name(), "matchResources": matched, "validationActions": ["Deny"]}})
    }

    fn probe_name(&self) -> String {
        self.directory.fleet().object_name("fence-probe")
    }

    async fn get(&self, (kind, resource): (&str, &str)) -> Result<Option<Value>, ClusterError> {
        let name = self.name();
        self.directory.fetch(&format!("/apis/{API}/{resource}/{name}"), &format!("{kind} {name}")).await
    }

    async fn put(
        &self,
        (kind, resource): (&str, &str),
        seen: Option<Value>,
        mut wanted: Value,
    ) -> Result<bool, ClusterError> {
        let (name, collection) = (self.name(), format!("/apis/{API}/{resource}"));
        let (method, path, mut object) = match seen {
            Some(seen) => (Method::PUT, format!("{collection}/{name}"), seen),
            None => {
                let labels = json!({"shoal.dev/fleet": self.directory.fleet().as_str(), "shoal.dev/namespace": self.directory.namespace()});
                (
                    Method::POST,
                    collection,
                    json!({"apiVersion": API, "kind": kind, "metadata": {"name": name, "labels": labels}}),
                )
            }
        };
        let before = object.clone();
        object["spec"] = wanted["spec"].take();
        for (key, value) in wanted["metadata"]["annotations"].as_object().into_iter().flatten() {
            object["metadata"]["annotations"][key] = value.clone();
        }
        if object == before {
            return Ok(false);
        }
        self.directory
            .bounded(&format!("{kind} {name}"), self.directory.send(method, &path, Some(&object)))
            .await
            .map(|_| true)
    }
}

fn rule(group: &str, resources: &[&str], operations: &[&str]) -> Value {
    json!({"apiGroups": [group], "apiVersions": ["*"], "resources": resources, "operations": operations, "scope": "*"})
}

/// `version` is such as `v1.34.2+k3s1`.
fn misses_new_namespaces(version: &str) -> bool {
    let mut numbers = version.trim_start_matches('v').split(['.', '-', '+']).map(|part| part.parse::<u32>().ok());
    let [Some(1), Some(minor), Some(patch)] = std::array::from_fn(|_| numbers.next().flatten()) else { return false };
    LOOKS_UP_NAMESPACES.iter().find(|first| first.0 >= minor).is_some_and(|first| (minor, patch) < *first)
}

fn message(fence: &Fence) -> String {
    format!("{FENCE_REFUSAL} the epochs above {} and {}", fence.newest, json!(fence.live))
}

#[test]
fn the_servers_that_miss_new_namespaces_are_known() {
    for version in ["v1.31.14", "v1.32.10", "v1.33.6-eks-1", "v1.34.0", "v1.34.2+k3s1"] {
        assert!(misses_new_namespaces(version), "{version}");
    }
    for version in ["v1.32.11", "v1.33.7", "v1.34.3", "v1.34.10-gke.1", "v1.35.0", "v2.0.0", "v1.34", ""] {
        assert!(!misses_new_namespaces(version), "{version}");
    }
}
