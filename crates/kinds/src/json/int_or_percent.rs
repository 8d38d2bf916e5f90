//! An amount that is either a number or a share of some total, such as `maxUnavailable`.

use std::num::IntErrorKind;

use serde::Deserialize;

use crate::Text;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Spelling")]
pub enum IntOrPercent {
    Int(u32),
    Percent(u64),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Spelling {
    Number(u32),
    Text(Text),
}

impl IntOrPercent {
    /// The amount out of `total`, rounded up.
    pub fn ceil(self, total: usize) -> usize {
        self.of(total, u64::div_ceil)
    }

    /// The amount out of `total`, rounded down.
    pub fn floor(self, total: usize) -> usize {
        self.of(total, u64::div_euclid)
    }

    fn of(self, total: usize, divide: fn(u64, u64) -> u64) -> usize {
        let amount = match self {
            Self::Int(amount) => amount.into(),
            Self::Percent(percent) => divide(percent.saturating_mul(total as u64), 100),
        };
        amount.try_into().unwrap_or(usize::MAX)
    }
}

impl Default for IntOrPercent {
    fn default() -> Self {
        Self::Int(0)
    }
}

impl TryFrom<Spelling> for IntOrPercent {
    type Error = String;

    fn try_from(spelling: Spelling) -> Result<Self, String> {
        match spelling {
            Spelling::Number(amount) => Ok(Self::Int(amount)),
            Spelling::Text(text) => match text.strip_suffix('%').map(str::parse::<u64>) {
                Some(Ok(percent)) => Ok(Self::Percent(percent)),
                // The server sets no limit to a surge.
                Some(Err(error)) if *error.kind() == IntErrorKind::PosOverflow => Ok(Self::Percent(u64::MAX)),
                _ => Err(format!("{text:?} is neither a number nor a percentage such as \"25%\"")),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_is_rounded_up() {
        let amount = |json| serde_json::from_str::<IntOrPercent>(json).ok().map(|amount| amount.ceil(10));
        assert_eq!(["3", r#""21%""#, r#""0%""#, r#""3""#].map(amount), [Some(3), Some(3), Some(0), None]);
    }
}
