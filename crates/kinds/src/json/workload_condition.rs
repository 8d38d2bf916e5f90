//! The status condition of any workload.

use jiff::Timestamp;
use serde::Serialize;

use crate::{Text, Truth, api_struct};

/// It has the fields of every workload kind's condition, so other people's conditions are written back whole.
#[api_struct(derive(Clone, Debug, PartialEq, Eq, Serialize), omit_none)]
pub struct WorkloadCondition {
    #[serde(rename = "type")]
    pub name: Text,
    pub status: Truth,
    #[serde(skip_serializing_if = "Text::is_empty")]
    pub reason: Text,
    #[serde(skip_serializing_if = "Text::is_empty")]
    pub message: Text,
    pub last_transition_time: Option<Timestamp>,
    /// Only a Deployment's has this.
    pub last_update_time: Option<Timestamp>,
    /// Only a Job's has this.
    pub last_probe_time: Option<Timestamp>,
}

impl WorkloadCondition {
    /// A condition that begins `now`, in the whole seconds that the server stores.
    pub fn new(name: &str, status: Truth, reason: &str, message: impl Into<Text>, now: Timestamp) -> Self {
        Self {
            name: name.into(),
            status,
            reason: reason.into(),
            message: message.into(),
            last_transition_time: Timestamp::from_second(now.as_second()).ok(),
            ..Self::default()
        }
    }

    /// The condition of this type.
    pub fn find<'a>(conditions: &'a [Self], name: &str) -> Option<&'a Self> {
        conditions.iter().find(|condition| condition.name == name)
    }
}
