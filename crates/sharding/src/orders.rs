//! What an administrator has told the fleet to do. Orders are stored beside the plan, and workers read them there, so
//! they work with every coordinator dead.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// The standing orders of a fleet.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Orders {
    /// Grows with each change, so that processes can say which orders they follow.
    pub serial: u64,
    /// What to do about the manager Lease, if anything was said.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lease: Option<LeaseOrder>,
    /// The controllers that must not act, or [`Orders::ALL`].
    pub paused: BTreeSet<String>,
    #[serde(flatten)]
    unknown: BTreeMap<String, serde_json::Value>,
}

/// The last of `takeover` and `handback`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum LeaseOrder {
    /// Take the Lease, even from a live holder. The number tells this order from earlier ones.
    Takeover(u64),
    /// Stop acting, and leave the Lease to others.
    Handback,
}

impl Orders {
    /// Stands for every controller.
    pub const ALL: &str = "*";

    /// Whether workers must leave the cluster to another manager.
    pub fn hand_back(&self) -> bool {
        self.lease == Some(LeaseOrder::Handback)
    }

    /// Whether no write at all may be sent.
    pub fn stop_everything(&self) -> bool {
        self.hand_back() || self.paused.contains(Self::ALL)
    }
}

#[test]
fn the_stored_form_is_pinned_and_keeps_what_it_does_not_know() {
    for text in [
        r#"{"serial":3,"lease":{"takeover":2},"paused":["job"],"later":1}"#,
        r#"{"serial":4,"lease":"handback","paused":[]}"#,
    ] {
        assert_eq!(serde_json::to_string(&serde_json::from_str::<Orders>(text).unwrap()).unwrap(), text);
    }
}
