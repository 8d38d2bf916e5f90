//! Runs Kubernetes controllers on a share of a cluster.
//!
//! A [`Controller`] says what it watches, how changes map to keys, and how to reconcile one key. The [`Engine`] does
//! the rest for the shards that it is given: filtered watches, write-through [`Cache`]s, fair queues, retries,
//! Events, and making sure that no write starts once a shard is gone.

mod authority;
mod cache;
mod controller;
mod engine;
mod error;
mod executor;
mod fair;
mod informer;
mod labeler;
pub mod metrics;
mod monitor;
mod write;

pub use cache::{AllKinds, AnyObject, Cache};
pub use controller::{
    Context, Controller, Key, KeyReport, KeyState, Keys, Memory, PastReconcile, QueueReport, Reach, Registration,
    Scope, Setup, Tenure, WithheldWrite,
};
pub use engine::{
    ControllerStatus, Engine, EngineError, EngineOptions, EngineStatus, Handoff, Load, NamespaceCounts, ShardCounts,
};
pub use error::{Error, Result};
pub use executor::executor;
pub use monitor::{Monitor, Reconciles, Suspects};
pub use shoal_cache::{Change, Versions};
use shoal_client as client;
pub use shoal_client::{
    ApiError, ApiResource, Catalog, Client, ClientOptions, ConnectError, Discovery, ExternalWait, Permission,
    PreflightError, Status,
};
use shoal_kinds::wire;
pub use shoal_kinds::{
    self as kinds, Condition, Decode, DecodeError, InvalidSelector, Kind, Meta, Object, ObjectKey, Opaque,
    OwnerReference, Payload, Query, Resource, Selector, Term, Text, TextMap, Truth, Uid, Version, Wire, api_struct,
    time,
};
use shoal_seams::backoff;
pub use shoal_sharding::{Class, Role};
pub use shoal_telemetry::{Health, ops, traces};
pub use write::{Api, Deletion, EventType, Patch, Priority, Propagation, RateLimit, Relay, Scale};

#[cfg(test)]
mod testing {
    use proptest::test_runner::{Config, RngSeed};

    /// The same cases on every run.
    pub(crate) fn seeded() -> Config {
        Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
    }
}
