//! Judges a run from two records that the fleet cannot touch: etcd's history, and the audit log.
//!
//! The history has every write in one order, the plan's among them. So it tells, for each create and delete, whether it
//! was called for and who might make it. The audit log tells who did.

mod attachments;
mod claims;
mod garbage;
mod object;
mod replay;
mod tenure;
#[cfg(test)]
mod tests;
mod workloads;

use std::collections::HashMap;

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use serde::Serialize;
use serde_json::Value;
use shoal_sharding::{Layout, Slot};
use shoal_testbed::{AuditEvent, Stored};

use self::object::{Key, Object};
use self::replay::{Authors, Effect, Objections, Replay, Verb};
use self::tenure::Tenures;

const PLAN_KEY: &str = "leases/kube-system/shoal-plan";
const MANAGER_LEASE_KEY: &str = "leases/kube-system/kube-controller-manager";
/// How the user of each member of the fleet begins, and the fleet's name in the manager Lease.
const MEMBER_PREFIX: &str = "shoal:";
const COLLECTOR: &str = "system:serviceaccount:kube-system:generic-garbage-collector";
/// A former owner may write these until its timer runs out. Their names are fixed, and a delete names a UID.
const UNFENCED: [&str; 2] = ["configmaps", "endpoints"];
const FENCE_REFUSAL: &str = "shoal's fence admits only";
/// How long after its reply a delete may show in the history. One that does not has changed nothing, as when a pod that
/// is terminating is deleted again.
const HISTORY_DELAY: SignedDuration = SignedDuration::from_secs(2);

#[derive(Default)]
pub struct Checker {
    may_split: bool,
    revision: u64,
    replay: Replay,
    tenures: Tenures,
    turn: Turn,
    pods_created: u64,
    /// Oldest first. A StatefulSet's pods have the same names again and again.
    landings: HashMap<(Verb, Key), Vec<Landing>>,
    violations: Vec<String>,
}

/// Which manager may act. Only the fleet's writes are judged.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Turn {
    #[default]
    Fleet,
    Stock,
}

impl Turn {
    /// Stock's turn lasts while a takeover waits for it to stop.
    fn of(manager_lease: &Value) -> Self {
        let holder = manager_lease["spec"]["holderIdentity"].as_str().unwrap_or_default();
        let is_fleets = holder.is_empty() || (holder.starts_with(MEMBER_PREFIX) && !holder.ends_with("(taking over)"));
        if is_fleets { Self::Fleet } else { Self::Stock }
    }
}

/// A create or delete that took effect.
struct Landing {
    seen: Timestamp,
    revision: u64,
    turn: Turn,
    /// The epochs that might make it.
    entitled: Vec<u64>,
    objections: Objections,
}

#[derive(Default, Serialize)]
pub struct Findings {
    /// All that the managers sent.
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
        self.replay = Replay::default();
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

    /// How many pods have been created so far.
    pub fn pods_created(&self) -> u64 {
        self.pods_created
    }

    /// Fails unless the namespace's claims are as its StatefulSets want them, and bound.
    pub fn check_claims(&self, namespace: &str) -> Result<()> {
        claims::check_settled(&self.replay.objects, namespace)
    }

    /// Fails while the garbage collector has work in the namespace.
    pub fn check_garbage(&self, namespace: &str) -> Result<()> {
        garbage::check_settled(&self.replay.objects, namespace)
    }

    /// Fails unless every volume is attached just where a pod needs it.
    pub fn check_attachments(&self) -> Result<()> {
        attachments::check_settled(&self.replay.objects)
    }

    fn apply(&mut self, Stored { revision, key, value }: &Stored, now: Timestamp, is_news: bool) -> Result<()> {
        match (key.as_str(), value) {
            (PLAN_KEY, Some(lease)) => return self.tenures.see(lease, now),
            (MANAGER_LEASE_KEY, Some(lease)) => self.turn = Turn::of(&serde_json::from_slice(lease)?),
            _ => {}
        }
        let Some(key) = Key::parse(key).filter(Key::is_replayed) else {
            return Ok(());
        };
        let object = value.as_deref().map(serde_json::from_slice::<Object>).transpose()?;
        let Some(effect) = self.replay.apply(&key, object, now).filter(|_| is_news) else { return Ok(()) };

        let mut object_to = |violation: &str, why: Option<String>| {
            if let (Some(why), Turn::Fleet) = (why, self.turn) {
                self.violations.push(format!("{violation}: {key} at {now}, revision {revision}: {why}"));
            }
        };
        let (verb, authors, objections) = match effect {
            Effect::Created { authors, surplus } => {
                object_to("surplus", surplus);
                self.pods_created += u64::from(key.resource == "pods");
                (Verb::Create, authors, Objections::default())
            }
            Effect::Deleted { authors, objections } => (Verb::Delete, authors, objections),
            Effect::Updated { misbound } => {
                object_to("misbound", misbound);
                return Ok(());
            }
        };
        let landing =
            Landing { seen: now, revision: *revision, turn: self.turn, entitled: self.entitled(authors), objections };
        self.landings.entry((verb, key)).or_default().push(landing);
        Ok(())
    }

    fn entitled(&self, Authors { namespace, workloads, is_attachment }: Authors) -> Vec<u64> {
        let mut slots = vec![Slot::home(&namespace)];
        if self.may_split {
            let layout = Layout::splitting([&namespace]);
            slots.extend(workloads.iter().map(|(class, name)| layout.workload_slot(*class, &namespace, name)));
        }
        // That role detaches the volumes whose claims are gone.
        let shards = slots.iter().map(|slot| slot.0.to_string()).chain(is_attachment.then(|| "storage".into()));
        shards.flat_map(|shard| self.tenures.of(&shard)).collect()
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
        let sender = if user.starts_with(MEMBER_PREFIX) { Turn::Fleet } else { Turn::Stock };
        let mut landings = self.landings.get(&id).into_iter().flatten();
        let latest = if verb == Verb::Create { Timestamp::MAX } else { answered + HISTORY_DELAY };
        let Some(landing) = landings.find(|landing| (received..=latest).contains(&landing.seen)) else {
            // Stock leaves most names to the server, and the audit log then lacks them.
            if verb == Verb::Create && id.1.is_replayed() && sender == Turn::Fleet {
                findings.violations.push(format!("unchecked: the history lacks {}, created at {received}", id.1));
            }
            return;
        };
        let Landing { revision, turn, entitled, objections, .. } = landing;
        let what = format!("{} {} by {user} at {received}, revision {revision}", request.verb, id.1);
        if sender != *turn {
            findings.violations.push(format!("out of turn: {what}: the manager Lease was the other manager's"));
        }
        if sender == Turn::Stock {
            return;
        }
        match verb {
            Verb::Create => findings.creates += 1,
            Verb::Delete => findings.deletes += 1,
        }
        match epoch {
            Some(epoch) if entitled.contains(&epoch) => {}
            Some(epoch) if UNFENCED.contains(&id.1.resource.as_str()) && self.tenures.had_ended(epoch, received) => {
                findings.harmless.late_updates += 1;
            }
            Some(epoch) => findings.violations.push(format!("not the owner: {what}: epoch {epoch}, not {entitled:?}")),
            None => findings.violations.push(format!("no epoch: {what}")),
        }
        let is_collector = request.impersonated_user.as_deref() == Some(COLLECTOR);
        let why = match &objections.to_any {
            None if is_collector => &objections.to_the_collector,
            any => any,
        };
        findings.violations.extend(why.iter().map(|why| format!("needless: {what}: {why}")));
    }
}
