use super::*;
use crate::{Role, Slot};

fn names(count: usize) -> Vec<String> {
    (0..count).map(|n| format!("worker-{n}")).collect()
}

fn replan(names: &[String], before: &[ShardSet]) -> Vec<ShardSet> {
    let candidates = names.iter().enumerate().map(|(n, name)| Candidate {
        name,
        offers: Shard::all().collect(),
        has: before.get(n).copied().unwrap_or_default(),
        weight: 1,
    });
    let after = assign(&candidates.collect::<Vec<_>>(), &Loads::default());
    let loads: Vec<usize> = after.iter().map(ShardSet::len).collect();
    assert_eq!(loads.iter().sum::<usize>(), Shard::COUNT);
    assert_eq!(after.iter().fold(ShardSet::EMPTY, |all, one| all | *one).len(), Shard::COUNT);
    assert!(loads.iter().max().unwrap() - loads.iter().min().unwrap() <= 1, "{loads:?}");
    after
}

#[test]
fn a_joiner_takes_its_share_and_nothing_else_moves() {
    let mut before = replan(&names(1), &[]);
    for count in 2..=24 {
        let after = replan(&names(count), &before);
        assert!(before.iter().zip(&after).all(|(had, has)| (*has - *had).is_empty()), "at {count}");
        assert_eq!(replan(&names(count), &after), after);
        before = after;
    }
}

#[test]
fn only_a_leavers_shards_move() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut names = names(24);
    let mut before = replan(&names, &[]);
    while names.len() > 1 {
        let leaver = random.usize(..names.len());
        names.remove(leaver);
        before.remove(leaver);
        let after = replan(&names, &before);
        assert!(before.iter().zip(&after).all(|(had, has)| (*had - *has).is_empty()), "at {}", names.len());
        before = after;
    }
}

#[test]
fn more_workers_than_shards_get_one_or_none() {
    assert!(replan(&names(Shard::COUNT + 2), &[]).iter().all(|shards| shards.len() <= 1));
}

#[test]
fn a_role_goes_only_to_a_worker_that_offers_it() {
    let slots = ShardSet::all_slots();
    let plain = Candidate { name: "plain", offers: slots, has: Shard::all().collect(), weight: 1 };
    let offers = slots | [Role::NodeLifecycle].into_iter().collect();
    let assigned =
        assign(&[plain, Candidate { name: "able", offers, has: ShardSet::EMPTY, weight: 1 }], &Loads::default());
    assert_eq!(assigned[0].roles().count(), 0);
    assert_eq!(assigned[1].roles().collect::<Vec<_>>(), [Role::NodeLifecycle]);
    assert_eq!(assign(&[], &Loads::default()), []);
}

#[test]
fn the_ring_is_the_same_on_every_platform() {
    let assigned = replan(&names(3), &[]);
    let owners = (0..12).map(|slot| assigned.iter().position(|shards| shards.contains(Slot(slot))).unwrap());
    assert_eq!(owners.collect::<Vec<_>>(), [2, 0, 2, 0, 2, 1, 0, 0, 0, 2, 2, 1]);
}

/// 200 namespaces whose sizes fall off as a power of their rank.
fn uneven(seed: u64) -> Loads {
    let mut random = fastrand::Rng::with_seed(seed);
    let (mut objects, skew) = ([0; Slot::COUNT], 0.5 + random.f64() * 0.7);
    (1..=200).for_each(|rank| objects[random.usize(..Slot::COUNT)] += (3000.0 / f64::from(rank).powf(skew)) as u64);
    let mut loads = Loads::default();
    Slot::all().zip(objects).for_each(|(slot, objects)| loads.record(slot.into(), objects, 0));
    loads
}

type Plan = fn(&[Candidate], &Loads) -> Vec<ShardSet>;

fn run(plan: Plan, count: usize, before: &[ShardSet], loads: &Loads) -> Vec<ShardSet> {
    let (names, has) = (names(count), |n: usize| before.get(n).copied().unwrap_or_default());
    let candidates =
        names.iter().enumerate().map(|(n, name)| Candidate { name, offers: ShardSet::ALL, has: has(n), weight: 1 });
    let after = plan(&candidates.collect::<Vec<_>>(), loads);
    assert_eq!(after.iter().map(ShardSet::len).sum::<usize>(), Shard::COUNT);
    after
}

fn ratio(shards: ShardSet, count: usize, loads: &Loads) -> f64 {
    loads.total(shards) as f64 * count as f64 / loads.total(ShardSet::ALL) as f64
}

#[test]
fn relief_leaves_each_worker_within_the_bound_or_with_a_single_slot() {
    for seed in 0..40 {
        let loads = uneven(seed);
        let after = run(relieve, 8, &replan(&names(8), &[]), &loads);
        assert!(after.iter().all(|shards| ratio(*shards, 8, &loads) <= OVERLOADED || shards.len() == 1), "seed {seed}");
        assert_eq!(
            [relieve as Plan, assign].map(|plan| run(plan, 8, &after, &loads) == after),
            [true; 2],
            "seed {seed}"
        );
    }
}

#[test]
fn a_newcomer_takes_its_share_of_the_load_and_gives_back_just_that() {
    for (seed, count) in (0..20).flat_map(|seed| [(seed, 4), (seed, 8)]) {
        let loads = uneven(seed);
        let before = run(relieve, count, &replan(&names(count), &[]), &loads);
        let grown = run(assign, count + 1, &before, &loads);
        let share = ratio(grown[count], count + 1, &loads);
        // A slot that is more than a share leaves less than that for each of the rest.
        let has_giant = Shard::all().any(|shard| ratio([shard].into_iter().collect(), count + 1, &loads) > OVERLOADED);
        assert!(has_giant || (0.85..=OVERLOADED).contains(&share), "seed {seed}, {count} workers: {share}");
        assert!(before.iter().zip(&grown).all(|(had, has)| (*has - *had).is_empty()));
        let shrunk = run(assign, count, &grown[..count], &loads);
        assert!(grown.iter().zip(&shrunk).all(|(had, has)| (*had - *has).is_empty()));
    }
}

#[test]
fn shares_follow_weights() {
    let (loads, names) = (uneven(1), names(3));
    let candidate = |(name, weight)| Candidate { name, offers: ShardSet::ALL, has: ShardSet::EMPTY, weight };
    let candidates: Vec<_> = names.iter().map(String::as_str).zip([1, 1, 2]).map(candidate).collect();
    let share = ratio(assign(&candidates, &loads)[2], 2, &loads);
    assert!((0.9..=1.1).contains(&share), "{share}");
}
