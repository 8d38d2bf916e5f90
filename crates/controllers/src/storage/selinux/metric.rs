//! Stock's metric of the conflicts that stand. Each scrape works it out from the caches, which are empty on every
//! worker but the role's.

use std::sync::{Arc, LazyLock};

use shoal_runtime::{
    Meta, Text,
    metrics::{GaugeVec, Sampler},
};
use shoal_seams::HashMap;

use super::{Labelling, Mounts};

const LABELS: [&str; 7] =
    ["property", "pod1_namespace", "pod1_name", "pod1_value", "pod2_namespace", "pod2_name", "pod2_value"];

static CONFLICTS: LazyLock<Sampler<Mounts>> = LazyLock::new(|| {
    let help = "Two pods that use the same volume with different SELinux contexts.";
    Sampler::default().export("selinux_warning_controller_selinux_volume_conflict", help, &LABELS, sample)
});

pub(super) fn publish(mounts: Mounts) -> Arc<Mounts> {
    CONFLICTS.add(mounts)
}

fn sample(mounts: &Mounts, gauges: &GaugeVec) {
    let pods = mounts.pods.all();
    // Pods that agree are compared as one, so a volume that thousands share without conflict costs little.
    let mut disks: HashMap<Text, HashMap<Labelling, Vec<&Meta>>> = HashMap::default();
    for pod in &pods {
        for (disk, labelling) in mounts.labellings(pod) {
            disks.entry(disk).or_default().entry(labelling).or_default().push(&pod.meta);
        }
    }
    for ((ours, our_pods), (theirs, their_pods)) in disks.values().flat_map(|camps| pairs(camps, camps)) {
        for conflict in ours.conflicts_with(theirs) {
            for (one, two) in pairs(our_pods, their_pods) {
                let values: [&str; 7] = [
                    conflict.property,
                    &one.namespace,
                    &one.name,
                    conflict.ours,
                    &two.namespace,
                    &two.name,
                    conflict.theirs,
                ];
                gauges.with_label_values(&values).set(1.0);
            }
        }
    }
}

fn pairs<I: IntoIterator<Item: Copy> + Copy>(left: I, right: I) -> impl Iterator<Item = (I::Item, I::Item)> {
    left.into_iter().flat_map(move |one| right.into_iter().map(move |two| (one, two)))
}
