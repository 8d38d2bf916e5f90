//! A few objects, spread over the shards, by which a run tells whether two workers could write at once.

use crate::{Class, Layout, Role, Shard, Slot};

/// A set of objects, one bit each: first one for each role, then Deployments.
pub type Objects = u64;

pub const COUNT: usize = Objects::BITS as usize;
pub const ALL: Objects = Objects::MAX;

/// The namespaces that are split and merged. Half of the Deployments are in them, and the rest have one each.
pub const SPLITTABLE: [&str; 2] = ["shop", "bank"];

/// The shard of an object under `layout`, and the home slot of its namespace.
pub fn locate(object: usize, layout: &Layout) -> (Shard, Option<Slot>) {
    if let Some(&role) = Role::ALL.get(object) {
        return (role.into(), None);
    }
    let namespace = SPLITTABLE.get(object % 4).map_or_else(|| format!("team-{object}"), |&name| name.to_owned());
    (layout.workload_slot(Class::Workload, &namespace, &format!("app-{object}")).into(), Some(Slot::home(&namespace)))
}
