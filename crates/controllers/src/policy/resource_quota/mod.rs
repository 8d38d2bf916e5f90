//! Keeps each ResourceQuota's status true to its spec, and to what its namespace holds.
//!
//! The API server's admission charges a quota for each object before it stores it. So creations need nothing from
//! here, and what is left is to count at first, and again whenever something may have been given back.

mod charges;
mod devices;
mod item;
mod scope;
mod usage;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use shoal_runtime::{
    AllKinds, AnyObject, Cache, Change, Context, Controller, Keys, Kind, Memory, ObjectKey, Query, Registration,
    Resource, Result, Scope, Setup, Text,
    kinds::{
        PersistentVolumeClaim, Pod, Quantity,
        devices::DeviceClass,
        resource_claim::ResourceClaim,
        resource_quota::{QuotaStatus, ResourceQuota},
        service::Service,
    },
};
use shoal_seams::Instant;

use self::{charges::Charges, item::Item, usage::PodTally};
use crate::{
    Settings,
    settings::{Features, Gate},
};

/// How soon to count again when no event would say that the count was wrong: after a write, which may have rested on
/// a watch that was behind, and while a kind is unknown or only partly watched. Well above any ordinary lag.
const SECOND_LOOK: Duration = Duration::from_secs(5);

pub(crate) fn register(settings: &Settings) -> Registration {
    let recount = Some(settings.policy.resource_quota_sync_period).filter(|period| !period.is_zero());
    let features = settings.features;
    Registration::new(move |setup| {
        setup.widen_for::<ResourceQuota>(|_| true);
        let charges = Arc::new(Charges::default());
        let quotas = setup.watch_with(&charges, |charges, change: Change<&ResourceQuota>, keys| match change {
            Change::Updated { old, new } if old.spec == new.spec && old.status.hard == new.status.hard => {
                charges.note(new.meta.key(), &old.status.used, &new.status.used, Instant::now());
            }
            _ => keys.add(change.latest().meta.key()),
        });
        let replenisher = Replenisher { quotas: quotas.clone(), features };
        let all_kinds = setup.watch_all_kinds({
            let replenisher = replenisher.clone();
            move |change: Change<&AnyObject>, keys| {
                if let Change::Deleted(object) | Change::Vanished(object) = change {
                    replenisher.wake(&object.meta().namespace, &object.kind, keys);
                }
            }
        });
        // 1.34 has the gate, but its admission charges no claim to an extended resource.
        let charges_claims = features.since(35) && features.has(Gate::DRAExtendedResource);
        Quotas {
            pods: replenisher.watch_updates(setup, usage::pod_has_changed),
            services: replenisher.watch_updates(setup, usage::service_has_changed),
            volume_claims: replenisher.watch_updates(setup, usage::volume_claim_has_changed),
            device_claims: replenisher.watch_updates(setup, devices::claim_has_changed),
            device_classes: charges_claims.then(|| replenisher.watch_device_classes(setup)),
            quotas,
            all_kinds,
            charges,
            second_looks: Memory::default(),
            recount,
            features,
        }
    })
}

/// Queues the quotas that a change to another object may affect. Stock calls that replenishment.
#[derive(Clone)]
struct Replenisher {
    quotas: Cache<ResourceQuota>,
    features: Features,
}

impl Replenisher {
    /// The cache of a kind whose objects can change what they use.
    fn watch_updates<R: Resource>(&self, setup: &mut Setup, has_changed: fn(&R, &R) -> bool) -> Cache<R> {
        setup.watch_with(self, move |this, change: Change<&R>, keys| {
            if let Change::Updated { old, new } = change
                && has_changed(old, new)
            {
                this.wake(&new.meta().namespace, R::KIND, keys);
            }
        })
    }

