//! Starts a role's controller whose work does not begin with any object in the cluster.

use shoal_runtime::{Cache, Change, ObjectKey, Setup, kinds::Namespace};

/// Every cluster has it, and it cannot be deleted.
pub(crate) const SYSTEM_NAMESPACE: &str = "kube-system";

/// Queues the cluster-scoped `key` whenever the role is gained.
pub(crate) fn wake_on_grant(setup: &mut Setup, key: &'static str) -> Cache<Namespace> {
    setup.watch(move |change: Change<&Namespace>, keys| {
        if change.latest().meta.name == SYSTEM_NAMESPACE {
            keys.add(ObjectKey::cluster_scoped(key));
        }
    })
}
