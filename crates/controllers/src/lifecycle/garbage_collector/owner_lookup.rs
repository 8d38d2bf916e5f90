//! Finds out whether an owner exists, and shares the answer among its dependents for a few seconds.
//!
//! Stock's `absentOwnerCache` keeps an absence for good. That is wrong after a restore of etcd, which a worker notices
//! only after a moment, so here an absence soon has to be read again.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use parking_lot::{MappedMutexGuard, Mutex};
use shoal_runtime::{AnyObject, Context, Error, Kind, Meta, ObjectKey, OwnerReference, Result, Text, Uid};
use shoal_seams::{HashMap, HashSet, Instant};
use tokio::{sync::Semaphore, time::timeout};

use super::{
    View, awaits_dependents,
    memory::{Recent, UntilRestore},
    orphans_dependents, served_kind,
};

/// How long a read of a living owner is reused: long enough to judge hundreds of its dependents.
const PRESENCE_LASTS: Duration = Duration::from_secs(1);

/// How long an owner's absence is taken on trust: enough for most cascades, and less than a restore takes.
const ABSENCE_LASTS: Duration = Duration::from_secs(5);

/// How many reads of one kind may be under way. An API that hangs can thus hold only a few of a worker's requests.
const READS_PER_KIND: usize = 6;

/// How long a key waits to make such a read, before it makes way for keys of other kinds.
const READ_QUEUE_TIMEOUT: Duration = Duration::from_millis(100);

/// What has become of an owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum OwnerState {
    /// It exists, and keeps its dependents.
    Present,
    /// It is being deleted in the foreground.
    Waiting,
    /// The watch has shown its deletion.
    Deleted,
    /// A read did not find it. It may never have existed, or be in another namespace.
    NotFound,
    /// It was deleted with the `orphan` policy, so this dependent stays.
    Orphaned,
}

impl OwnerState {
    fn is_absent(self) -> bool {
        !matches!(self, Self::Present | Self::Waiting)
    }
}

/// All that a reference says of an owner. A UID alone is not enough, as a reference may pair it with any name.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Coordinates {
    api_version: Text,
    kind: Text,
    namespace: Text,
    name: Text,
    uid: Uid,
}

impl Coordinates {
    fn new(namespace: &str, reference: &OwnerReference) -> Self {
        let OwnerReference { api_version, kind, name, uid, .. } = reference.clone();
        Self { api_version, kind, namespace: namespace.into(), name, uid }
    }
}

pub(super) struct OwnerLookup {
    view: View,
    findings: UntilRestore<Findings>,
    gates: Mutex<HashMap<Kind, Arc<Semaphore>>>,
}

impl OwnerLookup {
    pub(super) fn new(view: View) -> Self {
        Self { view, findings: UntilRestore::default(), gates: Mutex::default() }
    }

    /// Notes whether an object is being deleted with its dependents orphaned.
    pub(super) fn observe(&self, object: &Meta) {
        self.findings().observe(object);
    }

    /// Notes that an owner has left storage for certain. That holds for references to it in any served API version.
    pub(super) fn witness_deletion(&self, owner: &AnyObject, dependents: &[AnyObject]) {
        let (meta, catalog) = (owner.meta(), self.view.discovery.current());
        let is_owner_s = |kind: &Kind| kind.is(&owner.kind.group, &owner.kind.resource);
        let mut spellings = HashSet::default();
        for reference in dependents.iter().flat_map(|dependent| &dependent.meta().owner_references) {
            if (&reference.uid, &reference.name) == (&meta.uid, &meta.name)
                && spellings.insert((&reference.api_version, &reference.kind))
                && served_kind(&catalog, reference).as_ref().is_some_and(is_owner_s)
            {
                self.findings().record(
                    Coordinates::new(&meta.namespace, reference),
                    OwnerState::Deleted,
                    Instant::now(),
                );
            }
        }
    }

    /// What has lately been found of the owner that `reference` names.
    pub(super) fn recall(&self, dependent: &Meta, reference: &OwnerReference) -> Option<OwnerState> {
        self.findings().recall(dependent, reference, Instant::now())
    }

