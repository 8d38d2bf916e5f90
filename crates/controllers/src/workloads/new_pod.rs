//! A pod that is yet to be created.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use shoal_runtime::{Context, Meta, OwnerReference, Resource, Result, kinds::Pod};
use smol_str::format_smolstr;

use crate::kinds::PodTemplate;

/// Clones share the spec, which stays the text that the server sent.
#[derive(Clone, Debug)]
pub(super) struct NewPod {
    pub(super) meta: Meta,
    body: Body,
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
        Ok(Self { meta, body: serde_json::from_str(template.raw().get())? })
    }

    /// Changes this pod's spec, as a JSON object.
    pub(super) fn edit_spec(&mut self, edit: impl FnOnce(&mut serde_json::Value)) -> Result {
        let mut spec = serde_json::from_str(self.body.spec.get())?;
        edit(&mut spec);
        self.body.spec = serde_json::value::to_raw_value(&spec)?.into();
        Ok(())
    }

    /// Creates the pod, with no Event and no guard: see [`PodControl`](super::pod_control::PodControl).
    pub(super) async fn create(self, cx: &Context) -> Result<Arc<Pod>> {
        cx.api::<Pod>().create(self.meta, &self.body).await
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::kinds::ReplicaSet;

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
}
