//! What a pod asks of the cluster. Pods that ask the same share one copy, so each pays only for a pointer.

#![allow(clippy::disallowed_types, reason = "all threads share these tables, and no order depends on them")]

use std::{
    collections::HashMap,
    hash::{BuildHasher, Hash, Hasher, RandomState},
    sync::{Arc, LazyLock, Weak},
};

use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message;

use crate::{Text, TextMap, wire::pb};

static FINGERPRINTS: LazyLock<RandomState> = LazyLock::new(RandomState::new);
static IN_USE: LazyLock<Mutex<HashMap<u64, Weak<Demands>>>> = LazyLock::new(Mutex::default);

/// What a pod asks of the cluster. Amounts are the text of quantities, by the name of the resource.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Demands {
    /// The init containers in their order, and then the regular ones.
    pub containers: Vec<ContainerDemands>,
    /// `spec.resources`, which is for the pod as a whole.
    pub pod: Requirements,
    /// `spec.overhead`.
    pub overhead: TextMap,
    /// Empty if it has none.
    pub priority_class: Text,
    /// Whether its quality of service is `BestEffort`.
    pub best_effort: bool,
    /// Whether it has `activeDeadlineSeconds`.
    pub has_deadline: bool,
    /// Whether an affinity or anti-affinity to other pods names or selects namespaces.
    pub cross_namespace_affinity: bool,
}

/// What one container asks for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ContainerDemands {
    /// The container's name.
    pub name: Text,
    /// When it runs.
    pub stage: Stage,
    /// What its spec says.
    pub wanted: Requirements,
    /// What its node says, if that is something else.
    pub resizing: Option<Resizing>,
}

/// When a container runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Stage {
    /// To its end, before the next one starts.
    Init,
    /// From its turn among the init containers until the pod ends.
    Sidecar,
    /// After all init containers.
    #[default]
    Regular,
}

/// Requests and limits.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Requirements {
    /// The requests.
    pub requests: TextMap,
    /// The limits.
    pub limits: TextMap,
}

/// What a container has, while that differs from its spec.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Resizing {
    /// What it runs with.
    pub enacted: Requirements,
    /// The requests that its node has set aside.
    pub allocated: TextMap,
}

impl Demands {
    /// The amounts are decoded only for the first pod that has them. The rest are known by a hash of their bytes,
    /// under a key that is secret to this process.
    pub(super) fn shared(spec: &pb::PodSpec, status: &pb::PodStatus) -> Arc<Self> {
        let best_effort = status.qos_class == "BestEffort";
        let has_deadline = spec.active_deadline_seconds.is_some_and(|seconds| seconds >= 0);
        let cross_namespace_affinity = spec.affinity.as_ref().is_some_and(crosses_namespaces);

        let mut hasher = FINGERPRINTS.build_hasher();
        (&spec.resources, &spec.overhead, &spec.priority_class_name).hash(&mut hasher);
        (best_effort, has_deadline, cross_namespace_affinity).hash(&mut hasher);
        for (stage, container, status) in containers(spec, status) {
            let reported = status.map(|status| (&status.resources, &status.allocated_resources));
            (stage, &container.name, &container.resources, reported).hash(&mut hasher);
        }

        let mut in_use = IN_USE.lock();
        if let Some(known) = in_use.get(&hasher.finish()).and_then(Weak::upgrade) {
            return known;
        }
        let demands = Arc::new(Self {
            containers: containers(spec, status).map(container_demands).collect(),
            pod: requirements(&spec.resources),
            overhead: amounts(&spec.overhead),
            priority_class: super::text(&spec.priority_class_name),
            best_effort,
            has_deadline,
            cross_namespace_affinity,
        });
        if in_use.len() == in_use.capacity() {
            in_use.retain(|_, demands| demands.strong_count() > 0);
            // Room for as many again, so that sweeps stay rare.
            let kept = in_use.len();
            in_use.reserve(kept);
        }
        in_use.insert(hasher.finish(), Arc::downgrade(&demands));
        demands
    }
}

