//! Evicts the pods whose claims hold a device with a `NoExecute` taint, from its driver or from a rule. Each slot
//! handles its own pods, and a role reports on the rules.

mod cel;
mod progress;
mod rule_status;
mod selectors;
mod taints;

use std::{
    borrow::Borrow,
    sync::{Arc, LazyLock},
};

use jiff::Timestamp;
use shoal_runtime::{
    Cache, Change, Context, Controller, Error, Keys, Memory, ObjectKey, Registration, Resource, Result, Scope, Setup,
    kinds::{
        Pod,
        devices::{Device, DeviceClass, DeviceTaintRule, ResourceSlice, in_pool},
        pod_group::PodGroup,
        resource_claim::{AllocatedDevice, GroupSharing, ResourceClaim},
    },
    metrics,
};

use super::eviction::{Evictor, is_evicted};
use crate::{
    Settings,
    pods::{SlotKey, has_moved, slot_of},
    settings::{Features, Gate},
};

const ACCOUNT: &str = "device-taint-eviction-controller";

static EVICTOR: Evictor = Evictor {
    event_reason: "DeviceTaintManagerEviction",
    condition_reason: "DeletionByDeviceTaintManager",
    condition_message: "Device Taint manager: deleting due to NoExecute taint",
    deletions: LazyLock::new(|| {
        let name = "device_taint_eviction_controller_pod_deletions_total";
        metrics::counters(name, "Pods deleted for a device's taint.", &[])
    }),
};

pub(crate) fn register(settings: &Settings) -> Registration {
    let features = settings.features;
    let eviction = Registration::new(move |setup| DeviceTaintEviction::new(setup, features));
    match RuleSupport::of(features) {
        RuleSupport::WithStatus => eviction.and(rule_status::register(GroupSharing::from(features))),
        RuleSupport::WithSelectors | RuleSupport::Off => eviction,
    }
}

/// What DeviceTaintRules are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum RuleSupport {
    Off,
    /// In 1.34 they have no gate of their own, and taint only what a driver publishes.
    WithSelectors,
    WithStatus,
}

impl RuleSupport {
    fn of(features: Features) -> Self {
        match (features.since(35), features.has(Gate::DRADeviceTaintRules)) {
            (false, _) => Self::WithSelectors,
            (true, true) => Self::WithStatus,
            (true, false) => Self::Off,
        }
    }
}

#[derive(Clone)]
struct DeviceTaintEviction {
    pods: Cache<Pod>,
    claims: Cache<ResourceClaim>,
    slices: Cache<ResourceSlice>,
    rules: Option<Cache<DeviceTaintRule>>,
    /// Only where rules have selectors.
    classes: Option<Cache<DeviceClass>>,
    /// The pods whose eviction is yet to come, to tell them if it is called off.
    pending: Arc<Memory<()>>,
    features: Features,
}

/// When a pod must go, and the objects that say so.
struct ScheduledEviction {
    deadline: Timestamp,
    slice: Option<Arc<ResourceSlice>>,
    rule: Option<Arc<DeviceTaintRule>>,
}

impl DeviceTaintEviction {
    fn new(setup: &mut Setup<SlotKey>, features: Features) -> Self {
        let support = RuleSupport::of(features);
        let this = Self {
            pods: setup.cache(),
            claims: setup.cache(),
            slices: setup.cache(),
            rules: (support != RuleSupport::Off).then(|| setup.cache()),
            classes: (support == RuleSupport::WithSelectors).then(|| setup.cache()),
            pending: Arc::default(),
            features,
        };
        setup.watch_with(&this, Self::on_pod);
        setup.watch_with(&this, |this, change: Change<&ResourceClaim>, keys| this.queue_users(change.versions(), keys));
        setup.watch_with(&this, |this, change: Change<&ResourceSlice>, keys| {
            let spec = &change.latest().spec;
            this.queue_users(this.claims.indexed(in_pool(&spec.driver, &spec.pool.name)), keys);
        });
        if this.rules.is_some() {
            setup.watch_with(&this, Self::on_rule);
        }
        if this.classes.is_some() {
            setup.watch_with(&this, |this, change: Change<&DeviceClass>, keys| {
                // After a handoff the claims are replayed too, and queue the same keys.
                if !matches!(change, Change::Existing(_)) {
                    this.queue_users(this.claims.all(), keys);
                }
            });
        }
        this
    }

    fn on_pod(&self, change: Change<&Pod>, keys: &Keys<SlotKey>) {
        match change {
            _ if change.latest().resource_claims.is_empty() => {}
            Change::Deleted(pod) | Change::Vanished(pod) => self.pending.forget(&pod.meta.key()),
            Change::Updated { old, new }
                if taints::claim_names(old).eq(taints::claim_names(new)) && !has_moved(change, keys.layout()) => {}
            _ => keys.add(SlotKey::of_pod(change.latest(), keys.layout())),
        }
    }

    fn on_rule(&self, change: Change<&DeviceTaintRule>, keys: &Keys<SlotKey>) {
        match change {
            // After a handoff the claims are replayed too, and queue the same keys.
            Change::Existing(_) => {}
            Change::Updated { old, new } if old.spec == new.spec => {}
            _ => {
                for rule in change.versions().filter(|rule| rule.spec.taint.evicts()) {
                    let is_named = |claim: &Arc<ResourceClaim>| claim.devices().iter().any(|it| rule.names(it.id()));
                    self.queue_users(self.claims.all().into_iter().filter(is_named), keys);
                }
            }
        }
    }

