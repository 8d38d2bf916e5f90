//! Gives newcomers their share, from the heaviest workers and in the order of the ring.

use super::{TOLERATED, draft::Draft, has_slot};
use crate::Shard;

/// The percentage of its fair share that is enough for a newcomer, and that a donor should be left with.
const ENOUGH: u64 = 90;

#[derive(Clone, Copy, PartialEq)]
enum Preference {
    /// Takes a little from everybody, so that nobody is left overloaded, and only its share of the empty shards.
    Choosy,
    /// Takes what there is, when being choosy has not brought enough.
    Hungry,
}

/// Every move leaves the newcomer lighter than the donor was, so this ends, and giants stay where they are.
pub(super) fn welcome(draft: &mut Draft, newcomers: &[usize]) {
    loop {
        let heaviest_first = draft.heaviest_first();
        let next = [Preference::Choosy, Preference::Hungry].into_iter().find_map(|preference| {
            let lightest_first = heaviest_first.iter().rev().copied();
            let mut takers = lightest_first.filter(|&to| newcomers.contains(&to) && wants_more(draft, to, preference));
            takers.find_map(|to| {
                let mut heavier = heaviest_first.iter().copied().take_while(|&from| from != to);
                heavier.find_map(|from| Some((pick(draft, from, to, preference)?, from, to)))
            })
        });
        let Some((shard, from, to)) = next else { return };
        draft.transfer(shard, from, to);
    }
}

fn wants_more(draft: &Draft, worker: usize, preference: Preference) -> bool {
    let percent = if preference == Preference::Choosy { 100 } else { ENOUGH };
    !has_slot(draft.shards(worker)) || !draft.exceeds(worker, percent)
}

fn pick(draft: &Draft, from: usize, to: usize, preference: Preference) -> Option<Shard> {
    let donor_level = draft.level(from, draft.load(from));
    // With many workers and no load, a share is a few shards, and rounding it down would leave the newcomer short.
    let limit = draft.share(to, TOLERATED).max(draft.share(to, 100) + 1);
    let possible = |shard: Shard| {
        draft.offers(to, shard)
            && (matches!(shard, Shard::Slot(_)) || has_slot(draft.shards(to)))
            && draft.load(to) + draft.size(shard) <= limit
            && draft.level_with(to, shard) < donor_level
    };
    let tasty = |shard: Shard| {
        draft.load(from) - draft.size(shard) >= draft.share(from, ENOUGH)
            && (!draft.is_empty(shard) || draft.lacks_empty(to) >= 0)
    };
    let choices =
        draft.spare(from).iter().filter(|&shard| possible(shard) && (preference == Preference::Hungry || tasty(shard)));
    choices.min_by_key(|&shard| draft.ring.rank(shard, to))
}
