//! Keeps each DeviceTaintRule's condition `EvictionInProgress`.
//!
//! A rule reaches into every namespace. Its worker holds all claims, but reads the pods behind the tainted ones live,
//! as a cache of all pods would cost more than the rest of the controller.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use serde_json::json;
use shoal_runtime::{
    Cache, Change, Context, Controller, Memory, ObjectKey, Patch, Query, Registration, Resource, Result, Role, Scope,
    Text,
    kinds::{
        Pod, ResourceClaim, StandardCondition, Taint,
        devices::{DeviceId, DeviceTaintRule, ResourceSlice, in_pool},
        resource_claim::GroupSharing,
    },
};

use super::{
    ACCOUNT, EVICTOR,
    progress::{DryRun, EvictionCondition, PodEviction, PodEvictions, Progress},
    taints,
};
use crate::pods::disruption;

const CONDITION: &str = "EvictionInProgress";

/// Stock's least time between two writes about one spec.
const PERIOD: Duration = Duration::from_secs(10);

/// A pod can join or leave a group, or begin to terminate, with no change to its claim. This bounds the wait for that.
const MAX_PAUSE: Duration = Duration::from_secs(60);

pub(super) fn register(sharing: GroupSharing) -> Registration {
    Registration::new(move |setup| {
        let rules = setup.watch_primary::<DeviceTaintRule>();
        let claims = setup.watch_with(&rules, |rules, change: Change<&ResourceClaim>, keys| {
            let held = || change.versions().flat_map(ResourceClaim::devices);
            for rule in rules.all() {
                if rule.spec.taint.evicts() && held().any(|held| rule.names(held.id())) {
                    keys.add_after(rule.meta.key(), PERIOD);
                }
            }
        });
        RuleStatus { rules, claims, slices: setup.cache(), progress: Memory::default(), sharing }
    })
}

struct RuleStatus {
    rules: Cache<DeviceTaintRule>,
    claims: Cache<ResourceClaim>,
    slices: Cache<ResourceSlice>,
    progress: Memory<Progress>,
    sharing: GroupSharing,
}

/// The claims in use that a rule taints, by namespace and name, each with the time at which its pods must go.
type Tainted = BTreeMap<Text, BTreeMap<Text, (Arc<ResourceClaim>, Timestamp)>>;

impl Controller for RuleStatus {
    const NAME: &'static str = "device-taint-rule-status";
    const ACCOUNT: Option<&'static str> = Some(ACCOUNT);
    const SCOPE: Scope = Scope::Role(Role::Housekeeping);

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let Some(rule) = self.rules.get(key) else {
            self.progress.forget(key);
            return Ok(());
        };
        let stored = rule.status.conditions.iter().find(|condition| condition.name == CONDITION);
        if let Some(current) = stored.filter(|stored| stored.observed_generation == rule.meta.generation) {
            if !rule.spec.taint.evicts() {
                return Ok(());
            }
            if let Some(wait) = rest_of_period(current, cx.now()) {
                cx.wake_after(wait);
                return Ok(());
            }
        }

        let EvictionCondition { status, reason, message } = self.judge(&rule, stored, cx).await?;
        let mut condition = StandardCondition {
            name: CONDITION.into(),
            status,
            observed_generation: rule.meta.generation,
            last_transition_time: stored.and_then(|stored| stored.last_transition_time),
            reason: reason.into(),
            message,
        };
        if stored != Some(&condition) {
            // As in stock, even a new message moves this. It is what spaces the writes.
            condition.last_transition_time = Some(cx.now());
            let patch = Patch::Apply { manager: ACCOUNT, fields: json!({"status": {"conditions": [condition]}}) };
            cx.api::<DeviceTaintRule>().patch_status(&rule.meta, patch).await?;
        }
        Ok(())
    }
}

impl RuleStatus {
    async fn judge(
        &self,
        rule: &DeviceTaintRule,
        stored: Option<&StandardCondition>,
        cx: &Context,
    ) -> Result<EvictionCondition> {
        let taint = &rule.spec.taint;
        let tainted = self.tainted(rule, taint);
        let (pod_evictions, now) = (self.pod_evictions(&tainted, cx).await?, cx.now());
        let progress = match self.progress.recall(&rule.meta) {
            Some(earlier) => earlier.advance(pod_evictions, now),
            None => Progress::resume(stored.map_or("", |stored| &stored.message), pod_evictions),
        };
        if !tainted.is_empty() {
            cx.wake_after(MAX_PAUSE);
        }
        if let Some(deadline) = progress.next_deadline() {
            cx.wake_after(Duration::try_from(deadline.duration_since(now)).unwrap_or_default().max(PERIOD));
        }
        let verdict = match taint.effect.as_str() {
            Taint::NO_EXECUTE => progress.of_eviction(),
            "None" => progress.of_dry_run(&self.dry_run(rule, cx).await?),
            _ => progress.of_other_effect(),
        };
        self.progress.keep(cx, &rule.meta, progress);
        Ok(verdict)
    }

