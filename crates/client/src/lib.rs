//! The client of the API server. It sends each request once: what to retry is for the caller to decide.
//!
//! Workers use this, and their own caches, instead of three parts of `kube`:
//!
//! | Part | Why not |
//! | --- | --- |
//! | `watcher` | It cannot start from a given resourceVersion, and hides bookmarks. A change of filter would cost a full list. It reads only JSON. |
//! | `Store` | It has no indexes, cannot take in the reply to a write, and holds two copies of everything during a list. |
//! | Connections and retries | They are HTTP/1.1 only, so each watch would need a connection. A retried create could make a second pod, or outlive the shard's owner. |

mod client;
mod config;
mod discovery;
mod error;
mod login;
mod metrics;
mod pool;
mod preflight;
mod redial;
mod reply;
mod request;
mod waits;

pub use client::Client;
pub use config::{ClientOptions, ConnectError};
pub use discovery::{ApiResource, Catalog, Discovery};
pub use error::{ApiError, Status};
pub use metrics::RequestMetrics;
pub use preflight::{Permission, PreflightError};
pub use reply::Reply;
pub use request::{JSON, Request};
pub use waits::{ExternalWait, Waits};
