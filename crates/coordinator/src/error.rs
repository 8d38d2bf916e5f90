//! What ends a coordinator.

use shoal_api::ClusterError;
use shoal_sharding::{DecodePlanError, PlanFull};

/// A coordinator must stop.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Only a newer release may touch the plan.
    #[error("{0} holds a plan that was left alone, because {1}")]
    Plan(String, DecodePlanError),
    /// An earlier release's plan is too large for a Lease.
    #[error("{0} cannot be migrated, so roll back and make it smaller: {1}")]
    Migration(String, PlanFull),
    /// The API server gave an answer that no retry will change.
    #[error(transparent)]
    Cluster(ClusterError),
    /// This machine cannot make keys or certificates.
    #[error("cannot make the fleet's certificates: {0}")]
    Certificates(String),
    /// The gRPC server failed.
    #[error("cannot serve gRPC: {0}")]
    Serve(String),
}
