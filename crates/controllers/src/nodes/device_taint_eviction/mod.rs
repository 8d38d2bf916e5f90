//! Evicts the pods whose claims hold a device with a `NoExecute` taint, from its driver or from a rule. Each slot sees
//! to its own.

mod cel;
mod taints;

use std::{
    borrow::Borrow,
    sync::{Arc, LazyLock},
};

use jiff::Timestamp;
use shoal_runtime::{
    Cache, Change, Context, Controller, Error, EventType, Keys, Memory, ObjectKey, Registration, Resource, Result,
    Scope, kinds::Pod, metrics,
};

use super::eviction::{Evictor, is_evicted};
use crate::{
    Settings,
    kinds::{
        devices::{DeviceClass, DeviceTaintRule, ResourceSlice, in_pool},
        resource_claim::{AllocatedDevice, ResourceClaim},
    },
    pods::{SlotKey, slot_of},
};

static EVICTOR: Evictor = Evictor {
    event_reason: "DeviceTaintManagerEviction",
    condition_reason: "DeletionByDeviceTaintManager",
    condition_message: "Device Taint manager: deleting due to NoExecute taint",
    deletions: LazyLock::new(|| {
        let name = "device_taint_eviction_controller_pod_deletions_total";
        metrics::counters(name, "Pods deleted for a device's taint.", &[])
    }),
};

pub(crate) fn register(_: &Settings) -> Registration {
    Registration::new(|setup| {
        let this = DeviceTaintEviction {
            pods: setup.cache(),
            claims: setup.cache(),
            slices: setup.cache(),
            rules: setup.cache(),
            classes: setup.cache(),
            pending: Arc::default(),
        };
        let [for_pods, for_claims, for_slices, for_rules, for_classes] = std::array::from_fn(|_| this.clone());
        setup.watch(move |change: Change<&Pod>, keys| match change.after() {
            Some(pod) if for_pods.claims.has_indexed(ResourceClaim::reserved_for(&pod.meta.uid)) => {
                keys.add(SlotKey::of_pod(pod, keys.layout()));
            }
            Some(_) => {}
            None => for_pods.pending.forget(&change.latest().meta.key()),
        });
        setup.watch(move |change: Change<&ResourceClaim>, keys| for_claims.queue_users(change.versions(), keys));
        setup.watch(move |change: Change<&ResourceSlice>, keys| {
            let spec = &change.latest().spec;
            for_slices.queue_users(for_slices.claims.indexed(in_pool(&spec.driver, &spec.pool.name)), keys);
        });
        setup.watch(move |change: Change<&DeviceTaintRule>, keys| for_rules.queue_all(change, keys));
        setup.watch(move |change: Change<&DeviceClass>, keys| for_classes.queue_all(change, keys));
        this
    })
}

#[derive(Clone)]
struct DeviceTaintEviction {
    pods: Cache<Pod>,
    claims: Cache<ResourceClaim>,
    slices: Cache<ResourceSlice>,
    rules: Cache<DeviceTaintRule>,
    classes: Cache<DeviceClass>,
    /// The pods whose eviction is yet to come, to tell them if it is called off.
    pending: Arc<Memory<()>>,
}

/// When a pod must go, and the objects that say so.
struct Notice {
    deadline: Timestamp,
    slice: Arc<ResourceSlice>,
    rule: Option<Arc<DeviceTaintRule>>,
    class: Option<Arc<DeviceClass>>,
}

impl DeviceTaintEviction {
    fn queue_users(&self, claims: impl IntoIterator<Item: Borrow<ResourceClaim>>, keys: &Keys<SlotKey>) {
        for claim in claims {
            let ResourceClaim { meta, status, .. } = claim.borrow();
            let users = status.reserved_for.iter().filter(|user| user.is_pod());
            let pods =
                users.filter_map(|user| self.pods.get(&ObjectKey::new(meta.namespace.clone(), user.name.clone())));
            keys.add_all(pods.map(|pod| SlotKey::of_pod(&pod, keys.layout())));
        }
    }

    fn queue_all<T>(&self, change: Change<T>, keys: &Keys<SlotKey>) {
        // The claims are shown too.
        if !matches!(change, Change::Existing(_)) {
            self.queue_users(self.claims.all(), keys);
        }
    }

