//! What a Deployment and its ReplicaSets remember in their annotations.

use shoal_runtime::{Meta, TextMap, kinds::Deployment};

use crate::workloads::templates::SENT_TEMPLATE;

/// Orders a Deployment's ReplicaSets. The Deployment bears that of the newest.
pub(super) const REVISION: &str = "deployment.kubernetes.io/revision";
/// The revisions that a ReplicaSet had before it was rolled back to.
pub(super) const REVISION_HISTORY: &str = "deployment.kubernetes.io/revision-history";
/// The Deployment's size when it last resized this ReplicaSet, without and with its surge.
pub(super) const DESIRED_REPLICAS: &str = "deployment.kubernetes.io/desired-replicas";
pub(super) const MAX_REPLICAS: &str = "deployment.kubernetes.io/max-replicas";
/// Asks for a rollback, as `spec.rollbackTo` once did.
pub(super) const ROLLBACK_TO: &str = "deprecated.deployment.rollback.to";

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// In characters. It is stock's figure.
const MAX_HISTORY: usize = 2000;

/// Whether an annotation travels between a Deployment and its ReplicaSet, as a change cause does.
pub(super) fn is_shared(key: &str) -> bool {
    ![LAST_APPLIED, REVISION, REVISION_HISTORY, DESIRED_REPLICAS, MAX_REPLICAS, ROLLBACK_TO, SENT_TEMPLATE]
        .contains(&key)
}

/// The number in an annotation, if there is one.
pub(super) fn number<N: std::str::FromStr>(meta: &Meta, key: &str) -> Option<N> {
    meta.annotations.get(key)?.parse().ok()
}

pub(super) fn revision(meta: &Meta) -> i64 {
    number(meta, REVISION).unwrap_or(0)
}

/// What goes on a ReplicaSet with each change of its size.
pub(super) fn sizes(deployment: &Deployment) -> TextMap {
    let spec = &deployment.spec;
    [(DESIRED_REPLICAS, spec.replicas.to_string()), (MAX_REPLICAS, spec.max_pods().to_string())].into_iter().collect()
}

/// The annotations that `set` lacks to be the Deployment's newest, with a revision of at least `least_revision`.
pub(super) fn missing_from_newest(deployment: &Meta, set: &Meta, least_revision: i64) -> TextMap {
    let mut missing: TextMap = (deployment.annotations.iter())
        .filter(|(key, value)| is_shared(key) && set.annotations.get(key) != Some(value))
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect();
    if revision(set) < least_revision {
        missing.insert(REVISION, least_revision.to_string());
        if let Some(former) = set.annotations.get(REVISION) {
            missing.insert(REVISION_HISTORY, extend_history(set.annotations.get(REVISION_HISTORY), former));
        }
    }
    missing
}

fn extend_history(history: Option<&str>, revision: &str) -> String {
    let whole = history.filter(|history| !history.is_empty()).map_or(revision.into(), |it| format!("{it},{revision}"));
    let mut kept = whole.as_str();
    while kept.len() > MAX_HISTORY
        && let Some((_, rest)) = kept.split_once(',')
    {
        kept = rest;
    }
    kept.to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn annotated<const N: usize>(annotations: [(&str, &str); N]) -> Meta {
        Meta { annotations: annotations.into(), ..Meta::default() }
    }

    #[test]
    fn a_revived_set_takes_the_next_revision_and_remembers_its_last() {
        let deployment = annotated([("cause", "undo"), ("same", "x"), (LAST_APPLIED, "{}"), (REVISION, "4")]);
        let set = annotated([("cause", "first"), ("same", "x"), (REVISION, "3"), (REVISION_HISTORY, "1")]);
        let expected = [("cause", "undo"), (REVISION, "5"), (REVISION_HISTORY, "1,3")];
        assert_eq!(missing_from_newest(&deployment, &set, 5), expected.into());
    }

    #[test]
    fn a_revision_never_falls() {
        assert!(missing_from_newest(&Meta::default(), &annotated([(REVISION, "10")]), 9).is_empty());
    }

    #[test]
    fn a_long_history_loses_its_oldest_entries() {
        let history = extend_history(Some(&["1000"; 400].join(",")), "2000");
        assert!(history.len() == 1999 && history.starts_with("1000,") && history.ends_with(",2000"));
    }
}
