//! The condition that newer kinds share.

use jiff::Timestamp;
use serde::Serialize;

use crate::{Text, Truth, api_struct};

/// Stock's `metav1.Condition`. It can be written back without loss.
#[api_struct(derive(Clone, Debug, PartialEq, Eq, Serialize))]
pub struct StandardCondition {
    #[serde(rename = "type")]
    pub name: Text,
    pub status: Truth,
    pub observed_generation: i64,
    pub last_transition_time: Option<Timestamp>,
    pub reason: Text,
    pub message: String,
}
