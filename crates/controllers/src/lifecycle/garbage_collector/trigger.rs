//! From a change of any object to the collector's tasks. This runs for every pod event, and as a rule queues nothing.

use shoal_runtime::{AnyObject, Change, Keys, Meta};
use shoal_sharding::Class;

use super::{
    View, awaits_dependents, blocks, orphans_dependents,
    owner_lookup::OwnerLookup,
    task::{Action, Task, may_go_unseen, responsible_shard, shard_of},
};

pub(super) fn on_change(view: &View, owners: &OwnerLookup, change: Change<&AnyObject>, keys: &Keys<Task>) {
    match change {
        Change::Updated { old, new } if !matters(old.meta(), new.meta()) => {}
        Change::Updated { old, new } => {
            wake_waiting_owners(view, old, keys);
            inspect(view, owners, new, keys);
        }
        Change::Existing(object) | Change::Added(object) => inspect(view, owners, object, keys),
        Change::Deleted(object) | Change::Vanished(object) => {
            wake_waiting_owners(view, object, keys);
            let dependents = view.dependents(object.meta());
            if !dependents.is_empty() && matches!(change, Change::Deleted(_)) {
                owners.witness_deletion(object, &dependents);
            }
            judge_dependents(object, &dependents, keys);
        }
    }
}

fn matters(old: &Meta, new: &Meta) -> bool {
    old.owner_references != new.owner_references
        || awaits_dependents(old) != awaits_dependents(new)
        || orphans_dependents(old) != orphans_dependents(new)
}

fn inspect(view: &View, owners: &OwnerLookup, object: &AnyObject, keys: &Keys<Task>) {
    let meta = object.meta();
    owners.observe(meta);
    if awaits_dependents(meta) || orphans_dependents(meta) {
        finalize(object, keys);
    }
    if awaits_dependents(meta) {
        judge_dependents(object, &view.dependents(meta), keys);
    }
    for reference in meta.owner_references.iter().filter(|_| !meta.is_terminating()) {
        match view.owner(&meta.namespace, reference) {
            Some(owner) if orphans_dependents(owner.meta()) => finalize(&owner, keys),
            Some(owner)
                if !awaits_dependents(owner.meta()) && !may_go_unseen(&owner, &object.kind, meta, keys.layout()) => {}
            _ => keys.add(Task::new(
                Action::Judge,
                object,
                responsible_shard(&object.kind, meta, reference, keys.layout()),
            )),
        }
    }
}

fn finalize(owner: &AnyObject, keys: &Keys<Task>) {
    keys.add(Task::new(Action::Finalize, owner, shard_of(&owner.kind, owner.meta(), keys.layout())));
}

/// `dependent` may have stopped blocking these owners.
fn wake_waiting_owners(view: &View, dependent: &AnyObject, keys: &Keys<Task>) {
    let meta = dependent.meta();
    let blocked = meta.owner_references.iter().filter(|reference| blocks(reference));
    let owners = blocked.filter_map(|reference| view.owner(&meta.namespace, reference));
    owners.filter(|owner| awaits_dependents(owner.meta())).for_each(|owner| finalize(&owner, keys));
}

fn judge_dependents(owner: &AnyObject, dependents: &[AnyObject], keys: &Keys<Task>) {
    for dependent in dependents.iter().filter(|dependent| !dependent.meta().is_terminating()) {
        // An owner that spreads over a split namespace is seen by its own slot alone. Any other is seen by all.
        let actor = if owner.kind.class() == Class::Other { dependent } else { owner };
        keys.add(Task::new(Action::Judge, dependent, shard_of(&actor.kind, actor.meta(), keys.layout())));
        // If the owner's slot is changing hands, the new worker will not see this deletion.
        if may_go_unseen(owner, &dependent.kind, dependent.meta(), keys.layout()) {
            keys.add(Task::new(Action::Judge, dependent, shard_of(&dependent.kind, dependent.meta(), keys.layout())));
        }
    }
}
