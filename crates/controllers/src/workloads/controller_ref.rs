//! Stock's `ControllerRefManager`: a workload adopts the orphans that match its selector, and releases the children
//! that no longer do.

use std::sync::Arc;

use futures::{StreamExt, stream::FuturesUnordered};
use shoal_runtime::{Cache, Change, Context, Error, Keys, Meta, Object, OwnerReference, Resource, Result, kinds::Pod};

use super::{Workload, new_pod::node_of};

/// The children that `owner` controls, and the orphans that it might adopt.
pub(super) fn candidates<C: Object>(children: &Cache<C>, owner: &Meta) -> Vec<Arc<C>> {
    let mut candidates = children.controlled_by(owner);
    candidates.extend(children.uncontrolled(&owner.namespace));
    candidates
}

/// Adopts and releases among `candidates`, by the owner's selector, and returns those that are then the owner's.
pub(super) async fn claim<C: Resource>(
    cx: &Context,
    owner: &impl Workload,
    candidates: Vec<Arc<C>>,
) -> Result<Vec<Arc<C>>> {
    claim_if(cx, owner, candidates, |_| true).await
}

/// Like [`claim`], for an owner that asks more of a child than its labels, as a StatefulSet does of its name.
pub(super) async fn claim_if<W: Workload, C: Resource>(
    cx: &Context,
    owner: &W,
    candidates: Vec<Arc<C>>,
    fits: impl Fn(&C) -> bool,
) -> Result<Vec<Arc<C>>> {
    let (mut owned, mut transfers) = (Vec::with_capacity(candidates.len()), Vec::new());
    for child in candidates {
        let matches = owner.selector().matches(&child.meta().labels) && fits(&child);
        match judge(owner.meta(), child.meta(), matches) {
            Decision::Keep => owned.push(child),
            Decision::Ignore => {}
            Decision::Transfer(transfer) => transfers.push((child, transfer)),
        }
    }
    if !transfers.is_empty() {
        // Boxed, so that this rare path does not add to the size of every reconcile.
        owned.extend(Box::pin(transfer_all::<W, C>(cx, owner.meta(), transfers)).await?);
    }
    Ok(owned)
}

/// A trigger's work for a change to a child: queues its controller, or each workload that might adopt it.
pub(super) fn wake_owners<W: Workload, C: Object>(owners: &Cache<W>, change: Change<&C>, keys: &Keys) {
    let (before, after) = match change {
        // After a handoff the owners are replayed too, and queue themselves.
        Change::Existing(_) => return,
        _ => (change.before().map(C::meta), change.after().map(C::meta)),
    };
    let [former, present] = [before, after].map(|child| child?.controller_key(W::KIND));
    keys.add_all(former.filter(|former| present.as_ref() != Some(former)));
    keys.add_all(present);

    if let Some(orphan) = after.filter(|child| child.controller().is_none() && !child.is_terminating())
        && before.is_none_or(|before| before.controller().is_some() || before.labels != orphan.labels)
    {
        let owners = owners.in_namespace(&orphan.namespace);
        let suitors = owners.iter().filter(|owner| owner.selector().matches(&orphan.labels));
        keys.add_all(suitors.map(|owner| owner.meta().key()));
    }
}

