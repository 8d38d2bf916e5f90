//! Starts and stops an informer for each kind that the server has, as discovery shows them.

use std::{sync::Arc, time::Duration};

use shoal_cache::{Change, Coverage, Input, Source, Territory};
use shoal_seams::HashMap;
use shoal_sharding::ShardSet;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::Informers;
use crate::{Catalog, Discovery, Kind, authority::ControllerId, backoff::Backoff, cache::Table};

/// Stock's period for looking for new kinds.
const REDISCOVERY: Duration = Duration::from_secs(30);

/// Discovery shows a new CustomResourceDefinition or APIService shortly after its last change. This is the first
/// wait after such a change; it doubles up to [`REDISCOVERY`].
const SETTLING: Duration = Duration::from_millis(500);

type Running = HashMap<Kind, (Arc<Table>, AbortOnDropHandle<()>)>;

impl Informers {
    /// Follows discovery for ever. A kind that controllers cache for all of our slots is not watched a second time.
    pub(crate) fn discover(self: Arc<Self>, discovery: Discovery) -> impl Future<Output = ()> {
        let is_complete = |table: &&Arc<Table>| {
            let Coverage { slots, on_demand, .. } = table.read().coverage;
            slots && !on_demand && table.source.field_selector.is_none()
        };
        let typed = Vec::from_iter(self.tables.typed().iter().filter(is_complete).cloned());
        typed.iter().for_each(|table| self.attach(table, &discovery));
        async move {
            let (mut running, mut backoff, mut pause) = (Running::default(), Backoff::reconnect(), REDISCOVERY);
            loop {
                match discovery.refresh().await {
                    Ok(catalog) => self.follow(&catalog, &discovery, &typed, &mut running),
                    Err(error) => {
                        tracing::warn!(%error, "cannot discover the server's kinds; retrying");
                        backoff.wait().await;
                        continue;
                    }
                }
                backoff.reset();
                if timeout(pause, discovery.doubted()).await.is_ok() {
                    pause = SETTLING;
                    tokio::time::sleep(pause).await;
                }
                pause = REDISCOVERY.min(pause * 2);
            }
        }
    }

    fn follow(self: &Arc<Self>, catalog: &Catalog, discovery: &Discovery, typed: &[Arc<Table>], running: &mut Running) {
        let is_typed = |kind: &Kind| typed.iter().any(|table| table.source.kind.is(&kind.group, &kind.resource));
        let wanted: Vec<_> = catalog.collectable().filter(|kind| !is_typed(kind)).collect();
        // A group whose discovery fails may well still have its kinds.
        let is_gone = |kind: &Kind| !wanted.contains(&kind) && !catalog.failed.contains(&kind.api_version());
        let dropped: Vec<_> = running.extract_if(|kind, _| is_gone(kind)).map(|(_, (table, _))| table).collect();
        // Held from before the first new informer starts, so that a key which it triggers finds its cache.
        let mut tables = self.tables.discovered.write();
        for kind in wanted {
            if running.keys().all(|watched| !watched.is(&kind.group, &kind.resource)) {
                let coverage = Coverage { slots: true, ..Coverage::default() };
                let table = Arc::new(Table::new(Source::metadata(kind.clone()), coverage));
                self.attach(&table, discovery);
                let informer = tokio::spawn(self.clone().run(table.clone(), Vec::new()));
                running.insert(kind.clone(), (table, AbortOnDropHandle::new(informer)));
            }
        }
        let is_first = tables.is_empty();
        *tables = typed.iter().chain(running.values().map(|(table, _)| table)).cloned().collect();
        drop(tables);
        if is_first {
            // Shards may have been served before discovery answered. Their keys found no cache, and did nothing.
            let everything = Territory { shards: ShardSet::ALL, homes: ShardSet::all_slots() };
            for (owner, _) in self.tables.triggers.read().iter() {
                typed.iter().for_each(|table| table.replay(*owner, everything, None));
            }
        }
        dropped.iter().for_each(|table| table.step(Input::Withdrawn));
    }

    fn attach(&self, table: &Table, discovery: &Discovery) {
        self.tables.triggers.read().iter().for_each(|(owner, trigger)| table.add_trigger(*owner, trigger.clone()));
        if table.source.kind.defines_kinds() {
            let discovery = discovery.clone();
            table.add_trigger(
                ControllerId::ALL,
                Arc::new(move |_, change, _| {
                    if !matches!(change, Change::Existing(_)) {
                        discovery.doubt();
                    }
                }),
            );
        }
    }
}