    fn earliest_notice(&self, pod: &Pod, cx: &Context) -> Option<Notice> {
        let mut claims = self.claims.indexed(ResourceClaim::reserved_for(&pod.meta.uid));
        claims.retain(|claim| claim.meta.namespace == pod.meta.namespace && !pod.node_name.is_empty());
        let devices = claims.iter().flat_map(|claim| claim.devices());
        devices.filter_map(|held| self.notices(held, cx)).flatten().min_by_key(|notice| notice.deadline)
    }

    /// One for each taint that will outlast its tolerations. `None` if no driver publishes the device.
    fn notices(&self, held: &AllocatedDevice, cx: &Context) -> Option<Vec<Notice>> {
        let slices = self.slices.indexed(in_pool(&held.driver, &held.pool));
        let generation = slices.iter().map(|slice| slice.spec.pool.generation).max()?;
        let (slice, device) = (slices.iter().filter(|slice| slice.spec.pool.generation == generation))
            .find_map(|slice| Some((slice, slice.spec.devices.iter().find(|device| device.name == held.device)?)))?;
        let notice = |taint| {
            let deadline = taints::deadline(taint, &held.tolerations)?;
            Some(Notice { deadline, slice: slice.clone(), rule: None, class: None })
        };

        let rules = self.rules.all();
        let mut notices: Vec<_> = device.taints.iter().filter_map(notice).collect();
        for (rule, notice) in rules.iter().filter_map(|rule| Some((rule, notice(&rule.spec.taint)?))) {
            let Some(filter) = &rule.spec.device_selector else { continue };
            let class =
                filter.device_class_name.clone().and_then(|it| self.classes.get(&ObjectKey::cluster_scoped(it)));
            match taints::applies(filter, class.as_deref(), &slice.spec, device) {
                Ok(true) => notices.push(Notice { rule: Some(rule.clone()), class, ..notice }),
                Ok(false) => {}
                Err(cel::Unsupported) => {
                    let message = "No pod is evicted: shoal cannot evaluate a CEL selector of this rule or its class";
                    cx.event(DeviceTaintRule::KIND, &rule.meta, EventType::Warning, "CELUnsupported", message);
                }
            }
        }
        Some(notices)
    }
}

/// Fails if the server no longer has the object as it is in the cache.
async fn confirm<K: Resource>(object: Option<&K>, cx: &Context) -> Result {
    let Some(meta) = object.map(K::meta) else { return Ok(()) };
    match cx.api::<K>().get(&meta.key()).await? {
        Some(live) if live.meta().resource_version == meta.resource_version => Ok(()),
        _ => Err(Error::stale(format_args!("{} {} has changed", K::KIND.name, meta.name))),
    }
}

impl Controller for DeviceTaintEviction {
    const NAME: &'static str = "device-taint-eviction";
    const ACCOUNT: Option<&'static str> = Some("device-taint-eviction-controller");
    const SCOPE: Scope = Scope::Keyed(None);
    type Key = SlotKey;

    async fn reconcile(&self, key: &SlotKey, cx: &Context) -> Result {
        let is_ours = |pod: &Arc<Pod>| slot_of(pod, &cx.layout()) == key.slot && !is_evicted(pod);
        let Some(pod) = self.pods.get(&key.object).filter(is_ours) else { return Ok(()) };
        match self.earliest_notice(&pod, cx) {
            Some(Notice { deadline, .. }) if Timestamp::now() < deadline => {
                cx.wake_at(deadline);
                self.pending.keep(cx, &pod.meta, ());
            }
            Some(Notice { slice, rule, class, .. }) => {
                confirm(Some(&*slice), cx).await?;
                confirm(rule.as_deref(), cx).await?;
                confirm(class.as_deref(), cx).await?;
                EVICTOR.evict(cx, &pod, "Marking for deletion").await?;
            }
            None if self.pending.recall(&pod.meta).is_some() => {
                self.pending.forget(&key.object);
                EVICTOR.announce(cx, &pod, "Cancelling deletion");
            }
            None => {}
        }
        Ok(())
    }
}
