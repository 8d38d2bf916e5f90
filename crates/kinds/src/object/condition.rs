//! The conditions of the slim kinds.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Text;

/// A condition's `status`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Truth {
    /// The condition holds.
    True,
    /// The condition does not hold.
    False,
    /// Nobody can tell, or the status is none of the three.
    #[default]
    #[serde(other)]
    Unknown,
}

impl From<bool> for Truth {
    fn from(holds: bool) -> Self {
        if holds { Self::True } else { Self::False }
    }
}

/// A condition of a Pod or a Node, without its message and probe time.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Condition {
    /// The condition's `type`.
    pub name: Text,
    /// Whether it holds.
    pub status: Truth,
    /// Why, in one word.
    pub reason: Text,
    /// When the status last changed.
    pub since: Option<Timestamp>,
}
