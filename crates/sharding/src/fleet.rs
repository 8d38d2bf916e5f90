//! A fleet's name, and the names that derive from it.
//!
//! All of them are stored in the cluster, so none may change between releases.

use std::{str::FromStr, sync::Arc};

const DEFAULT: &str = "shoal";
const DOMAIN: &str = "shoal.dev";

/// Leaves room for the longest suffix within the 63 characters of a DNS label.
const MAX_LENGTH: usize = 40;

/// Is part of the message with which the fence refuses a write.
pub const FENCE_REFUSAL: &str = "shoal's fence admits only";

/// The name of a fleet. Fleets with different names share nothing, even in one namespace.
#[derive(Clone, Debug, PartialEq, Eq, Hash, derive_more::Display)]
pub struct FleetName(Arc<str>);

/// The text cannot name a fleet.
#[derive(Debug, thiserror::Error)]
#[error("a fleet's name is 1 to {MAX_LENGTH} lower-case letters, digits and inner hyphens, which {0:?} is not")]
pub struct InvalidFleetName(String);

impl FleetName {
    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The name of one of the fleet's own objects: `shoal-coordinator` for `coordinator`.
    pub fn object_name(&self, part: &str) -> String {
        format!("{self}-{part}")
    }

    /// The label that records an object's slot.
    pub fn slot_label(&self) -> String {
        self.key("slot")
    }

    /// The impersonation extra that carries a worker's epoch.
    pub fn epoch_key(&self) -> String {
        self.key("epoch")
    }

    fn key(&self, name: &str) -> String {
        match self.as_str() {
            DEFAULT => format!("{DOMAIN}/{name}"),
            fleet => format!("{fleet}.{DOMAIN}/{name}"),
        }
    }
}

/// Whether `key` is the slot label of any fleet.
pub fn is_slot_label(key: &str) -> bool {
    key.strip_suffix("/slot")
        .and_then(|prefix| prefix.strip_suffix(DOMAIN))
        .is_some_and(|fleet| fleet.is_empty() || fleet.ends_with('.'))
}

impl Default for FleetName {
    fn default() -> Self {
        Self(DEFAULT.into())
    }
}

impl FromStr for FleetName {
    type Err = InvalidFleetName;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let valid = (1..=MAX_LENGTH).contains(&name.len())
            && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
            && name.trim_matches('-') == name;
        if valid { Ok(Self(name.into())) } else { Err(InvalidFleetName(name.to_owned())) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn derived_names_are_pinned() {
        let (default, other) = (FleetName::default(), "db".parse::<FleetName>().unwrap());
        assert_eq!(default.slot_label(), "shoal.dev/slot");
        assert_eq!(default.epoch_key(), "shoal.dev/epoch");
        assert_eq!(default.object_name("coordinator"), "shoal-coordinator");
        assert_eq!(other.slot_label(), "db.shoal.dev/slot");
        assert_eq!(other.object_name("plan"), "db-plan");
    }

    #[test]
    fn slot_labels_of_every_fleet_are_recognised() {
        assert!(is_slot_label("shoal.dev/slot") && is_slot_label("db.shoal.dev/slot"));
        assert!(!is_slot_label("notshoal.dev/slot") && !is_slot_label("shoal.dev/epoch") && !is_slot_label("slot"));
    }

    #[test]
    fn names_that_cannot_prefix_a_label_are_refused() {
        for name in ["", "Shoal", "-a", "a-", "a.b", "a b", &"a".repeat(41)] {
            assert!(name.parse::<FleetName>().is_err(), "{name:?}");
        }
    }
}
