//! Stock's `attemptToDeleteItem`: depending on its owners, an object stays, loses some references, or is deleted.

use std::time::Duration;

use shoal_runtime::{Context, Deletion, Error, Kind, Meta, OwnerReference, Propagation, Result, Version};
use shoal_sharding::Class;

use super::{
    FOREGROUND, GarbageCollector, ORPHAN, awaits_dependents, blocks,
    invalid_namespace::Suspect,
    owner_lookup::OwnerState,
    served_kind,
    task::{may_go_unseen, responsible_shard, shard_of},
};

/// How often to read an owner that no cache of ours shows, and so would not be seen to go.
const UNSEEN_OWNER_POLL: Duration = Duration::from_secs(30);

/// How often to look whether an owner's kind has come to exist. It costs no request.
const UNKNOWN_KIND_POLL: Duration = Duration::from_secs(5);

#[derive(Debug, PartialEq)]
enum Decision {
    Keep,
    /// It stays, with only these owners.
    Trim(Vec<OwnerReference>),
    Delete {
        awaited: bool,
    },
}

fn decision(references: &[OwnerReference], owner_states: &[OwnerState]) -> Decision {
    let those = |wanted: fn(OwnerState) -> bool| -> Vec<_> {
        references.iter().zip(owner_states).filter(|(_, it)| wanted(**it)).map(|(it, _)| it.clone()).collect()
    };
    // The orphaning is finished first, and the object is then judged by the owners that it has left.
    if owner_states.contains(&OwnerState::Orphaned) {
        return Decision::Trim(those(|owner_state| owner_state != OwnerState::Orphaned));
    }
    let present = those(|owner_state| owner_state == OwnerState::Present);
    match present.len() {
        all if all == references.len() => Decision::Keep,
        0 => Decision::Delete { awaited: owner_states.contains(&OwnerState::Waiting) },
        _ => Decision::Trim(present),
    }
}

/// The policy that the object's own finalizers ask for. Without them, some kinds would orphan by default.
fn own_policy(meta: &Meta) -> Propagation {
    if meta.has_finalizer(ORPHAN) {
        Propagation::Orphan
    } else if meta.has_finalizer(FOREGROUND) {
        Propagation::Foreground
    } else {
        Propagation::Background
    }
}

impl GarbageCollector {
    pub(super) async fn judge(&self, kind: &Kind, meta: &Meta, cx: &Context) -> Result {
        if meta.is_terminating() {
            return Ok(());
        }
        let mut owner_states = Vec::new();
        for reference in &meta.owner_references {
            match self.owner_state(kind, meta, reference, cx).await? {
                Some(owner_state) => owner_states.push(owner_state),
                None => return Ok(()),
            }
        }
        let outcome = self.carry_out(decision(&meta.owner_references, &owner_states), kind, meta, cx).await;
        let not_found = meta.owner_references.iter().zip(owner_states).filter(|(_, it)| *it == OwnerState::NotFound);
        let suspects = not_found.filter_map(|(reference, _)| self.suspect(kind, meta, reference)).collect();
        self.invalid_namespaces.report(suspects, cx).await;
        outcome
    }

    async fn carry_out(&self, decision: Decision, kind: &Kind, meta: &Meta, cx: &Context) -> Result {
        let api = cx.api_for(kind);
        // Some aggregated APIs have no version that we could make a precondition.
        if decision != Decision::Keep
            && meta.resource_version == Version::NONE
            && api.get(&meta.key()).await?.is_none_or(|live| live.meta.owner_references != meta.owner_references)
        {
            return Err(Error::stale("the object has changed"));
        }
        match decision {
            Decision::Keep => Ok(()),
            Decision::Trim(owners) => api.set_owners(meta, owners).await.map(drop),
            Decision::Delete { awaited: true } => self.delete_for_waiting_owner(kind, meta, cx).await,
            Decision::Delete { awaited: false } => delete(kind, meta, own_policy(meta), cx).await,
        }
    }

