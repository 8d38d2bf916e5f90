//! The fence as a ValidatingAdmissionPolicy and its binding.
//!
//! The policy also refuses the creation of one ConfigMap, with a message that spells out the fence. A dry run of that
//! shows which version an API server enforces, and needs no right to impersonate.

use std::collections::BTreeSet;

use http::Method;
use serde_json::{Value, json};
use shoal_sharding::{FENCE_REFUSAL, Fence, MAX_COUNTER};

use crate::{ClusterError, Directory};

const API: &str = "admissionregistration.k8s.io/v1";
const POLICIES: (&str, &str) = ("ValidatingAdmissionPolicy", "validatingadmissionpolicies");
const BINDINGS: (&str, &str) = ("ValidatingAdmissionPolicyBinding", "validatingadmissionpolicybindings");

/// Holds the fence as JSON, from which the rest of the policy is made.
const ANNOTATION: &str = "shoal.dev/fence";

/// Lists what a custom operator's fence covers, so that it outlasts the workers that asked for it.
const RESOURCES_ANNOTATION: &str = "shoal.dev/fenced-resources";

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
        let binding = json!({"spec": {"policyName": self.name(), "validationActions": ["Deny"]}});
        Ok(self.put(BINDINGS, self.get(BINDINGS).await?, binding).await? || edited)
    }

    /// Whether the API server that answers enforces `fence`.
    pub async fn is_enforced(&self, fence: &Fence) -> Result<bool, ClusterError> {
        let path = format!("/api/v1/namespaces/{}/configmaps?dryRun=All", self.directory.namespace());
        let probe = json!({"metadata": {"name": self.probe_name()}});
        match self.directory.bounded("a dry run", self.directory.send(Method::POST, &path, Some(&probe))).await {
            Err(ClusterError::Refused(_, said)) if said.contains(FENCE_REFUSAL) => Ok(said.contains(&message(fence))),
            other => other.map(|_| false),
        }
    }

    /// Spells out every default, so that it equals what the server stores. No name in it can hold a quote.
    fn spec(&self, fence: &Fence) -> Value {
        let (directory, prefix) = (self.directory, self.directory.epoch_prefix());
        let rule = |group: &str, resources: &[&str], operations: &[&str]| json!({"apiGroups": [group], "apiVersions": ["*"], "resources": resources, "operations": operations, "scope": "*"});
        let mut probe = rule("", &["configmaps"], &["CREATE"]);
        probe["resourceNames"] = json!([self.probe_name()]);
        let built_in = FENCED.iter().filter(|_| self.custom.is_empty());
        let custom = self.custom.iter().map(|name| name.split_once('.').unwrap_or((name, "")));
        let rules = built_in.map(|(group, resources)| rule(group, resources, &["CREATE", "DELETE"])).chain(
            custom.map(|(name, group)| rule(group, &[name, &format!("{name}/*")], &["CREATE", "UPDATE", "DELETE"])),
        );

        let (key, namespace) = (directory.fleet().epoch_key(), directory.namespace());
        let (mut is_probe, extra) = ("request.resource.resource == 'configmaps'".to_owned(), "request.userInfo.extra");
        if self.custom.iter().any(|name| name.starts_with("configmaps")) {
            is_probe += &format!(" && has(request.name) && request.name == '{}'", self.probe_name());
        }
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
            "failurePolicy": "Fail",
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

fn message(fence: &Fence) -> String {
    format!("{FENCE_REFUSAL} the epochs above {} and {}", fence.newest, json!(fence.live))
}
