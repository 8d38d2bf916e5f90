//! The gRPC types of a shoal fleet.
