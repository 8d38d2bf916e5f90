//! A kind that a worker cannot list or watch, and what that says about the worker.

use std::collections::BTreeSet;

use crate::Hindrance;

/// Why a kind's requests do not succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Obstacle {
    /// The server asks for patience, or has not answered yet.
    Slow,
    /// The server, or the way to it, is broken.
    Failed,
    /// The request is turned down, as for lack of a permission.
    Refused,
}

impl Obstacle {
    /// Its name in metrics and in the admin commands.
    pub fn name(self) -> &'static str {
        match self {
            Self::Slow => "slow",
            Self::Failed => "failed",
            Self::Refused => "refused",
        }
    }
}

/// A kind that a worker cannot list or watch.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FailingKind {
    /// As `RESOURCE` or `RESOURCE.GROUP`.
    pub resource: String,
    /// The sort of trouble.
    pub obstacle: Obstacle,
    /// The last error.
    pub cause: String,
    /// The controllers that cannot begin without it. Any others go on from what is cached.
    pub waiting: BTreeSet<String>,
}

impl FailingKind {
    /// How many kinds a worker reports. When a whole server fails, more would only repeat the cause.
    pub const MOST: usize = 64;

    /// Whether some controller waits for it.
    pub fn blocks(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// A refusal is probably meant for the fleet alone. Anything else probably meets stock too, so to give stock a try is
    /// worth a pause of all controllers only if few can run anyway.
    pub fn hindrance(&self) -> Option<Hindrance> {
        match self.obstacle {
            _ if !self.blocks() => None,
            Obstacle::Refused => Some(Hindrance::Grave),
            _ if self.resource != "pods" => None,
            Obstacle::Failed => Some(Hindrance::Grave),
            Obstacle::Slow => Some(Hindrance::Slight),
        }
    }
}
