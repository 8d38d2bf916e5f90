//! Tidies a DaemonSet's history. Its pods name their revision by its hash label.

use std::sync::Arc;

use serde_json::json;
use shoal_runtime::{
    Context, Meta, Patch, Resource, Result,
    kinds::{ControllerRevision, DaemonSet, Pod, RevisionData},
};
use shoal_seams::HashSet;

use crate::workloads::{
    history::{History, forget},
    new_pod::REVISION_LABEL,
};

/// A revision that someone has made without the label goes by its name.
pub(super) fn hash_of(revision: &ControllerRevision) -> &str {
    revision.meta.labels.get(REVISION_LABEL).unwrap_or(&revision.meta.name)
}

/// Labels the revisions that have no hash, and merges any copies of the latest into it.
pub(super) async fn repair(history: &mut History, pods: &mut [Arc<Pod>], cx: &Context) -> Result {
    let History { latest, earlier, .. } = history;
    for revision in earlier.iter_mut().chain([&mut *latest]) {
        if !revision.meta.labels.contains(REVISION_LABEL) {
            *revision = set_hash(&revision.meta, hash_of(revision), cx).await?;
        }
    }

    let [hash, data] = [hash_of(latest), json_of(latest)];
    let copies: Vec<_> = earlier.extract_if(.., |revision| json_of(revision) == data).collect();
    for copy in copies.iter().map(|copy| hash_of(copy)).filter(|copy| *copy != hash) {
        for pod in pods.iter_mut().filter(|pod| pod.meta.labels.get(REVISION_LABEL) == Some(copy)) {
            *pod = set_hash(&pod.meta, hash, cx).await?;
        }
    }
    forget(copies.iter().collect(), cx).await
}

/// The oldest revisions beyond the set's limit. One that a pod uses counts towards the limit, but stays.
pub(super) fn surplus<'a>(
    set: &DaemonSet,
    history: &'a History,
    pods: &[Arc<Pod>],
) -> Vec<&'a Arc<ControllerRevision>> {
    let excess = history.earlier.len().saturating_sub(set.spec.revision_history_limit);
    if excess == 0 {
        return Vec::new();
    }
    let used: HashSet<_> = pods.iter().filter_map(|pod| pod.meta.labels.get(REVISION_LABEL)).collect();
    history.earlier.iter().filter(|revision| !used.contains(hash_of(revision))).take(excess).collect()
}

fn json_of(revision: &ControllerRevision) -> &str {
    revision.data.as_ref().map_or("", RevisionData::json)
}

async fn set_hash<K: Resource>(object: &Meta, hash: &str, cx: &Context) -> Result<Arc<K>> {
    cx.api().patch(object, Patch::Merge(json!({"metadata": {"labels": {REVISION_LABEL: hash}}}))).await
}