type Joined<'a> = (Stage, &'a pb::Container, Option<&'a pb::ContainerStatus>);

fn containers<'a>(spec: &'a pb::PodSpec, status: &'a pb::PodStatus) -> impl Iterator<Item = Joined<'a>> {
    let join = |stage, container: &'a pb::Container, statuses: &'a [pb::ContainerStatus]| {
        (stage, container, statuses.iter().find(|status| status.name == container.name))
    };
    let init = spec.init_containers.iter().map(move |container| match container.restart_policy.as_str() {
        "Always" => join(Stage::Sidecar, container, &status.init_container_statuses),
        // It cannot be resized.
        _ => (Stage::Init, container, None),
    });
    init.chain(spec.containers.iter().map(move |container| join(Stage::Regular, container, &status.container_statuses)))
}

fn container_demands((stage, container, status): Joined) -> ContainerDemands {
    let wanted = requirements(&container.resources);
    let reported = status.and_then(|status| {
        let enacted = requirements(status.resources.as_ref()?);
        Some(Resizing { enacted, allocated: amounts(&status.allocated_resources) })
    });
    let resizing = reported.filter(|has| has.enacted != wanted || has.allocated != wanted.requests);
    ContainerDemands { name: Text::from(&container.name), stage, wanted, resizing }
}

fn requirements(encoded: &Bytes) -> Requirements {
    let decoded = pb::Requirements::decode(encoded.clone()).unwrap_or_default();
    Requirements { requests: amounts(&decoded.requests), limits: amounts(&decoded.limits) }
}

fn amounts(encoded: &[Bytes]) -> TextMap {
    let decoded = encoded.iter().filter_map(|amount| pb::Amount::decode(amount.clone()).ok());
    decoded.filter_map(|amount| Some((amount.resource, amount.quantity?.text))).collect()
}

fn crosses_namespaces(affinity: &pb::Affinity) -> bool {
    [&affinity.pod_affinity, &affinity.pod_anti_affinity].into_iter().flatten().any(|rules| {
        let mut terms = rules.required.iter().chain(rules.preferred.iter().filter_map(|it| it.term.as_ref()));
        terms.any(|term| !term.namespaces.is_empty() || term.namespace_selector.is_some())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn demands(wanted: &str, enacted: &str) -> Arc<Demands> {
        let cpu = |text: &str| -> Vec<Bytes> {
            let amount = pb::Amount { resource: "cpu".into(), quantity: Some(pb::Quantity { text: text.into() }) };
            vec![amount.encode_to_vec().into()]
        };
        let requests = |text| Bytes::from(pb::Requirements { requests: cpu(text), limits: Vec::new() }.encode_to_vec());
        let container = pb::Container { resources: requests(wanted), ..Default::default() };
        let reported = pb::ContainerStatus {
            resources: Some(requests(enacted)),
            allocated_resources: cpu(enacted),
            ..Default::default()
        };
        Demands::shared(
            &pb::PodSpec { containers: vec![container], ..Default::default() },
            &pb::PodStatus { container_statuses: vec![reported], ..Default::default() },
        )
    }

    #[test]
    fn pods_that_ask_the_same_share_a_copy() {
        let (settled, resizing) = (demands("1", "1"), demands("1", "2"));
        assert!(Arc::ptr_eq(&settled, &demands("1", "1")));
        assert_eq!(settled.containers[0].wanted.requests.get("cpu"), Some("1"));
        assert_eq!(settled.containers[0].resizing, None);
        assert_eq!(resizing.containers[0].resizing.as_ref().unwrap().allocated.get("cpu"), Some("2"));
    }

    #[test]
    fn copies_that_no_pod_uses_are_forgotten() {
        (0..1000).for_each(|milli| drop(demands(&format!("{milli}m"), "1")));
        assert!(IN_USE.lock().len() < 100);
    }
}
