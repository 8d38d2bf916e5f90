//! Turns granted shards into running controllers.
