use std::ops::Range;

use super::{Sabotage::*, Violation::*, objects::ALL, *};
use crate::handoff::Request;

const FENCED: Scenario = Scenario {
    workers: 4,
    fence: true,
    stock: false,
    plan_loss: false,
    upgrades: false,
    poison: false,
    sabotage: None,
};
const TIMED: Scenario = Scenario { fence: false, ..FENCED };
const STORM: Duration = secs(150);

/// Those of `SHOAL_SEEDS`, such as `7,20..30`, or else the `usual` ones.
fn seeds(usual: Range<u64>) -> Vec<u64> {
    let Ok(text) = std::env::var("SHOAL_SEEDS") else { return usual.collect() };
    let number = |text: &str| text.trim().parse::<u64>().expect("SHOAL_SEEDS must look like 7,20..30");
    let range = |part: &str| match part.split_once("..") {
        Some((start, end)) => number(start)..number(end),
        None => number(part)..number(part) + 1,
    };
    text.split(',').flat_map(range).collect()
}

fn run(scenario: Scenario, seed: u64, storm: Duration) -> Result<Tally, Violation> {
    let mut world = World::new(scenario, seed);
    world.settle()?;
    world.suffer(storm)?;
    world.settle()?;
    Ok(world.env.tally)
}

/// Asserts that no seed breaks a promise, and that the usual ones exercise all that is `counted`.
#[track_caller]
fn assert_sound(scenario: Scenario, usual: Range<u64>, storm: Duration, counted: &[fn(&Tally) -> usize]) {
    let seeds = seeds(usual.clone());
    let (mut tallies, mut failures) = (Vec::new(), Vec::new());
    for &seed in &seeds {
        match run(scenario, seed, storm) {
            Ok(tally) => tallies.push(tally),
            Err(violation) => failures.push((seed, violation)),
        }
    }
    assert!(failures.is_empty(), "seeds that fail in {scenario:?}: {failures:?}");
    let exercised = counted.iter().all(|count| tallies.iter().any(|tally| count(tally) > 0));
    assert!(exercised || !usual.eq(seeds), "too tame: {tallies:#?}");
}

/// Asserts that some seed shows the `sabotage` as the `expected` violation, and is sound without it.
#[track_caller]
fn assert_caught(scenario: Scenario, sabotage: Sabotage, expected: Violation) {
    let sabotaged = Scenario { sabotage: Some(sabotage), ..scenario };
    let caught = (0..100).find_map(|seed| Some((seed, run(sabotaged, seed, STORM).err()?)));
    let (seed, violation) = caught.expect("the sabotage went unnoticed");
    assert_eq!(violation, expected, "seed {seed}");
    assert_eq!(run(scenario, seed, STORM).err(), None, "seed {seed}");
}

#[test]
fn the_promises_hold_with_the_fence() {
    let counted: [fn(&Tally) -> usize; 3] = [|it| it.failovers, |it| it.unsettled_releases, |it| it.layouts_followed];
    assert_sound(FENCED, 0..4, STORM, &counted);
}

#[test]
fn the_promises_hold_with_the_timer_alone() {
    assert_sound(TIMED, 0..3, STORM, &[|it| it.failovers, |it| it.layouts_followed]);
}

#[test]
fn the_promises_hold_beside_stock() {
    assert_sound(Scenario { stock: true, ..FENCED }, 0..3, STORM, &[|it| it.steps_of_stock]);
}

#[test]
fn the_promises_hold_when_the_plan_is_deleted_or_rolled_back() {
    for scenario in [TIMED, FENCED, Scenario { stock: true, ..FENCED }] {
        assert_sound(Scenario { plan_loss: true, ..scenario }, 0..2, STORM, &[|it| it.rebuilds]);
    }
}

#[test]
fn the_promises_hold_when_workers_replace_their_controllers() {
    assert_sound(Scenario { upgrades: true, ..FENCED }, 0..3, STORM, &[|it| it.changes_of_controllers]);
}

#[test]
fn the_promises_hold_when_workers_stall_and_die_of_poison() {
    assert_sound(Scenario { poison: true, ..FENCED }, 0..2, STORM, &[|it| it.deaths_by_poison, |it| it.stalls]);
}

#[test]
fn poison_kills_two_workers_and_then_one_for_each_retry_and_the_fleet_keeps_the_lease() {
    for seed in seeds(0..2) {
        let mut world = World::new(Scenario { stock: true, ..FENCED }, seed);
        world.settle().unwrap();
        world.env.scenario.poison = true;
        for (seconds, deaths) in [(55, 2), (240, 3), (100, 4)] {
            world.pass(secs(seconds)).unwrap();
            let isolated = world.env.server.plan.as_ref().unwrap().quarantine().isolated();
            assert!(isolated.names().eq([poison::POISON]), "seed {seed}: {isolated:?}");
            assert_eq!((world.env.tally.deaths_by_poison, world.served), (deaths, ALL), "seed {seed}");
        }
    }
}

#[test]
fn the_promises_hold_among_a_hundred_workers() {
    let scenario = Scenario { workers: 100, ..FENCED };
    assert_sound(scenario, 0..1, secs(40), &[|it| it.failovers]);
}

#[test]
fn workers_serve_on_and_keep_stock_out_with_no_coordinator() {
    for seed in seeds(0..2) {
        let mut world = World::new(Scenario { stock: true, ..FENCED }, seed);
        world.settle().unwrap();
        let end = world.env.now + secs(120);
        (world.coordinators, world.next_election) = ([None, None], end + STEP);
        while world.env.now < end {
            world.step().unwrap();
            assert_eq!(world.served, ALL, "seed {seed}");
        }
    }
}

#[test]
fn a_seed_replays() {
    assert_eq!(run(FENCED, 0, secs(30)), run(FENCED, 0, secs(30)));
}

#[test]
fn a_fence_that_is_claimed_before_it_is_in_force_is_caught() {
    assert_caught(FENCED, ClaimFenceEarly, TwoOwners);
}

/// Chance seldom shows this one, as two leaders that both hear the workers soon have each other rebuild the plan. So
/// here a leader sleeps through the end of a worker's epoch, and then stores a plan that still has it.
#[test]
fn a_plan_that_is_stored_without_compare_and_swap_is_caught() {
    let play = |sabotage| {
        let mut world = World::new(Scenario { sabotage, ..TIMED }, 0);
        world.settle()?;
        let (mut sleeper, start) = (world.coordinators[0].take().unwrap(), world.env.now);
        world.workers[1].cut_off(start + secs(60), start + secs(26));
        world.pass(secs(25))?;
        sleeper.leader.request(Request::Split("shop".into()), world.env.now).unwrap();
        sleeper.step(&mut world.env);
        world.pass(secs(15))
    };
    assert_eq!([None, Some(SkipCompareAndSwap)].map(play), [Ok(()), Err(TwoOwners)]);
}

#[test]
fn a_permit_that_outlasts_its_timer_is_caught() {
    assert_caught(TIMED, OutlastPermit, TwoOwners);
}

#[test]
fn a_handback_that_does_not_wait_is_caught() {
    assert_caught(Scenario { stock: true, ..FENCED }, HandBackEarly, TogetherWithStock);
}
