//! How much of each item an object uses, and which changes to an object can alter that.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use shoal_runtime::{
    Text,
    kinds::{
        Demands, PersistentVolumeClaim, Pod, PodResourceClaim, Quantity, resource_quota::QuotaSpec, service::Service,
    },
};
use shoal_seams::HashMap;

use super::{
    item::{PodItem, ServiceItem, VolumeItem},
    scope,
};
use crate::policy::pod_resources::{
    ResizeBasis, {self},
};

/// The pods in a quota's scope. Those that ask the same are taken together, so their amounts are parsed once.
#[derive(Default)]
pub(super) struct PodTally {
    stored: i64,
    live: Vec<(Arc<Demands>, ResizeBasis, i64)>,
    /// When the first terminating pod stops counting, if it is still there.
    pub next_expiry: Option<Timestamp>,
}

impl PodTally {
    pub(super) fn of(quota: &QuotaSpec, pods: &[Arc<Pod>], now: Timestamp) -> Self {
        let (mut tally, mut places) = (Self::default(), HashMap::default());
        for pod in pods.iter().filter(|pod| scope::admits(quota, |it| it.is_met_by_pod(&pod.demands))) {
            tally.stored += 1;
            if !is_live(pod, now) {
                continue;
            }
            tally.next_expiry = tally.next_expiry.into_iter().chain(charged_until(pod)).min();
            let basis = ResizeBasis::at_most(pod);
            let place = *places.entry((Arc::as_ptr(&pod.demands), basis)).or_insert_with(|| {
                tally.live.push((pod.demands.clone(), basis, 0));
                tally.live.len() - 1
            });
            tally.live[place].2 += 1;
        }
        tally
    }

    pub(super) fn total(&self, item: PodItem) -> Quantity {
        match item {
            PodItem::Stored => self.stored.into(),
            PodItem::Live => self.live.iter().map(|&(_, _, count)| Quantity::from(count)).sum(),
            PodItem::Compute(field, resource) => (self.live.iter())
                .filter_map(|(demands, basis, count)| {
                    Some(pod_resources::total(demands, field, resource, *basis)? * *count)
                })
                .sum(),
        }
    }
}

/// Whether a pod is charged for its resources.
pub(super) fn is_live(pod: &Pod, now: Timestamp) -> bool {
    !pod.is_finished() && charged_until(pod).is_none_or(|time| now < time)
}

/// A pod that still exists one grace period after its deletion timestamp is taken to be on a lost node, and is not
/// charged.
fn charged_until(pod: &Pod) -> Option<Timestamp> {
    let grace = SignedDuration::from_secs(pod.meta.deletion_grace_period_seconds?);
    pod.meta.deletion_timestamp?.checked_add(grace).ok()
}

/// The claim that the pod's status gives for its extended resources.
pub(super) fn named_claim(pod: &Pod) -> Option<&Text> {
    pod.resource_claims.iter().find(|entry| entry.is_for_extended_resources()).and_then(PodResourceClaim::claim)
}

pub(super) fn pod_has_changed(old: &Pod, new: &Pod) -> bool {
    let standing = |pod| (Pod::is_finished(pod), charged_until(pod), ResizeBasis::at_most(pod), named_claim(pod));
    standing(old) != standing(new) || old.demands != new.demands
}

pub(super) fn of_service(service: &Service, item: ServiceItem) -> i64 {
    let spec = &service.spec;
    match (item, spec.service_type.as_str()) {
        (ServiceItem::Count, _) | (ServiceItem::LoadBalancers, "LoadBalancer") => 1,
        (ServiceItem::NodePorts, "LoadBalancer") if spec.allocate_load_balancer_node_ports == Some(false) => {
            spec.ports.iter().filter(|port| port.node_port != 0).count() as i64
        }
        (ServiceItem::NodePorts, "NodePort" | "LoadBalancer") => spec.ports.len() as i64,
        _ => 0,
    }
}

pub(super) fn service_has_changed(old: &Service, new: &Service) -> bool {
    [ServiceItem::NodePorts, ServiceItem::LoadBalancers].iter().any(|&it| of_service(old, it) != of_service(new, it))
}

pub(super) fn of_volume_claims(quota: &QuotaSpec, claims: &[Arc<PersistentVolumeClaim>], item: VolumeItem) -> Quantity {
    (claims.iter())
        .filter(|claim| item.class.is_none_or(|class| claim.storage_class() == class))
        .filter(|claim| scope::admits(quota, |it| it.is_met_by_volume_claim(claim)))
        .map(|claim| if item.storage { storage(claim) } else { 1.into() })
        .sum()
}

/// A volume that has begun to grow stays charged for that size, even if its claim then asks for less.
fn storage(claim: &PersistentVolumeClaim) -> Quantity {
    claim.status.allocated_resources.storage.max(claim.spec.resources.requests.storage).rounded_up()
}

pub(super) fn volume_claim_has_changed(old: &PersistentVolumeClaim, new: &PersistentVolumeClaim) -> bool {
    storage(old) != storage(new)
        || old.storage_class() != new.storage_class()
        || old.attributes_classes().ne(new.attributes_classes())
}

#[cfg(test)]
mod tests {
    use shoal_runtime::{
        Meta,
        kinds::{Phase, Requirements},
    };

    use super::*;
    use crate::policy::pod_resources::ResourceField;

    #[test]
    fn finished_and_overdue_pods_are_stored_but_not_live() {
        let second = |second| Timestamp::from_second(second).unwrap();
        let requirements = Requirements { requests: [("memory", "1Gi")].into(), ..Requirements::default() };
        let running = Pod { demands: Arc::new(Demands { pod: requirements, ..Demands::default() }), ..Pod::default() };
        let deleted =
            Meta { deletion_timestamp: Some(second(100)), deletion_grace_period_seconds: Some(30), ..Meta::default() };
        let pods = [Pod { phase: Phase::Failed, ..running.clone() }, Pod { meta: deleted, ..running.clone() }, running];
        let pods = pods.map(Arc::new);

        let items = [PodItem::Stored, PodItem::Live, PodItem::Compute(ResourceField::Request, "memory")];
        let [before, after] = [129, 130].map(|now| PodTally::of(&QuotaSpec::default(), &pods, second(now)));
        assert_eq!(items.map(|item| before.total(item).to_string()), ["3", "2", "2Gi"]);
        assert_eq!(items.map(|item| after.total(item).to_string()), ["3", "1", "1Gi"]);
        assert_eq!([before.next_expiry, after.next_expiry], [Some(second(130)), None]);
    }
}
