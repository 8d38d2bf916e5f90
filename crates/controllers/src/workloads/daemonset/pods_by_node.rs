//! A DaemonSet's pods, node by node, and the status that they add up to.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use shoal_runtime::{
    Text,
    kinds::{DaemonSet, Node, Operators, Pod, daemon_set::Status},
};
use shoal_seams::HashMap;

use super::placement::{Fit, Placement};
use crate::workloads::new_pod::{REVISION_LABEL, node_of};

/// The server raises this on a set with each change of its template.
const GENERATION_ANNOTATION: &str = "deprecated.daemonset.template.generation";
pub(super) const GENERATION_LABEL: &str = "pod-template-generation";

pub(super) fn template_generation(set: &DaemonSet) -> Option<&str> {
    set.meta.annotations.get(GENERATION_ANNOTATION).filter(|text| text.parse::<i64>().is_ok())
}

/// A node that should have a pod, or has one.
pub(super) struct NodePods<'a> {
    pub node: &'a Text,
    pub fit: Fit,
    /// Bound pods come first, and then older ones.
    pub pods: Vec<&'a Arc<Pod>>,
}

impl<'a> NodePods<'a> {
    /// The pods that are not being deleted.
    pub fn staying(&self) -> impl Iterator<Item = &'a Arc<Pod>> {
        self.pods.iter().copied().filter(|pod| !pod.meta.is_terminating())
    }
}

/// A set, its pods and the nodes at one moment.
pub(super) struct PodsByNode<'a> {
    pub set: &'a DaemonSet,
    pub sites: Vec<NodePods<'a>>,
    hash: &'a str,
    template_generation: Option<&'a str>,
    now: Timestamp,
}

impl<'a> PodsByNode<'a> {
    /// `hash` is that of the set's latest revision.
    pub fn new(
        set: &'a DaemonSet,
        hash: &'a str,
        nodes: &'a [Arc<Node>],
        pods: &'a [Arc<Pod>],
        operators: Operators,
        now: Timestamp,
    ) -> Self {
        // A finalizer may keep a pod long after it has ended, and its node must not wait for that.
        let matters = |pod: &&Arc<Pod>| !(pod.is_finished() && pod.meta.is_terminating() || node_of(pod).is_empty());
        let mut by_node: HashMap<&Text, Vec<_>> = HashMap::with_capacity_and_hasher(pods.len(), Default::default());
        for pod in pods.iter().filter(matters) {
            by_node.entry(node_of(pod)).or_default().push(pod);
        }

        let placement = Placement::of(set, operators);
        let mut sites = Vec::with_capacity(by_node.len());
        for node in nodes {
            let (fit, pods) = (placement.fit(node), by_node.remove(&node.meta.name).unwrap_or_default());
            if fit == Fit::Wanted || !pods.is_empty() {
                sites.push(NodePods { node: &node.meta.name, fit, pods });
            }
        }
        sites.extend(by_node.into_iter().map(|(node, pods)| NodePods { node, fit: Fit::Gone, pods }));
        for node_pods in &mut sites {
            node_pods.pods.sort_by_key(|&pod| (pod.node_name.is_empty(), pod.meta.creation_timestamp, &pod.meta.name));
        }
        Self { set, sites, hash, template_generation: template_generation(set), now }
    }

    /// How many nodes should have a pod.
    pub fn wanted(&self) -> usize {
        self.sites.iter().filter(|node_pods| node_pods.fit == Fit::Wanted).count()
    }

    /// Either label suffices, so a new spelling of the same template restarts nothing.
    pub fn is_updated(&self, pod: &Pod) -> bool {
        pod.meta.labels.get(REVISION_LABEL) == Some(self.hash)
            || self.template_generation.is_some_and(|ours| pod.meta.labels.get(GENERATION_LABEL) == Some(ours))
    }

    pub fn is_available(&self, pod: &Pod) -> bool {
        self.available_at(pod).is_some_and(|at| at <= self.now)
    }

    /// When the next pod becomes available, which no change to an object will announce.
    pub fn next_availability(&self) -> Option<Timestamp> {
        let pods = self.sites.iter().flat_map(|node_pods| &node_pods.pods);
        pods.filter_map(|pod| self.available_at(pod)).filter(|at| *at > self.now).min()
    }

    /// Each node counts once, by its first pod.
    pub fn status(&self, collision_count: i32) -> Status {
        let mut status = Status {
            observed_generation: self.set.meta.generation,
            collision_count: Some(collision_count).filter(|count| *count != 0).or(self.set.status.collision_count),
            conditions: self.set.status.conditions.clone(),
            ..Status::default()
        };
        for node_pods in &self.sites {
            match node_pods.fit {
                Fit::Wanted => status.desired_number_scheduled += 1,
                Fit::Closed | Fit::Barred => status.number_misscheduled += 1,
                Fit::Gone => {}
            }
            if let (Fit::Wanted, Some(pod)) = (node_pods.fit, node_pods.pods.first()) {
                status.current_number_scheduled += 1;
                status.updated_number_scheduled += i32::from(self.is_updated(pod));
                status.number_ready += i32::from(pod.is_ready());
                status.number_available += i32::from(self.is_available(pod));
            }
        }
        Status { number_unavailable: status.desired_number_scheduled - status.number_available, ..status }
    }

    fn available_at(&self, pod: &Pod) -> Option<Timestamp> {
        pod.available_at(Duration::from_secs(self.set.spec.min_ready_seconds.into()))
    }
}
