//! What an engine is working on, kept where another thread can see it even while the engine's own is stuck.
//!
//! No lock here is held while a controller's code runs.

mod reconciles;
mod suspects;

pub(crate) use self::suspects::{Intake, Pass};
pub use self::{reconciles::Reconciles, suspects::Suspects};

/// What an engine is working on.
#[derive(Default)]
pub struct Monitor {
    /// The reconciles that are under way, to find those that have stalled.
    pub reconciles: Reconciles,
    /// The namespaces on probation, to name one that kills the worker.
    pub suspects: Suspects,
}