    /// What has become of one owner. `None` if that cannot be told for now, and the object must be left alone.
    async fn owner_state(
        &self,
        kind: &Kind,
        meta: &Meta,
        reference: &OwnerReference,
        cx: &Context,
    ) -> Result<Option<OwnerState>> {
        let cached = self.view.owner(&meta.namespace, reference);
        if let Some(owner) = cached.as_ref().filter(|owner| !awaits_dependents(owner.meta())) {
            if may_go_unseen(owner, kind, meta, &cx.layout()) {
                cx.wake_after(UNSEEN_OWNER_POLL);
            }
            return Ok(Some(OwnerState::Present));
        }
        let owner_state = match self.owners.recall(meta, reference) {
            Some(owner_state) => owner_state,
            None => {
                let Some(owner_kind) = served_kind(&self.view.discovery.current(), reference) else {
                    tracing::debug!(%reference.api_version, %reference.kind, "an owner's kind is unknown");
                    cx.wake_after(UNKNOWN_KIND_POLL);
                    return self.owners.without_kind(meta, reference).await;
                };
                // The watch that would show a new owner is often just behind the one that showed its dependent.
                if cached.is_none() && cx.defer() {
                    return Ok(None);
                }
                if owner_kind.namespaced && !kind.namespaced {
                    self.invalid_namespaces.report(Vec::from_iter(self.suspect(kind, meta, reference)), cx).await;
                    return Ok(None);
                }
                self.owners.read(&owner_kind, meta, reference, cx).await?
            }
        };
        match owner_state {
            OwnerState::Present if cached.is_some() => return Err(Error::stale("the cache and a read disagree")),
            OwnerState::Present if responsible_shard(kind, meta, reference, &cx.layout()) == cx.shard() => {
                cx.wake_after(UNSEEN_OWNER_POLL);
            }
            _ => {}
        }
        Ok(Some(owner_state))
    }

    /// A reference whose owner is not in the dependent's namespace, if it could be in another.
    fn suspect(&self, kind: &Kind, dependent: &Meta, reference: &OwnerReference) -> Option<Suspect> {
        let owner_kind = served_kind(&self.view.discovery.current(), reference).filter(|kind| kind.namespaced)?;
        Some(Suspect { kind: kind.clone(), dependent: dependent.clone(), owner_kind, reference: reference.clone() })
    }

    /// Passes a foreground deletion on, so that the owner waits for this object's dependents too.
    async fn delete_for_waiting_owner(&self, kind: &Kind, meta: &Meta, cx: &Context) -> Result {
        let dependents = self.view.dependents(meta);
        if dependents.is_empty() && self.sees_all_dependents(kind, meta, cx) {
            return delete(kind, meta, own_policy(meta), cx).await;
        }
        // A dependent that is waiting already may be our owner too, and each would wait for the other for ever.
        if dependents.iter().any(|it| awaits_dependents(it.meta())) && meta.owner_references.iter().any(blocks) {
            let mut owners = meta.owner_references.clone();
            owners.iter_mut().filter(|owner| blocks(owner)).for_each(|owner| owner.block_owner_deletion = Some(false));
            let unblocked = cx.api_for(kind).set_owners(meta, owners).await?;
            return delete(kind, &unblocked.meta, Propagation::Foreground, cx).await;
        }
        delete(kind, meta, Propagation::Foreground, cx).await
    }

    /// In a split namespace, the dependents of workloads and pods reach their slot. Those of other kinds need not.
    fn sees_all_dependents(&self, kind: &Kind, meta: &Meta, cx: &Context) -> bool {
        let layout = cx.layout();
        let near = || kind.class() != Class::Other && shard_of(kind, meta, &layout) == cx.shard();
        kind.namespaced && (!layout.is_split(&meta.namespace) || near()) && self.view.is_synced()
    }
}

async fn delete(kind: &Kind, meta: &Meta, policy: Propagation, cx: &Context) -> Result {
    tracing::debug!(?policy, "deleting an object that no owner keeps");
    let how = Deletion { propagation: Some(policy), only_if_unchanged: true, ..Deletion::default() };
    cx.api_for(kind).delete(meta, how).await
}

#[cfg(test)]
mod tests {
    use super::{OwnerState::*, *};

    fn owner(index: usize) -> OwnerReference {
        OwnerReference { name: index.to_string().into(), ..OwnerReference::default() }
    }

    fn verdict_on(owner_states: &[OwnerState]) -> Decision {
        decision(&(0..owner_states.len()).map(owner).collect::<Vec<_>>(), owner_states)
    }

    #[test]
    fn an_object_with_no_owners_or_all_of_them_is_kept() {
        assert_eq!([verdict_on(&[]), verdict_on(&[Present, Present])], [Decision::Keep, Decision::Keep]);
    }

    #[test]
    fn one_owner_keeps_an_object_and_the_others_are_dropped() {
        assert_eq!(verdict_on(&[Deleted, Present, Waiting, NotFound]), Decision::Trim(vec![owner(1)]));
    }

    #[test]
    fn a_missed_orphaning_is_finished_before_anything_else() {
        assert_eq!(verdict_on(&[Orphaned]), Decision::Trim(vec![]));
        assert_eq!(verdict_on(&[Orphaned, Deleted]), Decision::Trim(vec![owner(1)]));
    }

    #[test]
    fn an_object_that_no_owner_keeps_is_deleted() {
        assert_eq!(verdict_on(&[Deleted, NotFound]), Decision::Delete { awaited: false });
        assert_eq!(verdict_on(&[Deleted, Waiting]), Decision::Delete { awaited: true });
    }
}
