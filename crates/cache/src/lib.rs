//! The worker's core: what it owns, and what it caches. Nothing here does I/O or reads a clock.
//!
//! [`Ownership`] follows the fleet's orders, and gives the caches an [`Assignment`]. Each kind has a [`Reflector`], which
//! turns that into lists and watches. It keeps the answers in a [`Store`], with one partition for each namespace.

mod change;
mod ownership;
mod partition;
mod reflector;
mod share;
mod source;
mod step;
mod store;

pub use change::Change;
pub use ownership::{Assignment, Order, Ownership, Territory, Versions};
pub use partition::{Completeness, Stored};
pub use reflector::{MOST_NAMESPACES, Reflector};
pub use share::{FeedId, Share, slot_list};
pub use source::{Coverage, Source};
pub use step::{Effect, End, Failure, Input, Observation, Outcome, Progress, Purpose, Request, Scope, Ticket};
pub use store::Store;