    fn queue_users(&self, claims: impl IntoIterator<Item: Borrow<ResourceClaim>>, keys: &Keys<SlotKey>) {
        for claim in claims {
            let ResourceClaim { meta, status, .. } = claim.borrow();
            for user in &status.reserved_for {
                let pods = if user.is(PodGroup::KIND) {
                    self.pods.indexed(Pod::in_group(&meta.namespace, &user.name))
                } else {
                    Vec::from_iter(self.pods.get(&ObjectKey::new(meta.namespace.clone(), user.name.clone())))
                };
                keys.add_all(pods.iter().map(|pod| SlotKey::of_pod(pod, keys.layout())));
            }
        }
    }

    async fn earliest_notice(&self, pod: &Pod, cx: &Context) -> Result<Option<ScheduledEviction>> {
        let claims: Vec<_> = taints::claim_names(pod)
            .filter_map(|name| self.claims.get(&ObjectKey::new(pod.meta.namespace.clone(), name.clone())))
            .filter(|claim| taints::may_use(pod, claim, GroupSharing::from(self.features)))
            .collect();
        let mut notices = Vec::new();
        for claim in &claims {
            for held in claim.devices() {
                let slice = self.slice_of(held);
                notices.extend(slice.as_ref().and_then(|slice| notice_from_driver(held, slice)));
                notices.extend(self.notices_from_rules(held, slice, cx).await?);
            }
        }
        Ok(notices.into_iter().min_by_key(|scheduled| scheduled.deadline))
    }

    /// The slice in which the device's driver publishes it now.
    fn slice_of(&self, held: &AllocatedDevice) -> Option<Arc<ResourceSlice>> {
        let slices = self.slices.indexed(in_pool(&held.driver, &held.pool));
        let generation = slices.iter().map(|slice| slice.spec.pool.generation).max()?;
        slices.into_iter().find(|slice| slice.spec.pool.generation == generation && find(held, slice).is_some())
    }

    async fn notices_from_rules(
        &self,
        held: &AllocatedDevice,
        slice: Option<Arc<ResourceSlice>>,
        cx: &Context,
    ) -> Result<Vec<ScheduledEviction>> {
        let Some(rules) = &self.rules else { return Ok(Vec::new()) };
        let mut notices = Vec::new();
        for rule in rules.all() {
            let Some(deadline) = taints::deadline(&rule.spec.taint, &held.tolerations) else { continue };
            let applies = rule.names(held.id())
                && match (&self.classes, &slice) {
                    (None, _) => true,
                    (Some(_), None) => false,
                    (Some(classes), Some(slice)) => {
                        selectors::admit(&rule, slice, &held.device, rules, classes, cx).await?
                    }
                };
            if applies {
                notices.push(ScheduledEviction { deadline, slice: slice.clone(), rule: Some(rule) });
            }
        }
        Ok(notices)
    }

    /// From 1.35 a pod that is going for another reason is not marked as disrupted.
    fn is_settled(&self, pod: &Pod) -> bool {
        if self.features.since(35) { pod.meta.is_terminating() } else { is_evicted(pod) }
    }
}

fn find<'a>(held: &AllocatedDevice, slice: &'a ResourceSlice) -> Option<&'a Device> {
    slice.spec.devices.iter().find(|device| device.name == held.device)
}

fn notice_from_driver(held: &AllocatedDevice, slice: &Arc<ResourceSlice>) -> Option<ScheduledEviction> {
    let deadlines = find(held, slice)?.taints.iter().filter_map(|taint| taints::deadline(taint, &held.tolerations));
    Some(ScheduledEviction { deadline: deadlines.min()?, slice: Some(slice.clone()), rule: None })
}

/// Fails if the server no longer has the object with the spec that it has in the cache.
async fn confirm<K: Resource>(object: Option<&K>, cx: &Context) -> Result {
    let Some(meta) = object.map(K::meta) else { return Ok(()) };
    match cx.api::<K>().get(&meta.key()).await? {
        Some(live) if live.meta().uid == meta.uid && live.meta().generation == meta.generation => Ok(()),
        _ => Err(Error::stale(format_args!("{} {} has changed", K::KIND.name, meta.name))),
    }
}

impl Controller<SlotKey> for DeviceTaintEviction {
    const NAME: &'static str = "device-taint-eviction";
    const ACCOUNT: Option<&'static str> = Some(ACCOUNT);
    const SCOPE: Scope = Scope::Keyed(None);

    async fn reconcile(&self, key: &SlotKey, cx: &Context) -> Result {
        let is_ours = |pod: &Arc<Pod>| slot_of(pod, &cx.layout()) == key.slot && !self.is_settled(pod);
        let Some(pod) = self.pods.get(&key.object).filter(is_ours) else { return Ok(()) };
        match self.earliest_notice(&pod, cx).await? {
            Some(ScheduledEviction { deadline, .. }) if cx.now() < deadline => {
                cx.wake_at(deadline);
                self.pending.keep(cx, &pod.meta, ());
            }
            Some(ScheduledEviction { slice, rule, .. }) => {
                confirm(slice.as_deref(), cx).await?;
                confirm(rule.as_deref(), cx).await?;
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

#[cfg(test)]
mod tests {
    use shoal_sharding::KubeVersion;

    use super::*;

    #[test]
    fn rules_have_a_gate_of_their_own_from_1_35() {
        use RuleSupport::*;
        let features =
            [34, 35, 36, 37].map(|minor| Features::of(KubeVersion::v1(minor)).with(Gate::DRADeviceTaints, true));
        assert_eq!(features.map(RuleSupport::of), [WithSelectors, Off, Off, WithStatus]);
        let gated = features.map(|features| RuleSupport::of(features.with(Gate::DRADeviceTaintRules, true)));
        assert_eq!(gated, [WithSelectors, WithStatus, WithStatus, WithStatus]);
    }
}
