//! The kinds that come as JSON, each with only the fields that controllers read. One type is one watch.

mod namespace;

pub(crate) use namespace::Namespace;
