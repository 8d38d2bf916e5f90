//! Runs the reconcile function of a [`kube::runtime::Controller`] on a sharded fleet.
//!
//! Each process is a worker. It is sent, keeps and reconciles only the objects of its own namespaces, which a
//! `shoal coordinator` of the same `--fleet` deals out.
//!
//! ```no_run
//! use std::sync::Arc;
//!
//! use clap::Parser;
//! use k8s_openapi::api::{apps::v1::Deployment, core::v1::ConfigMap};
//! use kube::runtime::controller::Action;
//! use shoal_operator::{Controller, Fleet, Options};
//!
//! async fn reconcile(object: Arc<ConfigMap>, client: Arc<kube::Client>) -> Result<Action, kube::Error> {
//!     Ok(Action::await_change())
//! }
//!
//! fn error_policy(_: Arc<ConfigMap>, _: &kube::Error, _: Arc<kube::Client>) -> Action {
//!     Action::requeue(std::time::Duration::from_secs(5))
//! }
//!
//! # async fn example() -> Result<(), shoal_operator::Error> {
//! let fleet = Fleet::connect(Options::parse()).await?;
//! let context = Arc::new(fleet.client());
//! let controller = Controller::<ConfigMap>::new().owns::<Deployment>();
//! fleet.with(controller, reconcile, error_policy, context).run().await
//! # }
//! ```

mod client;
mod controller;
mod fleet;
mod objects;
mod options;
mod reconciler;

pub use controller::Controller;
pub use fleet::{Error, Fleet};
pub use objects::Watchable;
pub use options::Options;
