//! Gives a PodGroup the claims that its pods share.

use std::sync::Arc;

use shoal_runtime::{
    Context, ObjectKey, Priority, Result,
    kinds::{
        ClaimOrigin, PodResourceClaim,
        pod_group::{GroupClaim, PodGroup},
    },
};

use super::{
    ResourceClaims,
    template::{ClaimStatuses, Owner},
};
use crate::settings::{Features, Gate};

/// Whether a pod's claims depend on its PodGroup. From 1.37 they do even while claims cannot be shared, so that no pod
/// gets a claim of its own in place of its group's.
pub(super) fn is_heeded(features: Features) -> bool {
    features.has(Gate::DRAWorkloadResourceClaims) || features.since(37)
}

/// The group's entries joined with their statuses, as a pod's are.
pub(super) fn entries(group: &PodGroup) -> impl Iterator<Item = PodResourceClaim> {
    let origin = |entry: &GroupClaim| {
        let Some(template) = entry.resource_claim_template_name.clone() else {
            return entry.resource_claim_name.clone().map(ClaimOrigin::Named);
        };
        let status = group.status.resource_claim_statuses.iter().find(|status| status.name == entry.name);
        Some(match status.map(|status| status.resource_claim_name.clone()) {
            Some(None) => ClaimOrigin::Unneeded,
            made => ClaimOrigin::Template { template, made: made.flatten() },
        })
    };
    (group.spec.resource_claims.iter())
        .filter_map(move |entry| Some(PodResourceClaim { name: entry.name.clone(), origin: origin(entry)? }))
}

/// Whether a pod's entry stands for its group's, by having the same name and source.
pub(super) fn shares(group: &PodGroup, entry: &PodResourceClaim) -> bool {
    let mut namesakes = group.spec.resource_claims.iter().filter(|shared| shared.name == entry.name);
    namesakes.any(|shared| match &entry.origin {
        ClaimOrigin::Named(claim) => shared.resource_claim_name.as_ref() == Some(claim),
        ClaimOrigin::Template { template, .. } => shared.resource_claim_template_name.as_ref() == Some(template),
        ClaimOrigin::Unneeded | ClaimOrigin::ExtendedResources(_) => false,
    })
}

impl ResourceClaims {
    pub(super) fn group(&self, key: &ObjectKey) -> Option<Arc<PodGroup>> {
        self.groups.as_ref()?.get(key)
    }

    pub(super) async fn equip_group(&self, key: &ObjectKey, cx: &Context) -> Result {
        let Some(groups) = self.sharing_groups() else { return Ok(()) };
        let Some(group) = groups.get(key).filter(|group| !group.meta.is_terminating()) else { return Ok(()) };
        let (owner, mut statuses) = (Owner { kind: groups.kind(), meta: &group.meta }, ClaimStatuses::default());
        for entry in entries(&group).collect::<Vec<_>>() {
            let new = self.provide(owner, &entry, cx).await;
            statuses.push(&entry, new.inspect_err(|error| owner.warn(&entry, error, cx))?);
        }
        if let Some(patch) = statuses.into_patch() {
            // The group's pods are waiting for this.
            cx.api::<PodGroup>().with_priority(Priority::Normal).patch_status(&group.meta, patch).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn group() -> PodGroup {
        let template = |name| json!({"name": name, "resourceClaimTemplateName": "t"});
        let claims =
            json!([template("new"), template("made"), template("spare"), {"name": "old", "resourceClaimName": "c"}]);
        let statuses = json!([{"name": "made", "resourceClaimName": "m"}, {"name": "spare"}]);
        from_value(json!({"spec": {"resourceClaims": claims}, "status": {"resourceClaimStatuses": statuses}})).unwrap()
    }

    fn template(template: &str, made: Option<&str>) -> ClaimOrigin {
        ClaimOrigin::Template { template: template.into(), made: made.map(Into::into) }
    }

    #[test]
    fn a_group_s_entries_are_joined_with_its_statuses() {
        let origins: Vec<_> = entries(&group()).map(|entry| entry.origin).collect();
        let named = ClaimOrigin::Named("c".into());
        assert_eq!(origins, [template("t", None), template("t", Some("m")), ClaimOrigin::Unneeded, named]);
    }

    #[test]
    fn only_an_entry_with_the_same_name_and_source_is_shared() {
        let is_shared = |name: &str, origin| shares(&group(), &PodResourceClaim { name: name.into(), origin });
        assert!(is_shared("new", template("t", None)) && is_shared("old", ClaimOrigin::Named("c".into())));
        assert!(!is_shared("mine", template("t", None)) && !is_shared("new", template("other", None)));
        assert!(!is_shared("new", ClaimOrigin::Named("t".into())));
    }
}
