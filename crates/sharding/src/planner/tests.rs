use shoal_seams::Rng;

use super::*;
use crate::{Role, Slot};

const SEEDS: u64 = 40;

/// Workers that hold what the planner last gave them. Every call checks what must always be true.
#[derive(Clone, Default)]
struct Fleet {
    workers: Vec<Worker>,
    joined: usize,
    loads: Loads,
}

#[derive(Clone)]
struct Worker {
    name: String,
    offers: ShardSet,
    has: ShardSet,
    weight: u32,
}

impl Fleet {
    /// Shards are placed before any load is known, as in a cluster that grows under its fleet.
    fn of(count: usize) -> Self {
        Self::weighing(&vec![1; count])
    }

    fn weighing(weights: &[u32]) -> Self {
        let mut fleet = Self::default();
        weights.iter().for_each(|&weight| fleet.join(weight, ShardSet::ALL));
        fleet.assign();
        fleet
    }

    fn join(&mut self, weight: u32, offers: ShardSet) {
        self.workers.push(Worker { name: format!("worker-{}", self.joined), offers, has: ShardSet::EMPTY, weight });
        self.joined += 1;
    }

    fn fill(&mut self, shard: Shard, objects: u64) {
        self.loads.record(shard, self.loads.of(shard) - 1 + objects, 0);
    }

    /// Adds 200 namespaces whose sizes fall off with their rank, by an exponent from 0.6 to 1.
    fn with_namespaces(mut self, seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let exponent = 0.6 + 0.4 * random.f64();
        for rank in 1..=200 {
            let home = Slot::home(&format!("team-{}", random.u32(..)));
            self.fill(home.into(), (2000.0 / f64::from(rank).powf(exponent)) as u64);
        }
        self
    }

    fn candidates(&self) -> Vec<Candidate<'_>> {
        let workers = self.workers.iter();
        workers.map(|it| Candidate { name: &it.name, offers: it.offers, has: it.has, weight: it.weight }).collect()
    }

    /// Returns the shards that each worker gained.
    fn apply(&mut self, planner: fn(&[Candidate], &Loads) -> Vec<ShardSet>) -> Vec<ShardSet> {
        let after = planner(&self.candidates(), &self.loads);
        let offered = self.workers.iter().fold(ShardSet::EMPTY, |all, it| all | it.offers);
        assert_eq!(after.iter().fold(ShardSet::EMPTY, |all, one| all | *one), offered);
        assert_eq!(after.iter().map(ShardSet::len).sum::<usize>(), offered.len());
        let workers = self.workers.iter_mut().zip(&after);
        let gained = workers.map(|(it, &has)| has - std::mem::replace(&mut it.has, has)).collect();
        assert!(self.workers.iter().all(|it| (it.has - it.offers).is_empty()));
        assert_eq!(planner(&self.candidates(), &self.loads), after, "a second call moves nothing");
        gained
    }

    fn assign(&mut self) -> Vec<ShardSet> {
        self.apply(assign)
    }

    /// Returns how many shards moved.
    fn relieve(&mut self) -> usize {
        let moved = self.apply(relieve).iter().map(ShardSet::len).sum();
        assert!(!self.is_lopsided());
        moved
    }

    fn is_lopsided(&self) -> bool {
        is_lopsided(&self.candidates(), &self.loads)
    }

    /// A worker's load over its fair share.
    fn ratio(&self, worker: usize) -> f64 {
        let weights: f64 = self.workers.iter().map(|it| f64::from(it.weight)).sum();
        let Worker { has, weight, .. } = self.workers[worker];
        self.loads.total(has) as f64 / self.loads.total(ShardSet::ALL) as f64 * weights / f64::from(weight)
    }

    #[track_caller]
    fn assert_bounded(&self, bound: f64, seed: u64) {
        for (n, worker) in self.workers.iter().enumerate() {
            assert!(self.ratio(n) <= bound || worker.has.len() == 1, "seed {seed}: {} {:?}", self.ratio(n), worker.has);
        }
    }

    fn counts(&self) -> Vec<usize> {
        self.workers.iter().map(|it| it.has.len()).collect()
    }

    #[track_caller]
    fn assert_even(&self) {
        let counts = self.counts();
        assert!(counts.iter().max().unwrap() - counts.iter().min().unwrap() <= 1, "{counts:?}");
    }

    fn empty_shards(&self, worker: usize) -> usize {
        self.workers[worker].has.iter().filter(|&shard| self.loads.of(shard) == 1).count()
    }

    /// Adds a worker, and checks that nobody else gains.
    fn grow(&mut self, weight: u32) -> usize {
        self.join(weight, ShardSet::ALL);
        let newcomer = self.workers.len() - 1;
        assert!(self.assign()[..newcomer].iter().all(ShardSet::is_empty));
        newcomer
    }

    /// Removes a worker, and checks that only its shards move.
    fn shrink(&mut self, leaver: usize) {
        let left = self.workers.remove(leaver).has;
        assert_eq!(self.assign().into_iter().fold(ShardSet::EMPTY, |all, one| all | one), left);
    }
}

