//! Which faults strike when, and which of them together.

use std::fmt;
use std::time::Duration;

use fastrand::Rng;

use super::faults::Fault;

/// In milliseconds: the second of two faults begins while the fleet is still dealing with the first.
const LATEST_START: u64 = 2000;

/// What strikes between two recoveries of the fleet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Round {
    pub first: Fault,
    /// Another fault, and how much later it begins.
    pub second: Option<(Fault, Duration)>,
}

impl fmt::Display for Round {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.first)?;
        self.second.iter().try_for_each(|(second, delay)| write!(f, " and, {delay:?} later, {second}"))
    }
}

/// Every kind first once, in a random order, and then again in another. `overlap` percent of the rounds get a second
/// fault, if any can strike with the first.
pub fn rounds(kinds: &[Fault], overlap: u8, mut random: Rng) -> impl Iterator<Item = Round> {
    let passes = std::iter::repeat_with(move || {
        let mut order = kinds.to_vec();
        random.shuffle(&mut order);
        Vec::from_iter(order.into_iter().map(|first| {
            let mut partners = Vec::new();
            if random.u8(..100) < overlap {
                partners.extend(kinds.iter().copied().filter(|second| first.can_overlap(*second)));
            }
            let delay = Duration::from_millis(random.u64(..LATEST_START));
            Round { first, second: random.choice(partners).map(|second| (second, delay)) }
        }))
    });
    passes.flatten()
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use super::*;

    fn first_rounds(count: usize, overlap: u8, seed: u64) -> Vec<Round> {
        rounds(Fault::value_variants(), overlap, Rng::with_seed(seed)).take(count).collect()
    }

    #[test]
    fn a_seed_fixes_an_order_that_repeats_no_fault_before_all_have_struck() {
        let kinds = Fault::value_variants();
        let two_passes = |seed| first_rounds(2 * kinds.len(), 50, seed);
        assert_eq!(two_passes(1), two_passes(1));
        assert_ne!(two_passes(1), two_passes(2));
        let has_every_kind = |pass: &[Round]| kinds.iter().all(|kind| pass.iter().any(|round| round.first == *kind));
        assert!(two_passes(1).chunks(kinds.len()).all(has_every_kind));
    }

    #[test]
    fn the_chosen_share_of_rounds_has_two_faults_that_can_overlap() {
        let pairs = |overlap| {
            let rounds = first_rounds(1000, overlap, 1).into_iter();
            Vec::from_iter(rounds.filter_map(|round| Some((round.first, round.second?.0))))
        };
        let (half, all) = (pairs(50), pairs(100));
        assert_eq!(pairs(0), []);
        assert!(all.len() > 800 && half.len().abs_diff(all.len() / 2) < 60, "{} and {}", half.len(), all.len());
        assert!(all.iter().all(|(first, second)| second.can_overlap(*first)));
    }

    #[test]
    fn two_faults_never_want_the_same_process_or_object() {
        assert!(Fault::Freeze.can_overlap(Fault::Kill) && Fault::Freeze.can_overlap(Fault::KillLeader));
        assert!(Fault::RollingRestart.can_overlap(Fault::Storm500));
        for (first, second) in [
            (Fault::RollingRestart, Fault::Kill),
            (Fault::HostDies, Fault::KillLeader),
            (Fault::ApiRestart, Fault::Unlistable),
            (Fault::SecretsUnreadable, Fault::CertificatesRotated),
            (Fault::Restore, Fault::Storm429),
        ] {
            assert!(!first.can_overlap(second), "{first} and {second}");
        }
    }
}
