//! What ends a coordinator.

use shoal_api::ClusterError;
use shoal_sharding::DecodePlanError;

/// A coordinator must stop.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Only a newer release may touch the plan.
    #[error("ConfigMap {0} holds a plan that was left alone, because {1}")]
    Plan(String, DecodePlanError),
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