#[test]
fn with_no_load_counts_stay_even_as_workers_come_and_go() {
    let (mut fleet, mut random) = (Fleet::of(1), Rng::with_seed(1));
    for _ in 1..24 {
        fleet.grow(1);
        fleet.assert_even();
    }
    while fleet.workers.len() > 1 {
        fleet.shrink(random.usize(..fleet.workers.len()));
        fleet.assert_even();
        assert_eq!(fleet.relieve(), 0);
    }
}

#[test]
fn workers_that_join_together_share_evenly() {
    for joiners in [3, 99] {
        let mut fleet = Fleet::of(1);
        (0..joiners).for_each(|_| fleet.join(1, ShardSet::ALL));
        fleet.assign();
        fleet.assert_even();
    }
}

#[test]
fn more_workers_than_shards_get_one_or_none() {
    assert!(Fleet::of(Shard::COUNT + 2).counts().iter().all(|&count| count <= 1));
}

#[test]
fn a_role_goes_only_to_a_worker_that_offers_it() {
    let slots = ShardSet::all_slots();
    let plain = Candidate { name: "plain", offers: slots, has: ShardSet::ALL, weight: 1 };
    let offers = slots | [Role::NodeLifecycle].into_iter().collect();
    let able = Candidate { name: "able", offers, has: ShardSet::EMPTY, weight: 1 };
    let assigned = assign(&[plain, able], &Loads::default());
    assert_eq!(assigned[0].roles().count(), 0);
    assert_eq!(assigned[1].roles().collect::<Vec<_>>(), [Role::NodeLifecycle]);
}

#[test]
fn a_fleet_may_be_empty_or_offer_nothing() {
    let mut fleet = Fleet::of(0);
    assert_eq!(fleet.relieve(), 0);
    fleet.join(1, ShardSet::EMPTY);
    assert_eq!((fleet.assign(), fleet.relieve()), (vec![ShardSet::EMPTY], 0));
}

#[test]
fn a_drained_worker_does_not_count_towards_the_mean() {
    let mut fleet = Fleet::of(4);
    fleet.workers[0].offers = ShardSet::EMPTY;
    fleet.assign();
    assert_eq!(fleet.counts(), [0, 90, 89, 89]);
    fleet.grow(1);
    assert_eq!(fleet.counts(), [0, 67, 67, 67, 67]);
}

#[test]
fn the_ring_is_the_same_on_every_platform() {
    let fleet = Fleet::of(3);
    let owners = (0..12).map(|slot| fleet.workers.iter().position(|it| it.has.contains(Slot(slot))).unwrap());
    assert_eq!(owners.collect::<Vec<_>>(), [2, 0, 2, 0, 2, 1, 0, 0, 0, 2, 2, 1]);
}

#[test]
fn uneven_namespaces_are_balanced_by_relief_alone() {
    for seed in 0..SEEDS {
        let mut fleet = Fleet::of(8).with_namespaces(seed);
        assert!(fleet.assign().iter().all(ShardSet::is_empty));
        assert_eq!(fleet.is_lopsided(), (0..8).any(|worker| fleet.ratio(worker) > 1.15));
        let before = fleet.counts();
        let moved = fleet.relieve();
        fleet.assert_bounded(1.10, seed);
        // A worker with a giant has to lose all else.
        let stripped: usize = (0..8).filter(|&worker| fleet.ratio(worker) > 1.10).map(|worker| before[worker]).sum();
        assert!(moved <= stripped + 40, "seed {seed}: {moved} moves");
    }
}

#[test]
fn a_newcomer_gets_about_the_mean_and_gives_it_back() {
    for (seed, count) in (0..SEEDS).flat_map(|seed| [(seed, 4), (seed, 8)]) {
        let mut fleet = Fleet::of(count).with_namespaces(seed);
        fleet.relieve();
        let newcomer = fleet.grow(1);
        assert!((0.85..=1.15).contains(&fleet.ratio(newcomer)), "seed {seed}: {}", fleet.ratio(newcomer));
        let mean_empty = (0..=count).map(|worker| fleet.empty_shards(worker)).sum::<usize>() / (count + 1);
        let empty = fleet.empty_shards(newcomer);
        assert!((mean_empty / 4..=mean_empty * 2).contains(&empty), "seed {seed}: {empty} of a mean {mean_empty}");
        fleet.shrink(newcomer);
        fleet.assert_bounded(1.15, seed);
    }
}

