//! A minor version of Kubernetes.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A minor version of Kubernetes, such as 1.36.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, derive_more::Display)]
#[serde(into = "String", try_from = "String")]
#[display("{major}.{minor}")]
pub struct KubeVersion {
    major: u16,
    minor: u16,
}

/// Text that is no [`KubeVersion`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is no version of the form MAJOR.MINOR")]
pub struct InvalidVersion(String);

impl KubeVersion {
    /// The oldest that shoal can behave as.
    pub const OLDEST: Self = Self::v1(34);
    /// The newest that shoal has been compared with. Beyond it, shoal goes only when it is told to.
    pub const NEWEST_TESTED: Self = Self::v1(36);
    /// The newest that shoal can behave as.
    pub const NEWEST: Self = Self::v1(37);

    /// 1.`minor`.
    pub const fn v1(minor: u16) -> Self {
        Self { major: 1, minor }
    }

    /// What an API server behaves as, by its reply to `/version`: the version that it emulates, or else its own.
    pub fn of_server(reply: &serde_json::Value) -> Option<Self> {
        // Some vendors end the minor version with a plus.
        let number = |field: &str| reply[field].as_str()?.trim_end_matches('+').parse().ok();
        let version = |major, minor| Some(Self { major: number(major)?, minor: number(minor)? });
        version("emulationMajor", "emulationMinor").or_else(|| version("major", "minor"))
    }

    /// Those that shoal can behave as, oldest first.
    pub fn supported() -> impl Iterator<Item = Self> {
        (Self::OLDEST.minor..=Self::NEWEST.minor).map(Self::v1)
    }

    /// What shoal behaves as by default, beside API servers of this version.
    #[must_use]
    pub fn followed(self) -> Self {
        self.clamp(Self::OLDEST, Self::NEWEST_TESTED)
    }

    pub(crate) fn previous(self) -> Self {
        Self { minor: self.minor.saturating_sub(1), ..self }
    }

    /// Whether upstream's skew policy lets a manager of this version work with API servers of that one.
    pub fn suits(self, servers: Self) -> bool {
        self.major == servers.major && matches!(servers.minor.checked_sub(self.minor), Some(0 | 1))
    }
}

impl FromStr for KubeVersion {
    type Err = InvalidVersion;

    fn from_str(text: &str) -> Result<Self, InvalidVersion> {
        let parse =
            |(major, minor): (&str, &str)| Some(Self { major: major.parse().ok()?, minor: minor.parse().ok()? });
        text.split_once('.').and_then(parse).ok_or_else(|| InvalidVersion(text.to_owned()))
    }
}

impl TryFrom<String> for KubeVersion {
    type Error = InvalidVersion;

    fn try_from(text: String) -> Result<Self, InvalidVersion> {
        text.parse()
    }
}

impl From<KubeVersion> for String {
    fn from(version: KubeVersion) -> Self {
        version.to_string()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_server_is_taken_for_the_version_that_it_emulates() {
        let replies = [
            json!({"major": "1", "minor": "36", "emulationMajor": "1", "emulationMinor": "35"}),
            json!({"major": "1", "minor": "35+", "emulationMajor": "", "emulationMinor": ""}),
            json!({"major": "1", "minor": "35"}),
        ];
        assert!(replies.iter().all(|reply| KubeVersion::of_server(reply) == Some(KubeVersion::v1(35))));
        assert_eq!(KubeVersion::of_server(&json!({"major": 1, "minor": "x"})), None);
    }

    #[test]
    fn versions_are_read_and_ordered_as_numbers() {
        assert!("1.100".parse::<KubeVersion>().unwrap() > "1.36".parse().unwrap());
        assert!(["", "1", "1.", "1.36.2", "1.x", "1.70000"].iter().all(|text| text.parse::<KubeVersion>().is_err()));
    }

    #[test]
    fn a_manager_may_trail_its_servers_by_one_version() {
        assert_eq!(
            [34, 35, 36, 37].map(|it| KubeVersion::v1(35).suits(KubeVersion::v1(it))),
            [false, true, true, false]
        );
    }

    #[test]
    fn an_untested_version_is_not_followed() {
        assert_eq!([33, 35, 37].map(|it| KubeVersion::v1(it).followed()), [34, 35, 36].map(KubeVersion::v1));
    }
}
