//! What a process tells of itself: metrics, probes and traces.

pub mod metrics;
pub mod ops;
pub mod traces;

use std::{error::Error, io};

pub use ops::Health;

/// The innermost cause of `error`, which is the one that says what to do.
pub fn root_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    // An `io::Error` leaves the error that it wraps out of its chain of sources.
    let wrapped = error.downcast_ref::<io::Error>().and_then(io::Error::get_ref).map(|inner| inner as &dyn Error);
    wrapped.or_else(|| error.source()).map_or(error, root_cause)
}
