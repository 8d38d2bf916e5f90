//! How a fleet divides its work: which shard an object belongs to, and which worker holds each shard.
//!
//! Everything here is pure. Time and messages are passed in, so that any run can be replayed.

mod fleet;
pub mod handoff;
mod layout;
mod lease;
mod load;
mod manager_lease;
mod namespaces;
mod orders;
mod plan;
mod planner;
mod servers;
mod shard;
mod version;

pub use fleet::{FENCE_REFUSAL, FleetName, InvalidFleetName, is_slot_label};
pub use layout::{Arrangement, Class, Identity, Layout, Location, OwnerIdentity};
pub use lease::{InvalidTimers, LeaseObserver, LeaseRecord, Timers, Vacancy};
pub use load::Loads;
pub use manager_lease::{
    Hindrance, LeaseInputs, LeaseUpdate, ManagerLeaseKeeper, ManagerLeaseRecord, OutageHistory, Service,
};
pub use namespaces::Namespaces;
pub use orders::{LeaseOrder, Orders};
pub use plan::{
    DecodePlanError, Epoch, Fence, Instance, Isolation, MAX_COUNTER, MAX_ORDERS_BYTES, Member, Placement, Plan,
    PlanFull, Quarantine, SplitRequest, SplitState,
};
pub use servers::ServerVersions;
pub use shard::{ParseShardError, Role, Shard, ShardSet, Slot};
pub use version::{InvalidVersion, KubeVersion};