    async fn dry_run(&self, rule: &DeviceTaintRule, cx: &Context) -> Result<DryRun> {
        let evicting = Taint { effect: Taint::NO_EXECUTE.into(), ..rule.spec.taint.clone() };
        let pod_evictions = self.pod_evictions(&self.tainted(rule, &evicting), cx).await?;
        let named = |claim: &Arc<ResourceClaim>| claim.devices().iter().filter(|held| rule.names(held.id())).count();
        Ok(DryRun {
            published: self.slices.all().iter().map(|slice| self.published(rule, slice)).sum(),
            allocated: self.claims.all().iter().map(named).sum(),
            pod_evictions,
        })
    }

    /// How many of a slice's devices the rule names, unless the slice is outdated.
    fn published(&self, rule: &DeviceTaintRule, ResourceSlice { spec, .. }: &ResourceSlice) -> usize {
        let (driver, pool) = (spec.driver.as_str(), spec.pool.name.as_str());
        if self.slices.indexed(in_pool(driver, pool)).iter().any(|it| it.spec.pool.generation > spec.pool.generation) {
            return 0;
        }
        spec.devices.iter().filter(|it| rule.names(DeviceId { driver, pool, device: &it.name })).count()
    }

    fn tainted(&self, rule: &DeviceTaintRule, taint: &Taint) -> Tainted {
        let mut tainted = Tainted::new();
        for claim in self.claims.all().into_iter().filter(|claim| !claim.status.reserved_for.is_empty()) {
            let named = claim.devices().iter().filter(|held| rule.names(held.id()));
            if let Some(deadline) = named.filter_map(|held| taints::deadline(taint, &held.tolerations)).min() {
                let ObjectKey { namespace, name } = claim.meta.key();
                tainted.entry(namespace).or_default().insert(name, (claim, deadline));
            }
        }
        tainted
    }

    async fn pod_evictions(&self, tainted: &Tainted, cx: &Context) -> Result<PodEvictions> {
        let mut pod_evictions = PodEvictions::default();
        for (namespace, claims) in tainted {
            // A pod can be evicted and gone before the first look. It leaves its reservation behind for a moment.
            let now = cx.now();
            let overdue = claims.values().filter(|(_, deadline)| *deadline <= now);
            let consumers = overdue.flat_map(|(claim, _)| &claim.status.reserved_for).filter(|it| it.is(Pod::KIND));
            pod_evictions.extend(consumers.map(|consumer| (consumer.uid.clone(), PodEviction::Evicted)));

            let query = Query::in_namespace(namespace.clone());
            for pod in cx.api::<Pod>().list_where(&query, |pod| !pod.resource_claims.is_empty()).await? {
                let used = taints::claim_names(&pod).filter_map(|name| claims.get(name));
                let used = used.filter(|(claim, _)| taints::may_use(&pod, claim, self.sharing));
                match used.map(|(_, deadline)| *deadline).min() {
                    Some(deadline) => pod_evictions.insert(pod.meta.uid.clone(), pod_eviction(&pod, deadline)),
                    None => pod_evictions.remove(&pod.meta.uid),
                };
            }
        }
        Ok(pod_evictions)
    }
}

fn pod_eviction(pod: &Pod, deadline: Timestamp) -> PodEviction {
    if !pod.meta.is_terminating() {
        PodEviction::Pending { namespace: pod.meta.namespace.clone(), deadline }
    } else if disruption(pod).is_some_and(|condition| condition.reason == EVICTOR.condition_reason) {
        PodEviction::Evicted
    } else {
        PodEviction::Deleted
    }
}

/// How long a condition that was just written is to stay. One that is dated ahead holds nothing up.
fn rest_of_period(condition: &StandardCondition, now: Timestamp) -> Option<Duration> {
    PERIOD.checked_sub(now.duration_since(condition.last_transition_time?).try_into().ok()?)
}
