//! Makes the claims that a pod or a PodGroup asks for by template.

use serde_json::{Value, json};
use shoal_runtime::{
    Context, Error, EventType, Kind, Meta, OwnerReference, Patch, Result, Text,
    kinds::{ClaimOrigin, PodResourceClaim, ResourceClaim},
};

use super::ResourceClaims;
use crate::{
    requests::WithSpec,
    settings::{Features, Gate},
    storage::beside,
};

/// Stock applies claim statuses under this name.
const FIELD_MANAGER: &str = "ResourceClaimController";

/// Ties a claim to its entry in its owner, so that it is found again if the owner's status was not written.
const ENTRY_ANNOTATION: &str = "resource.kubernetes.io/pod-claim-name";

/// Leaves room for the random suffix in a name of 63 characters.
const MAX_PREFIX: usize = 57;

/// A pod or a PodGroup.
#[derive(Clone, Copy)]
pub(super) struct Owner<'a> {
    pub kind: &'a Kind,
    pub meta: &'a Meta,
}

/// An owner's `status.resourceClaimStatuses`, as it is to be.
#[derive(Default)]
pub(super) struct ClaimStatuses {
    entries: Vec<Value>,
    has_news: bool,
}

impl ClaimStatuses {
    /// `new` is the name of the entry's claim, if the status has yet to give it.
    pub(super) fn push(&mut self, entry: &PodResourceClaim, new: Option<Text>) {
        self.has_news |= new.is_some();
        // An apply removes the entries that it leaves out.
        let made = new.or(entry.made().cloned());
        self.entries.extend(made.map(|claim| json!({"name": entry.name, "resourceClaimName": claim})));
    }

    /// `None` if the status is right as it is.
    pub(super) fn into_patch(self) -> Option<Patch> {
        let fields = || json!({"status": {"resourceClaimStatuses": self.entries}});
        self.has_news.then(|| Patch::Apply { manager: FIELD_MANAGER, fields: fields() })
    }
}

impl Owner<'_> {
    /// Records a failure to give an entry its claim.
    pub(super) fn warn(self, entry: &PodResourceClaim, error: &Error, cx: &Context) {
        if error.is_failure() {
            let message = format!("{}ResourceClaim {}: {error}", self.kind.name, entry.name);
            cx.event(self.kind, self.meta, EventType::Warning, "FailedResourceClaimCreation", message);
        }
    }

    fn reference(self, features: Features) -> OwnerReference {
        let block_owner_deletion = if features.since(35) { None } else { Some(true) };
        OwnerReference { block_owner_deletion, ..OwnerReference::controlling(self.kind, self.meta) }
    }
}

impl ResourceClaims {
    /// Makes sure that an entry has its claim. Returns that claim's name, if the owner's status has yet to give it.
    pub(super) async fn provide(
        &self,
        owner: Owner<'_>,
        entry: &PodResourceClaim,
        cx: &Context,
    ) -> Result<Option<Text>> {
        let ClaimOrigin::Template { template, made } = &entry.origin else { return Ok(None) };
        let owned = self.claims.controlled_by(owner.meta);
        if owned.iter().any(|claim| Some(&claim.meta.name) == made.as_ref()) {
            return Ok(None);
        }
        if let Some(claim) = owned.iter().find(|it| it.meta.annotations.get(ENTRY_ANNOTATION) == Some(&entry.name)) {
            return Ok(Some(claim.meta.name.clone()));
        }
        let api = cx.api::<ResourceClaim>();
        if let Some(made) = made
            && api.get(&beside(owner.meta, made)).await?.is_some_and(|it| it.meta.is_controlled_by(&owner.meta.uid))
        {
            return Err(Error::stale("the claim exists"));
        }

        let Some(template) = self.templates.get(&beside(owner.meta, template)) else {
            let missing = format!("resourceclaimtemplate.resource.k8s.io \"{template}\" not found");
            return Err(Error::failed(format!("resource claim template \"{template}\": {missing}")));
        };
        if let Some(objection) = objection_to(&template.spec.spec.to_value()?, self.features) {
            return Err(Error::failed(objection));
        }
        let mut meta = Meta {
            generate_name: name_prefix(&owner.meta.name, &entry.name),
            owner_references: vec![owner.reference(self.features)],
            ..template.spec.meta_for(owner.meta)
        };
        meta.annotations.insert(ENTRY_ANNOTATION, entry.name.clone());
        match api.create(meta, &WithSpec { spec: &template.spec.spec }).await {
            Err(error) if error.is_failure() => Err(Error::failed(format!("create ResourceClaim : {error}"))),
            created => Ok(Some(created?.meta.name.clone())),
        }
    }
}

/// The API server would drop what is turned off, and the pod would get other devices than it asked for.
fn objection_to(spec: &Value, features: Features) -> Option<&'static str> {
    spec["devices"]["requests"].as_array()?.iter().find_map(|request| {
        if !features.has(Gate::DRAAdminAccess) && request["exactly"]["adminAccess"] == true {
            Some("admin access is requested, but the feature is disabled")
        } else if !features.has(Gate::DRAPrioritizedList) && request["firstAvailable"].is_array() {
            Some("template includes a prioritized list of subrequests, but the feature is disabled")
        } else {
            None
        }
    })
}

/// Long names are both cut in proportion, so that neither crowds out the other.
fn name_prefix(owner: &str, entry: &str) -> Text {
    let whole = format!("{owner}-{entry}-");
    let cut = |name: &str| name.chars().take(name.len() * MAX_PREFIX / whole.len()).collect::<String>();
    if whole.len() <= MAX_PREFIX { whole.as_str().into() } else { format!("{}-{}", cut(owner), cut(entry)).into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_template_is_refused_only_for_a_feature_that_it_uses() {
        let refused = |closed: Gate| {
            let features = Features::default().with(closed, false);
            [json!({"exactly": {}}), json!({"exactly": {"adminAccess": true}}), json!({"firstAvailable": [{}]})]
                .map(|request| objection_to(&json!({"devices": {"requests": [request]}}), features).is_some())
        };
        assert_eq!(refused(Gate::DRAAdminAccess), [false, true, false]);
        assert_eq!(refused(Gate::DRAPrioritizedList), [false, false, true]);
    }

    #[test]
    fn a_long_prefix_keeps_some_of_both_names() {
        assert_eq!(name_prefix("web-0", "gpu"), "web-0-gpu-");
        assert_eq!(name_prefix(&"p".repeat(90), &"e".repeat(22)), format!("{}-{}", "p".repeat(45), "e".repeat(11)));
    }
}
