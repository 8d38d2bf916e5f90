//! A deterministic API server in memory, for the simulation.
//!
//! [`ApiServer`] is a tower service with no sockets and no tasks. Its time and randomness come from `shoal_seams`, so a
//! seed replays exactly. It shares no code with shoal's client, and the tests in `tests/contract` hold it to what the
//! real kube-apiserver does.
//!
//! | Layer | Modules |
//! | --- | --- |
//! | The handle, and its controls for faults | `server` |
//! | HTTP | `request`, `routes`, `discovery`, `encoding`, `protobuf`, `watch` |
//! | The rules for writes | `registry`, `deletion`, `patch`, `defaults`, `fence` |
//! | etcd and the watch caches | `store`, `table` |
//!
//! It does not model authorization, 429s, managed fields, custom resources, the default admission plugins other than
//! `NamespaceLifecycle`, or validation beyond that of names, owners and finalizers.

mod defaults;
mod deletion;
mod discovery;
mod encoding;
mod fence;
mod kinds;
mod object;
mod patch;
mod protobuf;
mod registry;
mod request;
mod routes;
mod selector;
mod server;
mod status;
mod store;
mod table;
mod watch;

pub use encoding::Body;
pub use object::Object;
pub use request::{Sender, Verb};
pub use server::ApiServer;
pub use status::Status;
pub use store::{Commit, Snapshot};
