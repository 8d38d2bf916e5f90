//! Sees to the dependents of an owner that is being deleted, and then lets it go.

use std::time::Duration;

use shoal_runtime::{Context, Error, Kind, Meta, Result};
use shoal_sharding::Class;

use super::{
    FOREGROUND, GarbageCollector, ORPHAN, awaits_dependents, blocks,
    census::{Breadth, Dependent},
    orphans_dependents,
};
use crate::lifecycle::try_all;

/// How often to read a blocking dependent that another worker is deleting. It is one GET for each waiting owner.
const UNSEEN_BLOCKER_POLL: Duration = Duration::from_secs(1);

impl GarbageCollector {
    pub(super) async fn finalize(&self, kind: &Kind, owner: &Meta, cx: &Context) -> Result {
        let finalizer = if orphans_dependents(owner) {
            self.orphan_dependents(owner, cx).await?.then_some(ORPHAN)
        } else if awaits_dependents(owner) {
            self.is_unblocked(kind, owner, cx).await?.then_some(FOREGROUND)
        } else {
            None
        };
        match finalizer {
            Some(finalizer) => cx.api_for(kind).remove_finalizer(owner, finalizer).await.map(drop),
            None => Ok(()),
        }
    }

    /// Says whether all are released. One that was missed would be deleted, so the caches' word is not enough.
    async fn orphan_dependents(&self, owner: &Meta, cx: &Context) -> Result<bool> {
        let cached = self.view.dependents(owner);
        try_all(cached.iter().map(|it| release(&it.kind, it.meta(), owner, cx)).collect()).await?;
        let Some(rest) = self.census.dependents(owner, Breadth::AllKinds, &self.view, cx).await? else {
            return Ok(false);
        };
        try_all(rest.iter().map(|it| release(&it.kind, &it.meta, owner, cx)).collect()).await?;
        if self.view.dependents(owner).is_empty() { Ok(true) } else { Err(Error::stale("a new dependent has come")) }
    }

    async fn is_unblocked(&self, kind: &Kind, owner: &Meta, cx: &Context) -> Result<bool> {
        // The dependents of a workload or a pod reach its slot, even in a split namespace.
        let sees_all = kind.namespaced && (kind.class() != Class::Other || !cx.layout().is_split(&owner.namespace));
        if self.view.dependents(owner).iter().any(|dependent| is_blocking(dependent.meta(), owner)) {
            if !sees_all {
                // It may leave the cache with no event, when its namespace is narrowed or its slot moves.
                cx.wake_after(UNSEEN_BLOCKER_POLL);
            }
            return Ok(false);
        }
        let breadth = match sees_all {
            true if self.view.is_synced() => return Ok(true),
            true => Breadth::UnsyncedKinds,
            false => Breadth::AllKinds,
        };
        let Some(mut blockers) = self.census.dependents(owner, breadth, &self.view, cx).await? else {
            return Ok(false);
        };
        blockers.retain(|dependent| is_blocking(&dependent.meta, owner));
        while let Some(Dependent { kind, meta }) = blockers.last() {
            if cx.api_for(kind).get(&meta.key()).await?.is_some_and(|live| is_blocking(&live.meta, owner)) {
                self.census.keep(owner, breadth, blockers);
                cx.wake_after(UNSEEN_BLOCKER_POLL);
                return Ok(false);
            }
            blockers.pop();
        }
        Ok(true)
    }
}

fn is_blocking(dependent: &Meta, owner: &Meta) -> bool {
    dependent.owner_references.iter().any(|reference| reference.uid == owner.uid && blocks(reference))
}

async fn release(kind: &Kind, dependent: &Meta, owner: &Meta, cx: &Context) -> Result {
    let others = dependent.owner_references.iter().filter(|reference| reference.uid != owner.uid);
    cx.api_for(kind).set_owners(dependent, others.cloned().collect()).await.map(drop)
}
