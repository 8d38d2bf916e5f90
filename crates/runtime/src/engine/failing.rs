//! The kinds that cannot be listed. Each holds up only the controllers that need it.

use std::{collections::BTreeMap, sync::Arc};

use shoal_cache::Progress;
use shoal_sharding::handoff::FailingKind;

use crate::{
    cache::{Table, Tables},
    controller::Installed,
};

/// A server's message may quote any number of objects.
const LONGEST_CAUSE: usize = 400;

/// The serial that all of `caches` have synced to. One that is blocked is passed over as far as another's list has come,
/// which shows that the trouble is with the kind, and not with the whole server.
pub(super) fn settled_to(caches: &[Arc<Table>]) -> u64 {
    let progress = || caches.iter().map(|table| table.read().progress());
    let furthest = progress().map(|it| it.listed_for).max().unwrap_or(0);
    progress().map(|it| it.synced_to.max(if it.is_blocked { furthest } else { 0 })).min().unwrap_or(u64::MAX)
}

/// Those that controllers wait for come first.
pub(super) fn kinds(tables: &Tables, controllers: &BTreeMap<&'static str, Installed>) -> Vec<FailingKind> {
    let mut kinds = BTreeMap::new();
    for table in tables.those(|table| table.failure.lock().is_some()) {
        let Progress { is_failing: true, is_blocked, .. } = table.read().progress() else { continue };
        let Some((obstacle, cause)) = table.failure.lock().clone() else { continue };
        let (resource, cause) = (table.source.kind.to_string(), cause.chars().take(LONGEST_CAUSE).collect());
        let kind = FailingKind { resource: resource.clone(), obstacle, cause, waiting: Default::default() };
        let waits = |it: &Installed| is_blocked && it.caches.iter().any(|cache| Arc::ptr_eq(cache, &table));
        let waiting = controllers.iter().filter(|(_, it)| waits(it)).map(|(&name, _)| name.to_owned());
        kinds.entry(resource).or_insert(kind).waiting.extend(waiting);
    }
    let mut kinds = Vec::from_iter(kinds.into_values());
    kinds.sort_by_key(|kind| !kind.blocks());
    kinds.truncate(FailingKind::MOST);
    kinds
}
