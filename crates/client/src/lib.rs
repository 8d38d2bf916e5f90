//! The client of the API server. It sends each request once: what to retry is for the caller to decide.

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
