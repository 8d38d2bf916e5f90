//! The condition that newer kinds share.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Text, Truth};

/// Stock's `metav1.Condition`. It can be written back without loss.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StandardCondition {
    #[serde(rename = "type")]
    pub name: Text,
    pub status: Truth,
    pub observed_generation: i64,
    #[serde(with = "crate::time")]
    pub last_transition_time: Option<Timestamp>,
    pub reason: Text,
    pub message: String,
}
