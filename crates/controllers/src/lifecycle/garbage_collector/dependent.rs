//! Judges an object by its owners: it stays, loses some references, or is deleted.

use std::time::Duration;

use shoal_runtime::{Context, Deletion, Error, EventType, Kind, Meta, OwnerReference, Propagation, Result, Version};
use shoal_sharding::Class;

use super::{
    FOREGROUND, GarbageCollector, ORPHAN, awaits_dependents, blocks,
    inquest::{Standing, is_in_any_namespace},
    owner_kind,
    task::{may_go_unseen, shard_of, steward},
};

/// How often to read an owner that no cache of ours shows, and so would not be seen to go.
const UNSEEN_OWNER_POLL: Duration = Duration::from_secs(30);

/// How often to look whether an owner's kind has come to exist. It costs no request.
const UNKNOWN_KIND_POLL: Duration = Duration::from_secs(5);

#[derive(Debug, PartialEq)]
enum Verdict {
    Keep,
    /// It stays, with only these owners.
    Trim(Vec<OwnerReference>),
    Delete {
        awaited: bool,
    },
}

fn verdict(references: &[OwnerReference], standings: &[Standing]) -> Verdict {
    let present = references.iter().zip(standings).filter(|(_, standing)| **standing == Standing::Present);
    let present: Vec<_> = present.map(|(reference, _)| reference.clone()).collect();
    match present.len() {
        all if all == references.len() => Verdict::Keep,
        0 => Verdict::Delete { awaited: standings.contains(&Standing::Waiting) },
        _ => Verdict::Trim(present),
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
        let mut standings = Vec::new();
        for reference in &meta.owner_references {
            match self.standing(kind, meta, reference, cx).await? {
                Some(standing) => standings.push(standing),
                None => return Ok(()),
            }
        }
        let verdict = verdict(&meta.owner_references, &standings);
        let api = cx.api_for(kind);
        // Some aggregated APIs have no version that we could make a precondition.
        if verdict != Verdict::Keep
            && meta.resource_version == Version::NONE
            && api.get(&meta.key()).await?.is_none_or(|live| live.meta.owner_references != meta.owner_references)
        {
            return Err(Error::stale("the object has changed"));
        }
        match verdict {
            Verdict::Keep => Ok(()),
            Verdict::Trim(owners) => api.set_owners(meta, owners).await.map(drop),
            Verdict::Delete { awaited: true } => self.delete_for_waiting_owner(kind, meta, cx).await,
            Verdict::Delete { awaited: false } => delete(kind, meta, own_policy(meta), cx).await,
        }
    }

    /// What has become of one owner. `None` if that cannot be told for now, and the object must be left alone.
    async fn standing(
        &self,
        kind: &Kind,
        meta: &Meta,
        reference: &OwnerReference,
        cx: &Context,
    ) -> Result<Option<Standing>> {
        let cached = self.view.owner(&meta.namespace, reference);
        if let Some(owner) = cached.as_ref().filter(|owner| !awaits_dependents(owner.meta())) {
            if may_go_unseen(owner, kind, meta, &cx.layout()) {
                cx.wake_after(UNSEEN_OWNER_POLL);
            }
            return Ok(Some(Standing::Present));
        }
        let standing = match self.inquest.recall(&meta.namespace, reference) {
            Some(standing) => standing,
            None => {
                let catalog = self.view.discovery.current();
                let Some(owner_kind) = owner_kind(&catalog, reference) else {
                    tracing::debug!(%reference.api_version, %reference.kind, "an owner's kind is unknown");
                    cx.wake_after(UNKNOWN_KIND_POLL);
                    return Ok(None);
                };
                // The watch that would show a new owner is often just behind the one that showed its dependent.
                if cached.is_none() && cx.defer() {
                    return Ok(None);
                }
                if owner_kind.namespaced && !kind.namespaced {
                    if is_in_any_namespace(owner_kind, reference, cx).await {
                        report_invalid_namespace(kind, meta, reference, cx);
                    }
                    return Ok(None);
                }
                self.inquest.ask(owner_kind, &meta.namespace, reference, cx).await?
            }
        };
        match standing {
            Standing::Present if cached.is_some() => return Err(Error::stale("the cache and a read disagree")),
            Standing::Present if steward(kind, meta, reference, &cx.layout()) == cx.shard() => {
                cx.wake_after(UNSEEN_OWNER_POLL);
            }
            Standing::Elsewhere => report_invalid_namespace(kind, meta, reference, cx),
            Standing::Present | Standing::Waiting | Standing::Gone => {}
        }
        Ok(Some(standing))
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

fn report_invalid_namespace(kind: &Kind, meta: &Meta, reference: &OwnerReference, cx: &Context) {
    let (OwnerReference { api_version, kind: owner_kind, name, uid, .. }, namespace) = (reference, &meta.namespace);
    let message = format!(
        "ownerRef [{api_version}/{owner_kind}, namespace: {namespace}, name: {name}, uid: {uid}] \
         does not exist in namespace \"{namespace}\""
    );
    cx.event(kind, meta, EventType::Warning, "OwnerRefInvalidNamespace", message);
}

#[cfg(test)]
mod tests {
    use super::{Standing::*, *};

    fn owner(index: usize) -> OwnerReference {
        OwnerReference { name: index.to_string().into(), ..OwnerReference::default() }
    }

    fn verdict_on(standings: &[Standing]) -> Verdict {
        verdict(&(0..standings.len()).map(owner).collect::<Vec<_>>(), standings)
    }

    #[test]
    fn an_object_with_no_owners_or_all_of_them_is_kept() {
        assert_eq!([verdict_on(&[]), verdict_on(&[Present, Present])], [Verdict::Keep, Verdict::Keep]);
    }

    #[test]
    fn one_owner_keeps_an_object_and_the_others_are_dropped() {
        assert_eq!(verdict_on(&[Gone, Present, Waiting, Elsewhere]), Verdict::Trim(vec![owner(1)]));
    }

    #[test]
    fn an_object_that_no_owner_keeps_is_deleted() {
        assert_eq!(verdict_on(&[Gone, Elsewhere]), Verdict::Delete { awaited: false });
        assert_eq!(verdict_on(&[Gone, Waiting]), Verdict::Delete { awaited: true });
    }
}
