//! How the processes of a fleet find, trust and talk to each other: the objects that they share in the API server, and
//! the gRPC services of the leading coordinator.

mod directory;
mod servers;
mod wire;

/// The types generated from `proto/`.
#[allow(missing_docs, clippy::large_enum_variant, clippy::allow_attributes_without_reason, reason = "generated code")]
pub mod v1 {
    tonic::include_proto!("shoal.v1");

    /// The encoded `FileDescriptorSet`, which gRPC reflection serves.
    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
}

pub use directory::{
    Audience, ClusterError, Connector, Credentials, DialError, Directory, FenceHandle, LeaderAddress, LeaseHandle,
    MANAGER_NAMESPACE, ORDERS_KEY, PLAN_KEY, SERVER_NAME, StoredFence, StoredLease, StoredPlan, manager_lease_key,
    root_cause, split_manager_lease_key,
};
pub use wire::{MAX_WEIGHT, Malformed, PROTOCOL, SHADOW_PROTOCOL, is_namespace};
