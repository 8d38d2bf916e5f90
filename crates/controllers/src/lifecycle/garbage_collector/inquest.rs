//! Finds out for certain whether an owner exists, and remembers the answer for its other dependents.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use shoal_runtime::{Context, Error, Kind, Meta, OwnerReference, Query, Result, Text, Uid};
use tokio::sync::Semaphore;

use super::awaits_dependents;

/// How long a read of a living owner is reused: long enough to judge hundreds of its dependents.
const FRESH: Duration = Duration::from_secs(1);

/// At least this many answers are kept. A forgotten one costs one read.
const REMEMBERED: usize = 8192;

/// How many reads of one kind may be under way. An API that hangs can thus hold only a few of a worker's requests.
const READS_PER_KIND: usize = 3;

/// What has become of an owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Standing {
    /// It exists, and keeps its dependents.
    Present,
    /// It is being deleted in the foreground.
    Waiting,
    /// It does not exist.
    Gone,
    /// It exists in a namespace from which it cannot own the dependent.
    Elsewhere,
}

/// All that a reference says of an owner. A UID alone is not enough, as a reference may pair it with any name.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Subject {
    api_version: Text,
    kind: Text,
    namespace: Text,
    name: Text,
    uid: Uid,
}

impl Subject {
    fn new(namespace: &str, reference: &OwnerReference) -> Self {
        let OwnerReference { api_version, kind, name, uid, .. } = reference.clone();
        Self { api_version, kind, namespace: namespace.into(), name, uid }
    }
}

#[derive(Default)]
pub(super) struct Inquest {
    answers: Mutex<Answers>,
    gates: Mutex<HashMap<Kind, Arc<Semaphore>>>,
}

impl Inquest {
    /// Notes that an owner has left storage for certain.
    pub(super) fn witness_deletion(&self, kind: &Kind, owner: &Meta) {
        let subject = Subject::new(&owner.namespace, &OwnerReference::controlling(kind, owner));
        self.answers.lock().insert(subject, Standing::Gone, Instant::now());
    }

    /// What is known of the owner that `reference`, made from `namespace`, names. Its kind may no longer exist.
    pub(super) fn recall(&self, namespace: &str, reference: &OwnerReference) -> Option<Standing> {
        let (answers, now) = (self.answers.lock(), Instant::now());
        [namespace, ""].into_iter().find_map(|namespace| answers.get(&Subject::new(namespace, reference), now))
    }

    /// Asks the server about an owner of `kind`, in the version that the reference names.
    pub(super) async fn ask(
        &self,
        kind: &Kind,
        namespace: &str,
        reference: &OwnerReference,
        cx: &Context,
    ) -> Result<Standing> {
        let gate = || Arc::new(Semaphore::new(READS_PER_KIND));
        let gate = self.gates.lock().entry(kind.clone()).or_insert_with(gate).clone();
        let _turn = gate.try_acquire().map_err(|_| Error::stale("other owners of this kind are being read"))?;

        let version = reference.api_version.rsplit('/').next().unwrap_or_default();
        if matches!(version, "" | "." | "..") {
            return Err(Error::failed(format_args!("an owner's apiVersion, {:?}, is invalid", reference.api_version)));
        }
        let kind = Kind { version: version.into(), ..kind.clone() };
        let (namespace, asked) = (if kind.namespaced { namespace } else { "" }, Instant::now());
        let standing = match find(&kind, namespace, reference, cx).await? {
            Some(owner) if awaits_dependents(&owner) => Standing::Waiting,
            Some(_) => Standing::Present,
            // This search only decides whether users are warned.
            None if kind.namespaced && is_in_any_namespace(&kind, reference, cx).await => Standing::Elsewhere,
            None => Standing::Gone,
        };
        self.answers.lock().insert(Subject::new(namespace, reference), standing, asked);
        Ok(standing)
    }
}

pub(super) async fn is_in_any_namespace(kind: &Kind, reference: &OwnerReference, cx: &Context) -> bool {
    matches!(find(kind, "", reference, cx).await, Ok(Some(_)))
}

/// Reads the owner with a list. A GET's 404 would not tell a missing object from a version that is not served.
async fn find(kind: &Kind, namespace: &str, reference: &OwnerReference, cx: &Context) -> Result<Option<Meta>> {
    let query = Query { fields: Some(name_selector(&reference.name)), ..Query::in_namespace(namespace) };
    let mut found = cx.api_for(kind).list(&query).await?.into_iter().map(|object| object.meta);
    Ok(found.find(|meta| meta.name == reference.name && meta.uid == reference.uid))
}

fn name_selector(name: &str) -> String {
    format!("metadata.name={}", name.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\="))
}

/// A bounded memory. When the newer half is full, the older is dropped.
#[derive(Default)]
struct Answers {
    newer: HashMap<Subject, (Standing, Instant)>,
    older: HashMap<Subject, (Standing, Instant)>,
}

impl Answers {
    fn insert(&mut self, subject: Subject, standing: Standing, at: Instant) {
        // A slow read must not bring back an owner that the watch has seen go.
        if self.get(&subject, at) == Some(Standing::Gone) {
            return;
        }
        if self.newer.len() == REMEMBERED {
            self.older = std::mem::take(&mut self.newer);
        }
        self.newer.insert(subject, (standing, at));
    }

    /// An absence is for ever, since no UID is used twice.
    fn get(&self, subject: &Subject, now: Instant) -> Option<Standing> {
        let &(standing, at) = self.newer.get(subject).or_else(|| self.older.get(subject))?;
        (matches!(standing, Standing::Gone | Standing::Elsewhere) || now < at + FRESH).then_some(standing)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECRETS: Kind = Kind::namespaced("", "v1", "Secret", "secrets");

    #[test]
    fn a_deletion_speaks_only_for_references_that_name_that_very_object() {
        let owner = Meta { namespace: "shop".into(), name: "key".into(), uid: "1".into(), ..Meta::default() };
        let (inquest, reference) = (Inquest::default(), OwnerReference::controlling(&SECRETS, &owner));
        inquest.witness_deletion(&SECRETS, &owner);
        assert_eq!(inquest.recall("shop", &reference), Some(Standing::Gone));
        assert_eq!(inquest.recall("", &reference), None);
        assert_eq!(inquest.recall("shop", &OwnerReference { uid: "2".into(), ..reference }), None);
    }

    #[test]
    fn only_absence_lasts() {
        let (mut answers, now) = (Answers::default(), Instant::now());
        let subject = Subject::new("shop", &OwnerReference::default());
        answers.insert(subject.clone(), Standing::Waiting, now);
        assert_eq!([now, now + FRESH].map(|at| answers.get(&subject, at)), [Some(Standing::Waiting), None]);
        answers.insert(subject.clone(), Standing::Gone, now);
        answers.insert(subject.clone(), Standing::Present, now);
        assert_eq!(answers.get(&subject, now + FRESH), Some(Standing::Gone));
    }

    #[test]
    fn a_name_stays_one_term_of_the_selector() {
        assert_eq!(name_selector(r"a,b=c\"), r"metadata.name=a\,b\=c\\");
    }
}