#[test]
fn a_replacement_takes_what_its_predecessor_left() {
    let mut fleet = Fleet::of(4);
    let left = fleet.workers.remove(1).has;
    fleet.join(1, ShardSet::ALL);
    assert!(fleet.assign().into_iter().all(|gained| (gained - left).is_empty()));
    fleet.assert_even();
}

#[test]
fn shares_follow_weights() {
    assert_eq!(Fleet::weighing(&[1, 2]).counts(), [89, 179]);
    for seed in 0..SEEDS {
        let mut fleet = Fleet::weighing(&[1, 2, 4, 1]).with_namespaces(seed);
        fleet.relieve();
        fleet.assert_bounded(1.10, seed);
        let newcomer = fleet.grow(3);
        assert!((0.85..=1.15).contains(&fleet.ratio(newcomer)), "seed {seed}: {}", fleet.ratio(newcomer));
    }
}

#[test]
fn one_move_is_made_where_one_is_enough() {
    let mut fleet = Fleet::of(4);
    Shard::all().for_each(|shard| fleet.fill(shard, 9));
    for (shard, objects) in fleet.workers[0].has.iter().zip([30, 110, 60]) {
        fleet.fill(shard, objects);
    }
    assert!(fleet.is_lopsided());
    assert_eq!(fleet.relieve(), 1);
}

#[test]
fn giants_end_up_alone_and_stay_there() {
    let mut fleet = Fleet::of(6).with_namespaces(1);
    let giants: ShardSet = fleet.workers[0].has.iter().take(2).collect();
    giants.iter().for_each(|giant| fleet.fill(giant, 100_000));
    let alone = |fleet: &Fleet| fleet.workers.iter().filter(|it| (it.has - giants).is_empty()).count();
    fleet.relieve();
    assert_eq!(alone(&fleet), 2);
    let newcomer = fleet.grow(1);
    assert!((fleet.workers[newcomer].has & giants).is_empty());
    fleet.shrink(newcomer);
    assert_eq!((alone(&fleet), fleet.relieve()), (2, 0));
}

#[test]
fn a_giant_goes_to_the_worker_that_can_bear_it() {
    let mut fleet = Fleet::weighing(&[1, 1, 6]).with_namespaces(1);
    let giant = fleet.workers[0].has.iter().next().unwrap();
    fleet.fill(giant, 30_000);
    fleet.relieve();
    assert!(fleet.workers[2].has.contains(giant));
}

#[test]
fn a_load_that_wavers_moves_nothing() {
    for seed in 0..SEEDS {
        let (mut fleet, mut random) = (Fleet::of(8).with_namespaces(seed), Rng::with_seed(seed));
        fleet.relieve();
        let usual = fleet.loads.clone();
        for _ in 0..10 {
            for shard in Shard::all() {
                let spike = if random.u8(..20) == 0 { 100_000 } else { 0 };
                fleet.loads.record(shard, (usual.of(shard) - 1) * random.u64(98..=102) / 100, spike);
            }
            assert!(!fleet.is_lopsided(), "seed {seed}");
        }
    }
}

#[test]
fn any_mix_of_offers_weights_and_loads_comes_to_rest() {
    for seed in 0..SEEDS {
        let (mut fleet, mut random) = (Fleet::default(), Rng::with_seed(seed));
        for _ in 0..12 {
            let roles: ShardSet = Role::ALL.iter().copied().filter(|_| random.bool()).collect();
            let offers = if random.u8(..8) == 0 { roles } else { roles | ShardSet::all_slots() };
            fleet.join(random.choice([1, 1, 1, 2, 5, u32::MAX]).unwrap(), offers);
            for shard in random.choose_multiple(Shard::all(), 6) {
                fleet.fill(shard, 1 << random.u32(..34));
            }
            if random.u8(..4) == 0 {
                fleet.workers.swap_remove(random.usize(..fleet.workers.len()));
            }
            fleet.assign();
            fleet.relieve();
        }
    }
}

#[test]
fn a_hundred_workers_are_balanced_too() {
    for seed in 0..3 {
        let mut fleet = Fleet::of(100).with_namespaces(seed);
        fleet.relieve();
        fleet.assert_bounded(1.15, seed);
        let newcomer = fleet.grow(1);
        assert!(has_slot(fleet.workers[newcomer].has));
        fleet.shrink(0);
    }
}
