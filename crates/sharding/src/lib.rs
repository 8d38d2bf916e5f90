//! How a fleet divides its work: which shard an object belongs to, and which worker holds each shard.
//!
//! Everything here is pure. Time and messages are passed in, so that any run can be replayed.

mod fleet;
mod layout;
mod shard;

pub use fleet::{FleetName, InvalidFleetName, is_slot_label};
pub use layout::{Class, Identity, Layout, Location, OwnerIdentity};
pub use shard::{ParseShardError, Role, Shard, ShardSet, Slot};
