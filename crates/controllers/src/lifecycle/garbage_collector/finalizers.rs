//! Orphans or awaits the dependents of a terminating owner, and then removes its finalizer.

use std::time::Duration;

use shoal_runtime::{Context, Error, Kind, Meta, Result};
use shoal_seams::HashSet;

use super::{
    FOREGROUND, GarbageCollector, ORPHAN, awaits_dependents, blocks,
    dependent_search::{Dependent, SearchScope},
    orphans_dependents,
};
use crate::lifecycle::try_all;

/// How often to read a blocking dependent that another worker is deleting. It is one GET for each waiting owner.
const UNSEEN_BLOCKER_POLL: Duration = Duration::from_secs(1);

impl GarbageCollector {
    pub(super) async fn finalize(&self, kind: &Kind, owner: &Meta, cx: &Context) -> Result {
        if self.view.objects.is_synced(kind) {
            return self.finalize_current(kind, owner, cx).await;
        }
        // A cache whose list is failing may show a deletion that a restore of etcd has undone.
        match cx.api_for(kind).get(&owner.key()).await? {
            Some(live) => self.finalize_current(kind, &live.meta, cx).await,
            None => Ok(()),
        }
    }

    async fn finalize_current(&self, kind: &Kind, owner: &Meta, cx: &Context) -> Result {
        let scope = SearchScope::of(kind, owner, &cx.layout());
        let finalizer = if orphans_dependents(owner) {
            self.orphan_dependents(owner, scope, cx).await?.then_some(ORPHAN)
        } else if awaits_dependents(owner) {
            self.is_unblocked(owner, scope, cx).await?.then_some(FOREGROUND)
        } else {
            None
        };
        match finalizer {
            Some(finalizer) => cx.api_for(kind).remove_finalizer(owner, finalizer).await.map(drop),
            None => Ok(()),
        }
    }

    /// Says whether all are released.
    async fn orphan_dependents(&self, owner: &Meta, scope: SearchScope, cx: &Context) -> Result<bool> {
        let Some(listed) = self.search.find(owner, scope, cx).await? else { return Ok(false) };
        let (cached, mut seen) = (self.view.dependents(owner), HashSet::default());
        // The listed version of an object comes first, as the watch may be behind.
        let all = listed.iter().map(|it| (&it.kind, &it.meta)).chain(cached.iter().map(|it| (&it.kind, it.meta())));
        let distinct: Vec<_> = all.filter(|(_, meta)| seen.insert(&meta.uid)).collect();
        try_all(distinct.into_iter().map(|(kind, meta)| release(kind, meta, owner, cx)).collect()).await?;
        if self.view.dependents(owner).is_empty() { Ok(true) } else { Err(Error::stale("a new dependent has come")) }
    }

    async fn is_unblocked(&self, owner: &Meta, scope: SearchScope, cx: &Context) -> Result<bool> {
        let sees_all = scope == SearchScope::Unsynced;
        if self.view.dependents(owner).iter().any(|dependent| is_blocking(dependent.meta(), owner)) {
            if !sees_all {
                // It may leave the cache with no event, when its namespace is narrowed or its slot moves.
                cx.wake_after(UNSEEN_BLOCKER_POLL);
            }
            return Ok(false);
        }
        if sees_all && self.view.is_synced() {
            return Ok(true);
        }
        let Some(mut blockers) = self.search.find(owner, scope, cx).await? else { return Ok(false) };
        blockers.retain(|dependent| is_blocking(&dependent.meta, owner));
        while let Some(Dependent { kind, meta }) = blockers.last() {
            if cx.api_for(kind).get(&meta.key()).await?.is_some_and(|live| is_blocking(&live.meta, owner)) {
                self.search.keep(owner, scope, blockers);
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
