//! What ResourceClaims use: the devices of a class, and the extended resources that stand for those.

use std::sync::Arc;

use jiff::Timestamp;
use shoal_runtime::{
    Resource,
    kinds::{
        Pod, Quantity,
        devices::DeviceClass,
        resource_claim::{DeviceChoice, ResourceClaim},
    },
};

use super::usage;
use crate::{
    policy::pod_resources::{
        ResizeBasis, ResourceField, {self},
    },
    settings::Features,
};

/// The most devices that one claim can be given, and so what a request for all of them is charged.
const MAX_DEVICES: i64 = 32;

/// The scheduler's mark on the claim that it makes for a pod's extended resources.
const EXTENDED_ANNOTATION: &str = "resource.kubernetes.io/extended-resource-claim";

/// A request with alternatives is charged the worst case among the classes that count.
pub(super) fn of_classes(claim: &ResourceClaim, counts: impl Fn(&str) -> bool) -> Quantity {
    let devices = |choice: &DeviceChoice| match choice.allocation_mode.as_str() {
        _ if !counts(&choice.device_class_name) => 0,
        "ExactCount" => choice.count,
        "All" => MAX_DEVICES,
        _ => 0,
    };
    (claim.spec.devices.requests.iter())
        .filter_map(|request| request.exactly.iter().chain(&request.first_available).map(devices).max())
        .map(Quantity::from)
        .sum()
}

/// What a claim adds to an extended resource that `classes` provide. `payer` is the pod that was charged for it first.
pub(super) fn of_extended_resource(
    claim: &ResourceClaim,
    resource: &str,
    classes: &[Arc<DeviceClass>],
    payer: Option<&Pod>,
    now: Timestamp,
) -> Quantity {
    let devices = of_classes(claim, |name| classes.iter().any(|class| class.meta.name == name));
    let paid = (payer.filter(|pod| usage::is_live(pod, now))).and_then(|pod| {
        pod_resources::total(&pod.demands, ResourceField::Request, resource, ResizeBasis::at_most(pod))
    });
    (devices - paid.unwrap_or_default()).max(Quantity::default())
}

/// Whether the claim stands for the extended resources of the pod, whose claims are `owned`. Anyone can annotate a
/// claim, so the pod's status has the last word (`getVerifiedPodUsage`).
pub(super) fn stands_for(claim: &ResourceClaim, pod: &Pod, owned: &[Arc<ResourceClaim>], features: Features) -> bool {
    let is_candidate = |claim: &ResourceClaim| is_marked(claim) && claim.meta.is_controlled_by(&pod.meta.uid);
    let age = |claim: &ResourceClaim| (claim.meta.creation_timestamp, claim.meta.name.clone());
    is_candidate(claim)
        && match usage::named_claim(pod) {
            Some(name) => *name == claim.meta.name,
            None => !features.since(36) || !owned.iter().any(|other| is_candidate(other) && age(other) < age(claim)),
        }
}

/// A claim's spec cannot change, but its owner can.
pub(super) fn claim_has_changed(old: &ResourceClaim, new: &ResourceClaim) -> bool {
    let payer = |claim: &ResourceClaim| claim.meta.controller_key(Pod::KIND).filter(|_| is_marked(claim));
    payer(old) != payer(new)
}

fn is_marked(claim: &ResourceClaim) -> bool {
    claim.meta.annotations.get(EXTENDED_ANNOTATION) == Some("true")
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};
    use shoal_runtime::{
        Meta, Text,
        kinds::{ClaimOrigin, ContainerDemands, Demands, Phase, PodResourceClaim, Requirements},
    };
    use shoal_sharding::KubeVersion;

    use super::*;

    const GPU: &str = "example.com/gpu";

    fn claim(name: &str, owner: &str, count: i64) -> Arc<ResourceClaim> {
        let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": "train", "uid": owner, "controller": true});
        let metadata = json!({"name": name, "annotations": {EXTENDED_ANNOTATION: "true"}, "ownerReferences": [owner]});
        let request = json!({"exactly": {"deviceClassName": "gpu", "allocationMode": "ExactCount", "count": count}});
        Arc::new(from_value(json!({"metadata": metadata, "spec": {"devices": {"requests": [request]}}})).unwrap())
    }

    fn pod() -> Pod {
        let wanted = Requirements { requests: [(GPU, "2")].into(), ..Requirements::default() };
        let demands =
            Demands { containers: vec![ContainerDemands { wanted, ..Default::default() }], ..Default::default() };
        Pod { meta: Meta { uid: "1".into(), ..Meta::default() }, demands: Arc::new(demands), ..Pod::default() }
    }

    #[test]
    fn a_claim_adds_only_what_its_live_pod_has_not_paid_for() {
        let classes = [Arc::new(from_value(json!({"metadata": {"name": "gpu"}})).unwrap())];
        let added = |count, payer: Option<Pod>| {
            of_extended_resource(&claim("a", "1", count), GPU, &classes, payer.as_ref(), Timestamp::UNIX_EPOCH).whole()
        };
        assert_eq!([added(3, None), added(3, Some(pod())), added(1, Some(pod()))], [3, 1, 0]);
        assert_eq!(added(3, Some(Pod { phase: Phase::Succeeded, ..pod() })), 3);
    }

    #[test]
    fn alternatives_that_provide_the_same_resource_are_charged_once() {
        let names = ["old", "new"];
        let classes = names.map(|name| Arc::new(from_value(json!({"metadata": {"name": name}})).unwrap()));
        let choices = names.map(|name| json!({"deviceClassName": name, "allocationMode": "ExactCount", "count": 2}));
        let claim = from_value(json!({"spec": {"devices": {"requests": [{"firstAvailable": choices}]}}})).unwrap();
        assert_eq!(of_extended_resource(&claim, GPU, &classes, None, Timestamp::UNIX_EPOCH).whole(), 2);
    }

    #[test]
    fn from_1_36_a_pod_pays_for_only_one_claim() {
        let claims = [claim("b", "1", 2), claim("c", "1", 2), claim("a", "another", 2)];
        let paid_for = |pod: &Pod, minor| {
            claims.each_ref().map(|claim| stands_for(claim, pod, &claims, Features::of(KubeVersion::v1(minor))))
        };
        assert_eq!([paid_for(&pod(), 35), paid_for(&pod(), 36)], [[true, true, false], [true, false, false]]);

        let entry = PodResourceClaim { name: Text::default(), origin: ClaimOrigin::ExtendedResources("c".into()) };
        let scheduled = Pod { resource_claims: [entry].into(), ..pod() };
        assert_eq!([paid_for(&scheduled, 35), paid_for(&scheduled, 36)], [[false, true, false]; 2]);
    }
}
