//! A pod that is yet to be created.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use shoal_runtime::{
    Context, Meta, OwnerReference, Resource, Result, Text,
    kinds::{Pod, PodTemplate},
};
use smol_str::format_smolstr;

/// Ties a pod to its revision: by the revision's name in a StatefulSet, and by its hash in a DaemonSet.
pub(super) const REVISION_LABEL: &str = "controller-revision-hash";

/// Ties a pod of an Indexed Job to its index. It is both an annotation and a label.
pub(super) const COMPLETION_INDEX: &str = "batch.kubernetes.io/job-completion-index";

/// Clones share the spec, which stays the text that the server sent.
#[derive(Clone, Debug)]
pub(super) struct NewPod {
    pub(super) meta: Meta,
    /// The node that its spec asks for, if its controller depends on that.
    pub(super) node: Option<Text>,
    body: Body,
}

/// What ties a pod to its revision, index or node. If admission removed any of it, the controller would create the pod
/// again.
pub(super) struct Identity {
    name: Option<Text>,
    revision: Option<Text>,
    index: Option<Text>,
    node: Option<Text>,
}

impl Identity {
    pub(super) fn is_kept_by(&self, pod: &Pod) -> bool {
        let kept = |sent: &Option<Text>, stored: Option<&str>| sent.is_none() || sent.as_deref() == stored;
        kept(&self.name, Some(&pod.meta.name))
            && kept(&self.revision, pod.meta.labels.get(REVISION_LABEL))
            && kept(&self.index, pod.meta.annotations.get(COMPLETION_INDEX))
            && kept(&self.node, Some(node_of(pod)))
    }
}

/// The node that a pod is on, or has asked to be bound to.
pub(super) fn node_of(pod: &Pod) -> &Text {
    if pod.node_name.is_empty() { &pod.requested_node } else { &pod.node_name }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Body {
    spec: Arc<RawValue>,
}

impl NewPod {
    /// A pod that `owner` controls, with a name generated from the owner's.
    pub(super) fn from_template<W: Resource, Spec>(owner: &W, template: &PodTemplate<Spec>) -> Result<Self> {
        let owner = owner.meta();
        let meta = Meta {
            generate_name: format_smolstr!("{}-", owner.name),
            namespace: owner.namespace.clone(),
            labels: template.meta.labels.clone(),
            annotations: template.meta.annotations.clone(),
            finalizers: template.meta.finalizers.clone(),
            owner_references: vec![OwnerReference::controlling(W::KIND, owner)],
            ..Meta::default()
        };
        Ok(Self { meta, node: None, body: serde_json::from_str(template.raw().get())? })
    }

    /// Changes this pod's spec, as a JSON object.
    pub(super) fn edit_spec(&mut self, edit: impl FnOnce(&mut serde_json::Value)) -> Result {
        let mut spec = serde_json::Value::Object(serde_json::from_str(self.body.spec.get())?);
        edit(&mut spec);
        self.body.spec = serde_json::value::to_raw_value(&spec)?.into();
        Ok(())
    }

    /// Roughly how many bytes its request has.
    pub(super) fn size(&self) -> usize {
        self.body.spec.get().len() + self.meta.annotations.iter().map(|(_, value)| value.len()).sum::<usize>()
    }

    pub(super) fn identity(&self) -> Identity {
        Identity {
            name: Some(self.meta.name.clone()).filter(|name| !name.is_empty()),
            revision: self.meta.labels.get(REVISION_LABEL).map(Text::from),
            index: self.meta.annotations.get(COMPLETION_INDEX).map(Text::from),
            node: self.node.clone(),
        }
    }

    /// Creates the pod, with no Event and no guard: see [`PodControl`](super::pod_control::PodControl).
    pub(super) async fn create(self, cx: &Context) -> Result<Arc<Pod>> {
        cx.api::<Pod>().create(self.meta, &self.body).await
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use shoal_runtime::kinds::ReplicaSet;

    use super::*;
    use crate::workloads::testing::pod_in_state;

    #[test]
    fn a_pod_takes_its_template_whole_but_not_its_identity() {
        let template = json!({
            "metadata": {"name": "ignored", "labels": {"a": "b"}, "annotations": {"c": "d"}, "finalizers": ["x/y"]},
            "spec": {"fromTheFuture": [1]},
        });
        let set = json!({"metadata": {"name": "web", "namespace": "shop", "uid": "u"}, "spec": {"template": template}});
        let set: ReplicaSet = serde_json::from_str(&set.to_string()).unwrap();
        let mut pod = NewPod::from_template(&set, &set.spec.template).unwrap();
        pod.edit_spec(|spec| spec["hostname"] = json!("h")).unwrap();

        assert_eq!(json!(pod.body), json!({"spec": {"fromTheFuture": [1], "hostname": "h"}}));
        let owner = json!({
            "apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": "u",
            "controller": true, "blockOwnerDeletion": true,
        });
        let expected = json!({
            "generateName": "web-", "namespace": "shop", "labels": {"a": "b"}, "annotations": {"c": "d"},
            "finalizers": ["x/y"], "ownerReferences": [owner],
        });
        assert_eq!(json!(pod.meta), expected);
    }

    #[test]
    fn an_identity_is_lost_with_its_name_revision_or_node() {
        let identity =
            Identity { name: Some("web-0".into()), revision: Some("new".into()), index: None, node: Some("a".into()) };
        let pod = |name, revision, node: &str| Pod { requested_node: node.into(), ..pod_in_state(name, revision) };
        let pods =
            [pod("web-0", "new", "a"), pod("other", "new", "a"), pod("web-0", "old", "a"), pod("web-0", "new", "")];
        assert_eq!(pods.each_ref().map(|pod| identity.is_kept_by(pod)), [true, false, false, false]);
    }
}
