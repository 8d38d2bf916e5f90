//! Election, membership, plan storage and the admin service.