    /// Asks the server about an owner of `kind`.
    pub(super) async fn read(
        &self,
        kind: &Kind,
        dependent: &Meta,
        reference: &OwnerReference,
        cx: &Context,
    ) -> Result<OwnerState> {
        let gate = || Arc::new(Semaphore::new(READS_PER_KIND));
        let gate = self.gates.lock().entry(kind.clone()).or_insert_with(gate).clone();
        let turn = cx.while_served(timeout(READ_QUEUE_TIMEOUT, gate.acquire())).await?;
        let _turn = turn.map_err(|_| Error::stale("other owners of this kind are being read"))?;
        if let Some(owner_state) = self.recall(dependent, reference) {
            return Ok(owner_state);
        }

        let (namespace, asked) = (if kind.namespaced { dependent.namespace.as_str() } else { "" }, Instant::now());
        let found = cx.api_for(kind).find(&ObjectKey::new(namespace, reference.name.clone())).await?;
        let owner = found.map(|found| found.meta).filter(|owner| owner.uid == reference.uid);
        let owner_state = match &owner {
            Some(owner) if awaits_dependents(owner) => OwnerState::Waiting,
            Some(_) => OwnerState::Present,
            None => OwnerState::NotFound,
        };
        let mut findings = self.findings();
        owner.iter().for_each(|owner| findings.observe(owner));
        let owner_state = findings.record(Coordinates::new(namespace, reference), owner_state, asked);
        Ok(findings.for_dependent(owner_state, dependent, reference))
    }

    /// What has become of an owner whose kind is not served, and which cannot be read. If it was absent before, as
    /// when its definition was deleted, it still is for as long as the server lacks the kind.
    pub(super) async fn without_kind(
        &self,
        dependent: &Meta,
        reference: &OwnerReference,
    ) -> Result<Option<OwnerState>> {
        let absence =
            || self.findings().last(dependent, reference).filter(|(_, owner_state, _)| owner_state.is_absent());
        if absence().is_none() {
            return Ok(None);
        }
        let (asked, catalog) = (Instant::now(), self.view.discovery.refresh().await?);
        if served_kind(&catalog, reference).is_some() || catalog.failed.contains(&reference.api_version) {
            return Ok(None);
        }
        let Some((owner, owner_state, _)) = absence() else { return Ok(None) };
        let mut findings = self.findings();
        findings.record(owner, owner_state, asked);
        Ok(Some(findings.for_dependent(owner_state, dependent, reference)))
    }

    fn findings(&self) -> MappedMutexGuard<'_, Findings> {
        self.findings.lock(&self.view.objects)
    }
}

#[derive(Default)]
struct Findings {
    /// A forgotten one costs one read.
    owner_states: Recent<Coordinates, (OwnerState, Instant)>,
    /// The owners that were to orphan their dependents, with their deletion timestamps.
    orphaning: Recent<Uid, Option<Timestamp>>,
}

impl Findings {
    fn observe(&mut self, object: &Meta) {
        if orphans_dependents(object) {
            self.orphaning.insert(object.uid.clone(), object.deletion_timestamp);
        } else if !object.is_terminating() || awaits_dependents(object) {
            self.orphaning.remove(&object.uid);
        }
    }

    /// Takes in what was true of an owner `at` some time, and returns what is now known.
    fn record(&mut self, owner: Coordinates, owner_state: OwnerState, at: Instant) -> OwnerState {
        let latest = match self.owner_states.get(&owner) {
            // A slow read must not bring back an owner that the watch has seen go.
            Some((known, since)) if since > at => (known, since),
            Some((OwnerState::Deleted, _)) if owner_state.is_absent() => (OwnerState::Deleted, at),
            _ => (owner_state, at),
        };
        self.owner_states.insert(owner, latest);
        latest.0
    }

    /// The last finding, however old. The owner is in its dependent's namespace, or in none.
    fn last(&self, dependent: &Meta, reference: &OwnerReference) -> Option<(Coordinates, OwnerState, Instant)> {
        [dependent.namespace.as_str(), ""].into_iter().find_map(|namespace| {
            let owner = Coordinates::new(namespace, reference);
            self.owner_states.get(&owner).map(|(owner_state, at)| (owner, owner_state, at))
        })
    }

