//! Controllers that look after Nodes.

pub(crate) mod node_lifecycle;
