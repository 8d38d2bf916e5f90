//! What the slim Pod keeps of its requests for devices.

use crate::{Text, wire::pb};

/// An entry of a pod's `spec.resourceClaims`, joined with its status, or the claim that the scheduler made for it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodResourceClaim {
    /// The entry's name within the pod. The scheduler's claim has none.
    pub name: Text,
    /// Where its ResourceClaim comes from.
    pub origin: ClaimOrigin,
}

/// Where a pod's ResourceClaim comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ClaimOrigin {
    /// The pod names it.
    Named(Text),
    /// It is made for the pod.
    Template {
        /// The name of the ResourceClaimTemplate.
        template: Text,
        /// The name of the claim, once the pod's status gives one.
        made: Option<Text>,
    },
    /// The pod's status says that none is needed.
    Unneeded,
    /// The scheduler made it, for the extended resources that the pod's containers ask for.
    ExtendedResources(Text),
}

impl PodResourceClaim {
    /// The name of the ResourceClaim, if there is one yet.
    pub fn claim(&self) -> Option<&Text> {
        match &self.origin {
            ClaimOrigin::Named(claim) | ClaimOrigin::ExtendedResources(claim) => Some(claim),
            ClaimOrigin::Template { made, .. } => made.as_ref(),
            ClaimOrigin::Unneeded => None,
        }
    }

    /// The same, if the claim was made from a template.
    pub fn made(&self) -> Option<&Text> {
        self.claim().filter(|_| matches!(self.origin, ClaimOrigin::Template { .. }))
    }

    /// Whether it is the scheduler's claim, which the pod's spec does not have.
    pub fn is_for_extended_resources(&self) -> bool {
        matches!(self.origin, ClaimOrigin::ExtendedResources(_))
    }

    pub(super) fn decode_all(entries: &[pb::PodResourceClaim], status: &pb::PodStatus) -> Box<[Self]> {
        let extended = status.extended_resource_claim_status.as_ref().map(|status| Self {
            name: Text::default(),
            origin: ClaimOrigin::ExtendedResources(Text::from(&status.resource_claim_name)),
        });
        entries.iter().map(|entry| Self::decode(entry, status)).chain(extended).collect()
    }

    fn decode(spec: &pb::PodResourceClaim, status: &pb::PodStatus) -> Self {
        let status = status.resource_claim_statuses.iter().find(|status| status.name == spec.name);
        let origin = match status.map(|status| Text::from(&status.resource_claim_name)) {
            _ if spec.resource_claim_template_name.is_empty() => {
                ClaimOrigin::Named(Text::from(&spec.resource_claim_name))
            }
            Some(made) if made.is_empty() => ClaimOrigin::Unneeded,
            made => ClaimOrigin::Template { template: Text::from(&spec.resource_claim_template_name), made },
        };
        Self { name: Text::from(&spec.name), origin }
    }
}
