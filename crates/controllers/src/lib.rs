//! The built-in Kubernetes controllers. Stock of the same version is the specification of what each one does.
//!
//! There is a folder for each area and a module for each controller. `registry/table.rs` has a row for each.

mod api;
mod cloud;
mod identity;
mod lifecycle;
mod network;
mod nodes;
mod pods;
mod policy;
mod registry;
mod requests;
pub mod settings;
mod startup;
mod storage;
mod workloads;

pub use registry::{CONTROLLERS, ControllerDescriptor, chosen_without_a_cloud, select};
pub use settings::Settings;

/// Compiles the guide's example of a controller.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/contributing.md")]
struct Guide;
