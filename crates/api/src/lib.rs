//! How the processes of a fleet find, trust and talk to each other: the objects that they share in the API server, and
//! the gRPC services of the leading coordinator.

mod dial;
mod directory;
mod fence;
mod lease;
mod servers;
mod wire;

/// The types generated from `proto/`.
#[allow(missing_docs, clippy::large_enum_variant, clippy::allow_attributes_without_reason, reason = "generated code")]
pub mod v1 {
    tonic::include_proto!("shoal.v1");

    /// The encoded `FileDescriptorSet`, which gRPC reflection serves.
    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
}

pub use dial::{Audience, Connector, Credentials, DialError, LeaderAddress, SERVER_NAME};
pub use directory::{ClusterError, Directory, ORDERS_KEY, PLAN_KEY, StoredPlan, root_cause};
pub use fence::{FenceHandle, StoredFence};
pub use lease::{LeaseHandle, MANAGER_NAMESPACE, StoredLease, manager_lease_key, split_manager_lease_key};
pub use wire::{MAX_WEIGHT, Malformed, PROTOCOL, SHADOW_PROTOCOL, is_namespace};