    /// The classes decide which extended resources a claim adds to.
    fn watch_device_classes(&self, setup: &mut Setup) -> Cache<DeviceClass> {
        setup.watch_with(self, |this, change: Change<&DeviceClass>, keys| {
            let is_provided = |resource: &str| change.versions().any(|class| class.provides(resource));
            // After a handoff the quotas are replayed too, and queue themselves.
            if !matches!(change, Change::Existing(_)) {
                this.wake_among(this.quotas.all(), keys, |item| item.extended_resource().is_some_and(is_provided));
            }
        })
    }

    /// Queues the quotas of a namespace to which objects of `kind` add.
    fn wake(&self, namespace: &Text, kind: &Kind, keys: &Keys) {
        self.wake_among(self.quotas.in_namespace(namespace), keys, |item| item.concerns(kind));
    }

    fn wake_among(&self, quotas: Vec<Arc<ResourceQuota>>, keys: &Keys, affected: impl Fn(Item) -> bool) {
        for quota in quotas {
            if quota.spec.hard.iter().filter_map(|(name, _)| Item::named(name, self.features)).any(&affected) {
                keys.add(quota.meta.key());
            }
        }
    }
}

struct Quotas {
    quotas: Cache<ResourceQuota>,
    pods: Cache<Pod>,
    services: Cache<Service>,
    volume_claims: Cache<PersistentVolumeClaim>,
    device_claims: Cache<ResourceClaim>,
    /// Only where claims add to extended resources.
    device_classes: Option<Cache<DeviceClass>>,
    all_kinds: AllKinds,
    charges: Arc<Charges>,
    /// When each quota that was just written is to be counted again.
    second_looks: Memory<Instant>,
    /// How often to count anyway, which gives back what admission charged for an object that was then never stored.
    recount: Option<Duration>,
    features: Features,
}

impl Controller for Quotas {
    const NAME: &'static str = "resourcequota";
    const ACCOUNT: Option<&'static str> = Some("resourcequota-controller");
    const SCOPE: Scope = Scope::Home;
    /// Stock's period for a full count.
    const LONGEST_RETRY: Duration = Duration::from_secs(300);

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let Some(quota) = self.quotas.get(key) else {
            self.second_looks.forget(key);
            return Ok(());
        };
        if let Some(wait) =
            self.second_looks.recall(&quota.meta).and_then(|at| at.checked_duration_since(Instant::now()))
        {
            cx.wake_after(wait);
        }
        if let Some(period) = self.recount {
            cx.wake_after(period);
        }
        let items: Vec<_> = quota.spec.hard.iter().map(|(name, _)| (name, Item::named(name, self.features))).collect();

        // Read before the count, so that no charge expires while its object is missing from that.
        let unseen: Vec<_> = items.iter().map(|(name, _)| self.charges.recent(key, name, Instant::now())).collect();

        let limits_pods = items.iter().any(|(_, item)| item.is_some_and(|item| item.concerns(Pod::KIND)));
        let pods = if limits_pods { self.pods.in_namespace(&key.namespace) } else { Vec::new() };
        let pods = PodTally::of(&quota.spec, &pods, cx.now());
        if let Some(charged_until) = pods.next_expiry {
            cx.wake_at(charged_until);
        }

        let (mut status, mut failure) = (QuotaStatus { hard: quota.spec.hard.clone(), used: BTreeMap::new() }, Ok(()));
        for ((name, item), unseen) in items.into_iter().zip(unseen) {
            let counted = match item {
                Some(item) => self.count(cx, &quota, item, &pods).await,
                None => Ok(None),
            };
            // One kind that cannot be counted must not keep the others from being enforced.
            let counted = counted.map_err(|error| failure = Err(error)).unwrap_or(None);
            let stored = quota.status.used.get(name).copied();
            let used = match (counted, stored) {
                (Some(counted), Some(stored)) if counted < stored => {
                    if !unseen.is_zero() {
                        cx.wake_after(charges::IN_FLIGHT);
                    }
                    Some(stored.min(counted + unseen))
                }
                _ => counted.or(stored),
            };
            status.used.extend(used.map(|used| (name.clone(), used)));
        }

