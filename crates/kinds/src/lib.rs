//! What shoal knows of Kubernetes objects: their metadata, selectors, each kind, and the API server's encodings.

// The derives name this crate as others do.
extern crate self as shoal_kinds;

mod json;
mod object;
pub mod quantity;
mod query;
mod resource;
mod slim;
pub mod wire;

pub use json::*;
pub use object::*;
pub use quantity::Quantity;
pub use query::{Freshness, Query};
pub use resource::{Decode, Resource};
pub use shoal_derive::{Object, Resource, api_struct};
pub use slim::*;
pub use wire::{DecodeError, Payload, Wire};

#[cfg(test)]
mod testing {
    use proptest::test_runner::{Config, RngSeed};

    /// The same cases on every run.
    pub(crate) fn seeded() -> Config {
        Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
    }
}