    fn recall(&self, dependent: &Meta, reference: &OwnerReference, now: Instant) -> Option<OwnerState> {
        let (_, owner_state, at) = self.last(dependent, reference)?;
        let lasts = if owner_state.is_absent() { ABSENCE_LASTS } else { PRESENCE_LASTS };
        (now < at + lasts).then(|| self.for_dependent(owner_state, dependent, reference))
    }

    /// An orphaning deletion misses a dependent that no watch or list has shown. Stock then deletes it. One that was
    /// made after the deletion began is collected here too.
    fn for_dependent(&self, owner_state: OwnerState, dependent: &Meta, reference: &OwnerReference) -> OwnerState {
        let was_missed = |deleted| dependent.creation_timestamp <= deleted;
        if owner_state.is_absent() && self.orphaning.get(&reference.uid).is_some_and(was_missed) {
            OwnerState::Orphaned
        } else {
            owner_state
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{OwnerState::*, *};
    use crate::lifecycle::garbage_collector::ORPHAN;

    fn reference() -> OwnerReference {
        OwnerReference { name: "key".into(), uid: "1".into(), ..OwnerReference::default() }
    }

    fn owner() -> Coordinates {
        Coordinates::new("shop", &reference())
    }

    fn dependent(namespace: &str, created: i64) -> Meta {
        let creation_timestamp = Timestamp::from_second(created).ok();
        Meta { namespace: namespace.into(), creation_timestamp, ..Meta::default() }
    }

    #[test]
    fn a_deletion_speaks_only_for_references_that_name_that_very_object() {
        let (mut findings, now) = (Findings::default(), Instant::now());
        findings.record(owner(), Deleted, now);
        assert_eq!(findings.recall(&dependent("shop", 0), &reference(), now), Some(Deleted));
        assert_eq!(findings.recall(&dependent("", 0), &reference(), now), None);
        let namesake = OwnerReference { uid: "2".into(), ..reference() };
        assert_eq!(findings.recall(&dependent("shop", 0), &namesake, now), None);
    }

    #[test]
    fn no_finding_lasts() {
        for (owner_state, lasts) in [(Waiting, PRESENCE_LASTS), (Deleted, ABSENCE_LASTS), (NotFound, ABSENCE_LASTS)] {
            let (mut findings, now) = (Findings::default(), Instant::now());
            findings.record(owner(), owner_state, now);
            let recalled =
                [lasts / 2, lasts].map(|age| findings.recall(&dependent("shop", 0), &reference(), now + age));
            assert_eq!(recalled, [Some(owner_state), None]);
        }
    }

    #[test]
    fn only_a_later_read_brings_an_owner_back() {
        let (mut findings, now) = (Findings::default(), Instant::now());
        findings.record(owner(), Deleted, now + PRESENCE_LASTS);
        assert_eq!(findings.record(owner(), Present, now), Deleted);
        assert_eq!(findings.record(owner(), NotFound, now + ABSENCE_LASTS), Deleted);
        assert_eq!(findings.record(owner(), Present, now + 2 * ABSENCE_LASTS), Present);
    }

    #[test]
    fn an_orphaning_deletion_spares_the_dependents_that_were_there_when_it_began() {
        let living = Meta { uid: reference().uid, ..Meta::default() };
        let deletion_timestamp = Timestamp::from_second(5).ok();
        let finalized = Meta { deletion_timestamp, ..living.clone() };
        let mut findings = Findings::default();
        findings.observe(&Meta { finalizers: vec![ORPHAN.into()], ..finalized.clone() });
        findings.observe(&finalized);
        let fate = |findings: &Findings, owner_state, created| {
            findings.for_dependent(owner_state, &dependent("shop", created), &reference())
        };
        assert_eq!([fate(&findings, Deleted, 5), fate(&findings, NotFound, 4)], [Orphaned, Orphaned]);
        assert_eq!([fate(&findings, Deleted, 6), fate(&findings, Present, 4)], [Deleted, Present]);
        findings.observe(&living);
        assert_eq!(fate(&findings, Deleted, 4), Deleted);
    }
}