/// Like [`wake_owners`], but not for a change that no workload reads, such as a new address.
pub(super) fn wake_for_pod<W: Workload>(owners: &Cache<W>, change: Change<&Pod>, keys: &Keys) {
    fn standing(pod: &Pod) -> impl PartialEq {
        let Meta { labels, owner_references, .. } = &pod.meta;
        (labels, owner_references, pod.meta.is_terminating(), pod.phase, pod.ready_condition(), node_of(pod))
    }
    if !matches!(change, Change::Updated { old, new } if standing(old) == standing(new)) {
        wake_owners(owners, change, keys);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Decision {
    Keep,
    Ignore,
    Transfer(Transfer),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Transfer {
    Adopt,
    Release,
}

fn judge(owner: &Meta, child: &Meta, matches: bool) -> Decision {
    match child.controller().map(|controller| controller.uid == owner.uid) {
        Some(true) if matches => Decision::Keep,
        // A terminating owner neither adopts nor releases. The garbage collector deletes or orphans its children.
        _ if owner.is_terminating() => Decision::Ignore,
        Some(true) => Decision::Transfer(Transfer::Release),
        None if matches && !child.is_terminating() => Decision::Transfer(Transfer::Adopt),
        _ => Decision::Ignore,
    }
}

/// Returns the children that were adopted.
async fn transfer_all<W: Workload, C: Resource>(
    cx: &Context,
    owner: &Meta,
    transfers: Vec<(Arc<C>, Transfer)>,
) -> Result<Vec<Arc<C>>> {
    if transfers.iter().any(|(_, transfer)| *transfer == Transfer::Adopt) {
        confirm_alive::<W>(cx, owner).await?;
    }
    let mut writes = FuturesUnordered::new();
    for (child, transfer) in transfers {
        writes.push(async move {
            let mut references = child.meta().owner_references.clone();
            references.retain(|reference| reference.uid != owner.uid);
            references.extend((transfer == Transfer::Adopt).then(|| OwnerReference::controlling(W::KIND, owner)));
            let mut finalizers = child.meta().finalizers.clone();
            finalizers.retain(|finalizer| Some(finalizer.as_str()) != W::CHILD_FINALIZER);
            finalizers.extend(W::CHILD_FINALIZER.filter(|_| transfer == Transfer::Adopt).map(Into::into));
            match cx.api::<C>().set_owners_and_finalizers(child.meta(), references, &finalizers).await {
                Ok(child) => Ok((transfer == Transfer::Adopt).then_some(child)),
                Err(error) if error.is_not_found() => Ok(None),
                Err(error) => Err(error),
            }
        });
    }
    // Every write runs to its end: one that is dropped leaves its outcome unknown.
    let mut results = Vec::new();
    while let Some(result) = writes.next().await {
        results.extend(result.transpose());
    }
    results.into_iter().collect()
}

/// Stock's `RecheckDeletionTimestamp`. The cache may show the children of an owner that is deleted with `orphan` as
/// free before it shows the deletion. Adopted again, they would be collected as garbage.
pub(super) async fn confirm_alive<W: Workload>(cx: &Context, owner: &Meta) -> Result {
    match cx.api::<W>().get(&owner.key()).await? {
        Some(live) if live.meta().uid == owner.uid && !live.meta().is_terminating() => Ok(()),
        _ => Err(Error::stale("the would-be owner has been deleted")),
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;

    fn meta(uid: &str, controller: Option<&str>, terminating: bool) -> Meta {
        let reference = |uid: &str| OwnerReference { uid: uid.into(), controller: Some(true), ..Default::default() };
        Meta {
            uid: uid.into(),
            owner_references: controller.map(reference).into_iter().collect(),
            deletion_timestamp: terminating.then_some(Timestamp::UNIX_EPOCH),
            ..Meta::default()
        }
    }

    /// The decisions for a child that matches, and for one that does not.
    fn verdicts(owner_terminating: bool, child: &Meta) -> [Decision; 2] {
        [true, false].map(|matches| judge(&meta("us", None, owner_terminating), child, matches))
    }

    #[test]
    fn labels_decide_what_is_adopted_and_released() {
        use Decision::{Ignore, Keep};
        assert_eq!(verdicts(false, &meta("", Some("us"), false)), [Keep, Decision::Transfer(Transfer::Release)]);
        assert_eq!(verdicts(false, &meta("", None, false)), [Decision::Transfer(Transfer::Adopt), Ignore]);
        assert_eq!(verdicts(false, &meta("", Some("them"), false)), [Ignore, Ignore]);
    }

    #[test]
    fn deletion_stops_transfers() {
        use Decision::{Ignore, Keep};
        assert_eq!(verdicts(true, &meta("", Some("us"), false)), [Keep, Ignore]);
        assert_eq!(verdicts(true, &meta("", None, false)), [Ignore, Ignore]);
        assert_eq!(verdicts(false, &meta("", None, true)), [Ignore, Ignore]);
    }
}
