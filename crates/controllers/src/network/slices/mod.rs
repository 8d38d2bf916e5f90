//! One manager's EndpointSlices: watching them, and writing a new packing of them.

mod metrics;
mod packing;

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
pub(super) use metrics::{ServiceStats, per_sync};
pub(super) use packing::{Churn, Draft, Fallback, Groups, Packing};
use parking_lot::Mutex;
use shoal_runtime::{
    Cache, Change, Context, Deletion, Error, Meta, ObjectKey, Result, Setup,
    kinds::endpoint_slice::{EndpointSlice, Manager},
};
use shoal_seams::HashSet;
use smol_str::format_smolstr;

use self::{
    metrics::{Metrics, StatsByService},
    packing::Size,
};

pub(super) struct Slices {
    manager: Manager,
    cache: Cache<EndpointSlice>,
    /// The Services whose slices are being written. The echo of those writes must not queue them again: that would
    /// double the work, and never end if an admission rule rewrites what we send.
    writing: Arc<Mutex<HashSet<ObjectKey>>>,
    pub metrics: &'static Metrics,
    /// What the gauges count of each Service.
    pub stats: Arc<StatsByService>,
}

/// The writes that turn a Service's slices into a [`Packing`].
pub(super) struct Writes {
    pub puts: Vec<(Meta, Draft)>,
    deletions: Vec<Arc<EndpointSlice>>,
    /// Of all the slices, written or not.
    pub size: Size,
    /// For the metrics of a packing.
    pub churn: Churn,
}

impl Writes {
    /// `describe` turns a slice's metadata into what it should be. `owner` is named as the Service is.
    pub fn new(packing: Packing, owner: &Meta, describe: impl Fn(&mut Meta)) -> Self {
        let (size, churn) = (packing.size(), packing.churn());
        let put = |draft: Draft| {
            let mut meta = match &draft.base {
                Some(base) => base.meta.clone(),
                // The garbage collector would only have to delete it again.
                None if owner.is_terminating() => return None,
                None => Meta {
                    namespace: owner.namespace.clone(),
                    generate_name: format_smolstr!("{}-", owner.name),
                    ..Meta::default()
                },
            };
            describe(&mut meta);
            let is_right = draft.base.as_ref().is_some_and(|base| base.meta == meta) && draft.is_unchanged();
            (!is_right).then_some((meta, draft))
        };
        Self { puts: packing.drafts.into_iter().filter_map(put).collect(), deletions: packing.surplus, size, churn }
    }

    pub fn deleting(deletions: Vec<Arc<EndpointSlice>>) -> Self {
        Self { puts: Vec::new(), deletions, size: Size::default(), churn: Churn::default() }
    }

    pub fn len(&self) -> usize {
        self.puts.len() + self.deletions.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether they take traffic away from any endpoint.
    pub fn withdraw(&self, fallback: Fallback) -> bool {
        let mut deleted = self.deletions.iter().flat_map(|slice| &slice.endpoints);
        deleted.any(|old| packing::loses_traffic(old, None, fallback))
            || self.puts.iter().any(|(_, draft)| draft.withdraws(fallback))
    }
}

impl Slices {
    /// Has a Service queued, after `batch_period`, when someone else changes the content or the labels of its slices.
    pub fn watch(setup: &mut Setup, manager: Manager, batch_period: Duration) -> Self {
        let writing: Arc<Mutex<HashSet<ObjectKey>>> = Arc::default();
        let cache = setup.watch_with(&writing, move |writing, change: Change<&EndpointSlice>, keys| {
            let state = |meta: &Meta| (meta.generation, meta.is_terminating());
            if !matches!(change, Change::Updated { old, new } if state(&old.meta) == state(&new.meta)) {
                let services = change.versions().filter_map(|slice| manager.service_of(&slice.meta));
                services.filter(|key| !writing.lock().contains(key)).for_each(|key| keys.add_after(key, batch_period));
            }
        });
        let metrics = Metrics::of(manager);
        Self { manager, cache, writing, metrics, stats: metrics.stats() }
    }

    /// A Service's slices, by name, less those that only wait for a finalizer.
    pub fn of(&self, service: &ObjectKey) -> Vec<Arc<EndpointSlice>> {
        let mut slices = self.cache.indexed(self.manager.slices_of(service));
        slices.retain(|slice| !slice.meta.is_terminating());
        slices.sort_unstable_by(|a, b| a.meta.name.cmp(&b.meta.name));
        slices
    }

    /// Sends writes that were worked out from `existing`. One that fails holds up no other, which may be a withdrawal.
    pub async fn write(
        &self,
        service: &ObjectKey,
        existing: &[Arc<EndpointSlice>],
        Writes { puts, deletions, .. }: &Writes,
        cx: &Context,
    ) -> Result {
        let api = &cx.api::<EndpointSlice>().with_priority(super::PRIORITY);
        let muted = Muted::new(&self.writing, service);
        let stored = join_all(puts.iter().map(|(meta, draft)| async move {
            match draft.base {
                Some(_) => api.update(meta, draft).await.inspect(|_| self.metrics.updated.inc()),
                None => api.create(meta.clone(), draft).await.inspect(|_| self.metrics.created.inc()),
            }
        }))
        .await;
        let deleted = join_all(deletions.iter().map(|slice| api.delete(&slice.meta, Deletion::default()))).await;
        drop(muted);
        self.metrics.deleted.inc_by(deleted.iter().flatten().count() as u64);

        let replaced = |slice: &&Arc<EndpointSlice>| {
            let mut gone = puts.iter().filter_map(|(_, draft)| draft.base.as_ref()).chain(deletions);
            gone.any(|other| Arc::ptr_eq(slice, other))
        };
        let expected = existing.iter().filter(|slice| !replaced(slice)).chain(stored.iter().flatten());
        let is_undisturbed = self.holds_only(service, expected);

        let errors = stored.into_iter().filter_map(Result::err).chain(deleted.into_iter().filter_map(Result::err));
        match errors.max_by_key(|error| error.is_failure() && !error.is_namespace_terminating()) {
            Some(error) if error.is_namespace_terminating() => Ok(()),
            Some(error) => Err(error),
            None if is_undisturbed => Ok(()),
            None => Err(Error::stale("someone else changed a slice meanwhile")),
        }
    }

    fn holds_only<'a>(&self, service: &ObjectKey, expected: impl Iterator<Item = &'a Arc<EndpointSlice>>) -> bool {
        let listed = expected.filter(|slice| self.manager.service_of(&slice.meta).as_ref() == Some(service));
        let version = |slice: &Arc<EndpointSlice>| slice.meta.resource_version;
        listed.map(version).collect::<HashSet<_>>() == self.of(service).iter().map(version).collect()
    }
}

/// Keeps a Service in the set for as long as it lives, however the reconcile ends.
struct Muted<'a>(&'a Mutex<HashSet<ObjectKey>>, &'a ObjectKey);

impl<'a> Muted<'a> {
    fn new(set: &'a Mutex<HashSet<ObjectKey>>, service: &'a ObjectKey) -> Self {
        set.lock().insert(service.clone());
        Self(set, service)
    }
}

impl Drop for Muted<'_> {
    fn drop(&mut self) {
        self.0.lock().remove(self.1);
    }
}
