//! Lists gained slots namespace by namespace.
//!
//! For a list of the whole cluster the server reads every object, however few the filter lets through, and it does so
//! for each heir of a worker at once. This way it reads only what changes hands. The main watch goes on from where it
//! was, with its new filter, and shows all that is in a namespace made after the list of namespaces.

use std::{future::pending, time::Duration};

use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use shoal_sharding::{Class, ShardSet, Slot};

use super::{Feed, View, exclusion::Exclusion};
use crate::{
    ApiError, Decode, Kind, Meta, Payload, Query, Text, Version, Wire,
    backoff::Backoff,
    cache::{Share, Table, Width},
    kinds::Metadata,
};

const NAMESPACES: &Kind = &Kind::cluster_scoped("", "v1", "Namespace", "namespaces");

/// With more namespaces than this in the cluster, or among the gained, one long list costs less than many short ones.
const MOST_NAMESPACES: usize = 4096;
const MOST_GAINED: usize = 1024;

/// Nor is it worth it for a kind of which a worker has fewer objects than this. Of pods, a newcomer expects many.
const FEWEST_OBJECTS: usize = 100;

/// Nor for a kind of which a namespace has fewer than this on average, such as ServiceAccounts.
const FEWEST_PER_NAMESPACE: usize = 5;

/// Enough to keep a server busy, and few enough to leave room for writes.
const CONCURRENCY: usize = 4;

/// The search for leftovers lets the handoff's own lists and writes go first.
const LEFTOVERS_DELAY: Duration = Duration::from_secs(2);

/// Whether `table`, which has yet to be given `share`, can list the slots `gained` by namespace.
pub(super) fn suits(table: &Table, share: &Share, view: &View, gained: ShardSet) -> bool {
    let (source, state) = (&table.source, table.read());
    let width = share.width(source, &None);
    let is_plentiful = || state.store.len() >= FEWEST_OBJECTS.max(FEWEST_PER_NAMESPACE * state.store.namespaces());
    let is_current = state.progress.listed_at(&None).is_some() && state.progress.resume_point(&None).is_some();
    // Narrowing may need a list of what the main feed has passed over.
    let narrows = state.share.feeds().any(|feed| share.width(source, &feed).is_none());
    !view.layout.split().is_all()
        && view.relabelling.is_empty()
        && matches!(width, Some(Width::Filtered | Width::Unfiltered))
        && !narrows
        && if state.progress.is_blank() {
            (view.held - gained).slots().next().is_none()
        } else {
            is_current && state.share.width(source, &None) == width
        }
        && (source.kind.class() == Class::Pod || is_plentiful())
}

impl Feed<'_> {
    /// Lists the namespaces in which `gained` may have objects, no older than `floor`. Says whether that was all there is to list.
    pub(super) async fn list_by_namespace(&self, gained: ShardSet, floor: Option<Version>) -> Result<bool, ApiError> {
        let (source, client) = (&self.table.source, &self.env.client);
        if self.table.read().progress.resume_point(&None).is_none() {
            let first = crate::client::Request::list(
                source.served(),
                &Query { limit: Some(1), ..Query::default() },
                Wire::Metadata,
                shoal_kinds::Freshness::Consistent,
            );
            let now = client.send(&first).await?.items(drop).await?;
            self.table.edit(|state| state.progress.start_at(now));
        }
        let mut names = Vec::new();
        let request = crate::client::Request::list(
            NAMESPACES,
            &Query { limit: Some(MOST_NAMESPACES), ..Query::default() },
            Wire::Metadata,
            shoal_kinds::Freshness::Consistent,
        );
        client.send(&request).await?.items(|payload| names.push(Metadata::decode(&payload))).await?;
        let is_complete = names.len() < MOST_NAMESPACES;
        let mut names: Vec<Text> = names.into_iter().map(|it| it.map(|it| it.meta.name)).collect::<Result<_, _>>()?;
        // In a split namespace, any slot may have objects. A widened one is listed by its own feed.
        let share = self.table.read().share.clone();
        names.retain(|name| {
            (gained.contains(Slot::home(name)) || share.layout.is_split(name)) && share.feed_of(name).is_none()
        });
        if !is_complete || names.len() > MOST_GAINED {
            return Ok(false);
        }

        let lists = futures::stream::iter(names).map(|name| self.list_namespace(name, floor));
        let versions: Vec<Version> = lists.buffer_unordered(CONCURRENCY).try_collect().await?;
        Ok(self.table.end_namespace_lists(versions.into_iter().min()))
    }

    /// Returns if lists by namespace have missed what a Namespace left behind when its finalizer was forced off.
    pub(super) async fn until_a_leftover_is_missed(&self) {
        let (exclusion, mut backoff) = (Mutex::default(), Backoff::reconnect());
        while self.id.is_none() && self.table.read().may_lack_leftovers {
            tokio::time::sleep(LEFTOVERS_DELAY).await;
            match self.misses_a_leftover(&exclusion).await {
                Ok(true) => return,
                Ok(false) => self.table.edit(|state| state.may_lack_leftovers = false),
                Err(error) => {
                    tracing::debug!(resource = self.resource, %error, "cannot look for leftovers");
                    backoff.wait().await;
                }
            }
        }
        pending().await
    }

    /// Asks the server's cache for what is in none of the namespaces that exist.
    async fn misses_a_leftover(&self, exclusion: &Mutex<Exclusion>) -> Result<bool, ApiError> {
        let source = &self.table.source;
        let floor = self.table.read().progress.floor().unwrap_or(Version::EARLIEST);
        let list = |query: &Query| {
            crate::client::Request::list(
                source.served(),
                &query,
                Wire::Metadata,
                shoal_kinds::Freshness::NotOlderThan(floor),
            )
        };
        let (reply, _) = self.send_excluding(&self.query, exclusion, |_| true, list).await?;
        let is_missed = |meta: Meta| {
            let state = self.table.read();
            // The watch brings whatever is newer.
            Some(meta.resource_version) <= state.progress.listed_at(&None)
                && state.share.keeps(source, &meta)
                && state.store.get(&meta.key()).is_none()
        };
        let mut misses = false;
        self.items(reply, |it: Payload| misses |= Metadata::decode(&it).is_ok_and(|it| is_missed(it.meta))).await?;
        Ok(misses)
    }

    async fn list_namespace(&self, namespace: Text, floor: Option<Version>) -> Result<Version, ApiError> {
        let query = Query { namespace: namespace.clone(), labels: None, ..self.query.clone() };
        let (objects, version) = self.fetch(&query, floor).await?;
        self.table.apply_namespace_list(&namespace, objects, version, floor.is_none());
        Ok(version)
    }
}
