//! An object is collected once all of its owners are gone, unless one of them left it as an orphan.

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};
use jiff::{SignedDuration, Timestamp};

use super::attachments::ATTACHMENT;
use super::object::{Object, Objects};

const ORPHAN: &str = "orphan";
const FOREGROUND: &str = "foregroundDeletion";

/// A list that fails holds up an orphaning for this long. It then ends without the dependents of that kind, which a
/// later owner of the slot collects, as stock would.
const LONGEST_SEARCH: SignedDuration = SignedDuration::from_secs(10);

#[derive(Default)]
pub struct Garbage {
    /// By the owner's UID.
    orphanings: HashMap<String, Orphaning>,
}

struct Orphaning {
    began: Timestamp,
    /// The UIDs of those that it had then. A controller whose watch lags may add more, which nothing protects.
    dependents: Vec<String>,
}

impl Garbage {
    pub fn see(&mut self, object: &Object, is_removed: bool, objects: &Objects, now: Timestamp) {
        if !object.awaits(ORPHAN) {
            return;
        }
        let uid = &object.metadata.uid;
        let orphaning = self.orphanings.entry(uid.clone()).or_insert_with(|| {
            let dependents = objects.all().filter(|it| it.metadata.owner_references.iter().any(|it| it.uid == *uid));
            Orphaning { began: now, dependents: dependents.map(|it| it.metadata.uid.clone()).collect() }
        });
        if is_removed && now.duration_since(orphaning.began) >= LONGEST_SEARCH {
            self.orphanings.remove(uid);
        }
    }

    /// Why no controller should have deleted it.
    pub fn needless(&self, deleted: &Object) -> Option<String> {
        let owners = &deleted.metadata.owner_references;
        if owners.is_empty() && !["Endpoints", ATTACHMENT].contains(&deleted.kind.as_str()) {
            return Some("it has no owner".into());
        }
        let covers = |orphaning: &Orphaning| orphaning.dependents.contains(&deleted.metadata.uid);
        let owner = owners.iter().find(|owner| self.orphanings.get(&owner.uid).is_some_and(covers))?;
        Some(format!("{} {} left it as an orphan", owner.kind, owner.name))
    }
}

/// Why the garbage collector should not have deleted it, although its controller might.
pub fn live_owner(deleted: &Object, objects: &Objects) -> Option<String> {
    let mut owners = deleted.metadata.owner_references.iter().filter_map(|owner| objects.with_uid(&owner.uid));
    owners.find(|owner| !owner.awaits(FOREGROUND)).map(|owner| format!("its owner, {owner}, is there"))
}

/// Fails if an object of the namespace refers to an owner that is gone, or waits for the garbage collector.
pub fn check_settled(objects: &Objects, namespace: &str) -> Result<()> {
    for object in objects.all().filter(|object| object.metadata.namespace == namespace) {
        ensure!(!object.awaits(ORPHAN) && !object.awaits(FOREGROUND), "{object} waits for its dependents");
        if let Some(owner) = object.metadata.owner_references.iter().find(|it| objects.with_uid(&it.uid).is_none()) {
            bail!("{object} refers to {} {}, which is gone", owner.kind, owner.name);
        }
    }
    Ok(())
}
