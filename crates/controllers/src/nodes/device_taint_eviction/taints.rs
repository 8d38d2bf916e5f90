//! Which claims expose a pod to their devices' taints, and how long a claim tolerates one.

use jiff::Timestamp;
use shoal_runtime::{
    Text,
    kinds::{Pod, ResourceClaim, Taint, Toleration, resource_claim::GroupSharing},
};

use crate::nodes::eviction::expiry;

/// The claims that a pod on a node names, with the one behind its extended resources.
pub(super) fn claim_names(pod: &Pod) -> impl Iterator<Item = &Text> {
    pod.resource_claims.iter().filter(|_| !pod.node_name.is_empty()).filter_map(|entry| entry.claim())
}

/// Whether the pod may use a claim that it names. If not, the claim may be meant for an earlier pod of its name.
pub(super) fn may_use(pod: &Pod, claim: &ResourceClaim, sharing: GroupSharing) -> bool {
    let is_from_template = pod.resource_claims.iter().any(|entry| entry.made() == Some(&claim.meta.name));
    claim.is_reserved_for(pod, sharing) && (!is_from_template || claim.was_made_for(pod, sharing))
}

/// When the taint evicts a claim's pods, if ever. Unlike with a Node's, a toleration must name the effect, one that
/// lasts for ever wins, and otherwise the shortest does.
pub(super) fn deadline(taint: &Taint, tolerations: &[Toleration]) -> Option<Timestamp> {
    let added = taint.time_added.filter(|_| taint.evicts())?;
    let matching = tolerations.iter().filter(|it| it.effect == Taint::NO_EXECUTE && it.tolerates(taint));
    let seconds: Vec<_> = matching.map(|toleration| toleration.toleration_seconds).collect::<Option<_>>()?;
    // A taint can be dated ahead, to announce maintenance.
    Some(expiry(added, seconds.into_iter().min().unwrap_or(0)).max(added))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};
    use shoal_runtime::{
        Meta,
        kinds::{ClaimOrigin, PodResourceClaim},
    };

    use super::*;
    use crate::nodes::testing::{second, taint};

    fn pod(origin: ClaimOrigin) -> Pod {
        Pod {
            meta: Meta { uid: "1".into(), ..Meta::default() },
            node_name: "a".into(),
            pod_group: "gang".into(),
            resource_claims: [PodResourceClaim { name: "gpu".into(), origin }].into(),
            ..Pod::default()
        }
    }

    #[test]
    fn a_lasting_toleration_wins_and_then_the_shortest() {
        let deadline = |effect, tolerations: &[(&str, Option<i64>)]| {
            let toleration = |&(effect, seconds): &(&str, Option<i64>)| {
                from_value(json!({"operator": "Exists", "effect": effect, "tolerationSeconds": seconds})).unwrap()
            };
            deadline(&taint("k", effect, Some(100)), &tolerations.iter().map(toleration).collect::<Vec<_>>())
        };
        assert_eq!(deadline("NoExecute", &[("", None)]), Some(second(100)));
        assert_eq!(deadline("NoExecute", &[("NoExecute", Some(60)), ("NoExecute", Some(9))]), Some(second(110)));
        assert_eq!(deadline("NoExecute", &[("NoExecute", Some(60)), ("NoExecute", None)]), None);
        assert_eq!([deadline("NoSchedule", &[]), deadline("None", &[])], [None; 2]);
    }

    #[test]
    fn only_a_scheduled_pod_is_exposed_by_its_claims() {
        let named = pod(ClaimOrigin::Named("c".into()));
        let unscheduled = Pod { node_name: Text::default(), ..named.clone() };
        let pods = [named, unscheduled, pod(ClaimOrigin::ExtendedResources("c".into()))];
        assert_eq!(pods.map(|pod| claim_names(&pod).count()), [1, 0, 1]);
    }

    #[test]
    fn a_group_s_claim_is_its_pods_only_with_sharing() {
        let pod = pod(ClaimOrigin::Template { template: "t".into(), made: Some("c".into()) });
        let may_use = |owner: &str, consumer: Value, sharing| {
            let owner = json!({"apiVersion": "scheduling.k8s.io/v1alpha2", "kind": "PodGroup", "name": owner, "controller": true});
            let claim =
                json!({"metadata": {"name": "c", "ownerReferences": [owner]}, "status": {"reservedFor": [consumer]}});
            may_use(&pod, &from_value(claim).unwrap(), sharing)
        };
        let group = |name| json!({"apiGroup": "scheduling.k8s.io", "resource": "podgroups", "name": name});
        assert!(may_use("gang", group("gang"), GroupSharing::On));
        assert!(!may_use("gang", group("gang"), GroupSharing::Off));
        assert!(!may_use("gang", group("other"), GroupSharing::On));
        assert!(!may_use("other", group("gang"), GroupSharing::On));
    }
}
