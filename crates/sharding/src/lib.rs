//! How a fleet divides its work: which shard an object belongs to, and which worker holds each shard.
//!
//! Everything here is pure. Time and messages are passed in, so that any run can be replayed.

mod fleet;
pub mod handoff;
mod layout;
mod lease;
mod namespaces;
mod plan;
mod planner;
mod shard;

pub use fleet::{FENCE_REFUSAL, FleetName, InvalidFleetName, is_slot_label};
pub use layout::{Arrangement, Class, Identity, Layout, Location, OwnerIdentity};
pub use lease::{InvalidTimers, LeaseObserver, LeaseRecord, Timers, Vacancy};
pub use namespaces::Namespaces;
pub use plan::{DecodePlanError, Epoch, Instance, MAX_COUNTER, Member, Placement, Plan};
pub use shard::{ParseShardError, Role, Shard, ShardSet, Slot};