        // Each pod that is on its way out would outdate this write.
        let more_to_come = pods.next_expiry.is_some() && status.hard == quota.status.hard;
        if status != quota.status && !(more_to_come && cx.defer_briefly()) {
            let written = cx.api::<ResourceQuota>().update_status(&quota.meta, &status).await?;
            // The server caps an absurd sum, which then never equals our count.
            if written.status != quota.status {
                self.second_looks.keep(cx, &quota.meta, Instant::now() + SECOND_LOOK);
                cx.wake_after(SECOND_LOOK);
            }
        }
        failure
    }
}

impl Quotas {
    /// `None` for what cannot be counted now. Admission refuses to add to that until it has been counted once.
    async fn count(
        &self,
        cx: &Context,
        quota: &ResourceQuota,
        item: Item<'_>,
        pods: &PodTally,
    ) -> Result<Option<Quantity>> {
        let namespace = &quota.meta.namespace;
        let unscoped = scope::admits(&quota.spec, |_| false);
        let count = match item {
            Item::Pods(pod_item) => {
                let claimed = match item.extended_resource() {
                    Some(resource) if unscoped => self.count_claimed(namespace, resource),
                    _ => Quantity::default(),
                };
                return Ok(Some(pods.total(pod_item) + claimed));
            }
            Item::VolumeClaims(item) => {
                let claims = self.volume_claims.in_namespace(namespace);
                return Ok(Some(usage::of_volume_claims(&quota.spec, &claims, item)));
            }
            Item::Services(item) => {
                let services = self.services.in_namespace(namespace);
                Some(services.iter().map(|service| Quantity::from(usage::of_service(service, item))).sum())
            }
            Item::Devices { class } => self.device_claims.is_offered().then(|| {
                let claims = self.device_claims.in_namespace(namespace);
                claims.iter().map(|claim| devices::of_classes(claim, |name| name == class)).sum()
            }),
            Item::Objects { group, resource } => {
                self.count_objects(cx, namespace, group, resource).await?.map(Quantity::from)
            }
        };
        // Only pods and volume claims are in any scope.
        Ok(count.map(|count| if unscoped { count } else { Quantity::default() }))
    }

    /// What the claims of a namespace add to an extended resource.
    fn count_claimed(&self, namespace: &Text, resource: &str) -> Quantity {
        let classes: Vec<_> =
            self.device_classes.iter().flat_map(Cache::all).filter(|class| class.provides(resource)).collect();
        if classes.is_empty() {
            return Quantity::default();
        }
        let now = shoal_seams::now();
        let added = |claim: &Arc<ResourceClaim>| {
            let owner = claim.meta.controller_key(Pod::KIND).and_then(|key| self.pods.get(&key));
            let payer = owner.filter(|pod| {
                devices::stands_for(claim, pod, &self.device_claims.controlled_by(&pod.meta), self.features)
            });
            devices::of_extended_resource(claim, resource, &classes, payer.as_deref(), now)
        };
        self.device_claims.in_namespace(namespace).iter().map(added).sum()
    }

    async fn count_objects(&self, cx: &Context, namespace: &Text, group: &str, resource: &str) -> Result<Option<i64>> {
        let kind = self.all_kinds.kinds().into_iter().find(|kind| kind.namespaced && kind.is(group, resource));
        let Some(kind) = kind.filter(|kind| self.all_kinds.is_synced(kind)) else {
            cx.wake_after(SECOND_LOOK);
            return Ok(None);
        };
        let count = match self.all_kinds.count(&kind, namespace) {
            Some(count) => count,
            None => {
                cx.wake_after(SECOND_LOOK);
                cx.api_for(&kind).list(&Query::in_namespace(namespace.clone())).await?.len()
            }
        };
        Ok(Some(count as i64))
    }
}
