//! The fence as a ValidatingAdmissionPolicy and its binding.
//!
//! The policy also refuses the creation of one ConfigMap, with a message that spells out the fence. A dry run of that
//! shows which version an API server enforces, and needs no right to impersonate.

use http::Method;
use serde_json::{Value, json};
use shoal_sharding::{FENCE_REFUSAL, Fence, MAX_COUNTER};

use crate::{ClusterError, Directory};

const API: &str = "admissionregistration.k8s.io/v1";
const POLICIES: (&str, &str) = ("ValidatingAdmissionPolicy", "validatingadmissionpolicies");
const BINDINGS: (&str, &str) = ("ValidatingAdmissionPolicyBinding", "validatingadmissionpolicybindings");

/// Holds the fence as JSON, from which the rest of the policy is made.
const ANNOTATION: &str = "shoal.dev/fence";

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
}

/// The policy as it was read.
#[derive(Clone, Debug)]
pub struct StoredFence {
    /// What it was last told. One that is missing or damaged was told nothing.
    pub fence: Fence,
    policy: Option<Value>,
}

impl<'a> FenceHandle<'a> {
    pub(crate) fn new(directory: &'a Directory) -> Self {
        Self { directory }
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
        let policy =
            json!({"metadata": {"annotations": {ANNOTATION: json!(fence).to_string()}}, "spec": self.spec(fence)});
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
        let rules = FENCED.iter().map(|(group, resources)| rule(group, resources, &["CREATE", "DELETE"]));

        let (key, namespace) = (directory.fleet().epoch_key(), directory.namespace());
        let (is_probe, extra) = ("request.resource.resource == 'configmaps'", "request.userInfo.extra");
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
        if let Some(fence) = wanted["metadata"]["annotations"].get(ANNOTATION) {
            object["metadata"]["annotations"][ANNOTATION] = fence.clone();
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
