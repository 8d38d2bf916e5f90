//! Judges a run from two records that the fleet cannot touch: etcd's history, and the audit log.
//!
//! The history has every write in one order, the plan's among them. So it tells, for each create and delete, whether it
//! was called for and who might make it. The audit log tells who did.

mod tenure;
#[cfg(test)]
mod tests;
mod workloads;

use std::collections::HashMap;

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use serde::Serialize;
use shoal_sharding::{Layout, Slot};
use shoal_testbed::{AuditEvent, Stored};

use self::tenure::Tenures;
use self::workloads::{Key, Object, Verb, Workloads};

const PLAN_KEY: &str = "leases/kube-system/shoal-plan";
const FENCE_REFUSAL: &str = "shoal's fence admits only";
/// How long after its reply a delete may show in the history. One that does not has changed nothing, as when a pod that
/// is terminating is deleted again.
const HISTORY_DELAY: SignedDuration = SignedDuration::from_secs(2);

#[derive(Default)]
pub struct Checker {
    may_split: bool,
    revision: u64,
    workloads: Workloads,
    tenures: Tenures,
    /// Oldest first. A StatefulSet's pods have the same names again and again.
    landings: HashMap<(Verb, Key), Vec<Landing>>,
    violations: Vec<String>,
}

/// A create or delete that took effect.
struct Landing {
    seen: Timestamp,
    revision: u64,
    /// The epochs that might make it.
    entitled: Vec<u64>,
    /// Why no manager should have made this delete. A user may.
    needless: Option<String>,
}

#[derive(Default, Serialize)]
pub struct Findings {
    /// All that the fleet sent.
    pub writes: usize,
    /// Those that were found in the history, and checked against the plan of their time.
    pub creates: u32,
    pub deletes: u32,
    pub harmless: Harmless,
    pub violations: Vec<String>,
}

#[derive(Debug, Default, PartialEq, Eq, Serialize)]
pub struct Harmless {
    pub fenced: u32,
    pub conflicts: u32,
    /// Written under an epoch that the plan no longer had.
    pub late_events: u32,
    pub late_updates: u32,
}

impl Checker {
    pub fn new(may_split: bool) -> Self {
        Self { may_split, ..Self::default() }
    }

    /// Takes these as all the objects, and keeps what it has found so far.
    pub fn begin(&mut self, revision: u64, objects: &[Stored], now: Timestamp) {
        self.workloads = Workloads::default();
        for object in objects {
            if let Err(error) = self.apply(object, now, false) {
                self.fail(format!("cannot read {}: {error}", object.key));
            }
        }
        self.revision = revision;
    }

    /// Takes in the next write.
    pub fn see(&mut self, write: &Stored, now: Timestamp) {
        self.revision = write.revision;
        if let Err(error) = self.apply(write, now, true) {
            self.fail(format!("cannot read {} at revision {}: {error}", write.key, write.revision));
        }
    }

    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn fail(&mut self, violation: String) {
        self.violations.push(violation);
    }

    fn apply(&mut self, Stored { revision, key, value }: &Stored, now: Timestamp, is_news: bool) -> Result<()> {
        if let (PLAN_KEY, Some(lease)) = (key.as_str(), value) {
            return self.tenures.see(lease, now);
        }
        let Some(key) = Key::parse(key).filter(Key::is_replayed) else {
            return Ok(());
        };
        let object = value.as_deref().map(serde_json::from_slice::<Object>).transpose()?;
        let Some(effect) = self.workloads.apply(&key, object).filter(|_| is_news) else { return Ok(()) };

        let mut entitled = self.tenures.of(Slot::home(&key.namespace));
        if let Some((class, name)) = effect.family.filter(|_| self.may_split) {
            let slot = Layout::splitting([&key.namespace]).workload_slot(class, &key.namespace, &name);
            entitled.extend(self.tenures.of(slot));
        }
        let mut landing = Landing { seen: now, revision: *revision, entitled, needless: None };
        match (effect.verb, effect.objection) {
            (Verb::Create, Some(why)) => self.fail(format!("surplus: {key} at {now}, revision {revision}: {why}")),
            (_, objection) => landing.needless = objection,
        }
        self.landings.entry((effect.verb, key)).or_default().push(landing);
        Ok(())
    }

    /// Sets the manager's `requests` against the history.
    pub fn judge(&self, requests: &[AuditEvent]) -> Findings {
        let mut findings =
            Findings { writes: requests.len(), violations: self.violations.clone(), ..Default::default() };
        for request in requests {
            let is_late = request.epoch.is_some_and(|epoch| self.tenures.had_ended(epoch, request.received));
            let harmless = &mut findings.harmless;
            match request.verb.as_str() {
                // With no epoch, it is the coordinator's dry run.
                _ if request.message.contains(FENCE_REFUSAL) => harmless.fenced += u32::from(request.epoch.is_some()),
                _ if request.is_conflict() => harmless.conflicts += 1,
                _ if !request.succeeded() => {}
                _ if request.resource == "events" => harmless.late_events += u32::from(is_late),
                "create" => self.trace(Verb::Create, request, &mut findings),
                "delete" => self.trace(Verb::Delete, request, &mut findings),
                _ => harmless.late_updates += u32::from(is_late),
            }
        }
        findings
    }

    fn trace(&self, verb: Verb, request: &AuditEvent, findings: &mut Findings) {
        let AuditEvent { resource, namespace, name, user, epoch, received, answered, .. } = request.clone();
        let id = (verb, Key { resource, namespace, name });
        let mut landings = self.landings.get(&id).into_iter().flatten();
        let latest = if verb == Verb::Create { Timestamp::MAX } else { answered + HISTORY_DELAY };
        let Some(landing) = landings.find(|landing| (received..=latest).contains(&landing.seen)) else {
            if verb == Verb::Create && id.1.is_replayed() {
                findings.violations.push(format!("unchecked: the history lacks {}, created at {received}", id.1));
            }
            return;
        };
        match verb {
            Verb::Create => findings.creates += 1,
            Verb::Delete => findings.deletes += 1,
        }
        let Landing { revision, entitled, needless, .. } = landing;
        let what = format!("{} {} by {user} at {received}, revision {revision}", request.verb, id.1);
        match epoch {
            Some(epoch) if entitled.contains(&epoch) => {}
            Some(epoch) => findings.violations.push(format!("not the owner: {what}: epoch {epoch}, not {entitled:?}")),
            None => findings.violations.push(format!("no epoch: {what}")),
        }
        findings.violations.extend(needless.iter().map(|why| format!("needless: {what}: {why}")));
    }
}
