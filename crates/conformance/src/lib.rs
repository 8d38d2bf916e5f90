//! What the proofs that cut across controllers share: they play a user's [`Step`]s in a namespace, wait for it to
//! settle, and compare [`Portrait`]s of what came of it.

#![allow(clippy::disallowed_methods, clippy::disallowed_types, reason = "it works with real processes, in real time")]

mod action;
mod mirror;
mod portrait;
mod rig;
mod space;
mod unrest;
mod view;
pub mod workloads;

pub use action::{Action, Deed, Step};
pub use portrait::Portrait;
pub use rig::{Rig, all_of, is_chosen, setting};
pub use space::Space;
pub use view::{SLOT_LABEL, View};
