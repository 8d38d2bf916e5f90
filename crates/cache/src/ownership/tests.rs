use std::time::Duration;

use shoal_sharding::Role;

use super::*;

const PERMIT: Duration = Duration::from_secs(10);
const IDLE: Territory = Territory { shards: ShardSet::EMPTY, homes: ShardSet::EMPTY };

fn slots<const N: usize>(numbers: [u8; N]) -> ShardSet {
    numbers.map(Slot).into_iter().collect()
}

fn advance(synced_to: u64, busy: Territory) -> Order {
    Order::Advance { synced_to, settled_to: synced_to, busy }
}

/// It serves slot 1, at serial 2.
fn serving() -> (Ownership, Instant) {
    let (mut ownership, now) = (Ownership::default(), Instant::now());
    ownership.step(Order::Permit(now + PERMIT), now);
    ownership.step(Order::Acquire(slots([1]), None), now);
    ownership.step(advance(2, IDLE), now);
    (ownership, now)
}

#[test]
fn each_controller_is_served_as_far_as_its_own_caches_have_synced() {
    let (mut ownership, now) = serving();
    ownership.step(Order::Acquire(slots([2]), Some([("pods".into(), 7)].into())), now);
    ownership.step(advance(2, IDLE), now);
    assert_eq!([2, 3].map(|serial| ownership.served(serial).shards), [slots([1]), slots([1, 2])]);

    let gain = |synced_to, cache| ownership.assignment().gain_since(synced_to, cache);
    assert_eq!(gain(2, "pods"), (slots([2]), Freshness::NotOlderThan(Version(7))));
    assert_eq!(gain(2, "jobs"), (slots([2]), Freshness::Consistent));
    assert_eq!(gain(1, "pods"), (slots([1, 2]), Freshness::Consistent));
}

#[test]
fn a_permit_that_lapsed_unnoticed_calls_for_new_lists_and_for_the_last_writes() {
    let (mut ownership, start) = serving();
    let now = start + PERMIT;
    ownership.step(Order::Permit(now + PERMIT), now);
    ownership.step(advance(3, Territory { shards: slots([1]), ..IDLE }), now);
    assert!(ownership.served(3).shards.is_empty() && ownership.awaits_writes());
    ownership.step(advance(3, IDLE), now);
    assert_eq!([2, 3].map(|serial| ownership.served(serial).shards), [ShardSet::EMPTY, slots([1])]);
}

#[test]
fn a_shard_that_leaves_is_cached_until_it_is_forgotten() {
    let (mut ownership, now) = serving();
    ownership.step(Order::Leave(slots([1])), now);
    assert_eq!((ownership.served(u64::MAX).shards, ownership.assignment().held), (ShardSet::EMPTY, slots([1])));
    ownership.step(Order::Forget(slots([1])), now);
    assert!(ownership.assignment().held.is_empty());
}

#[test]
fn roles_are_listed_after_the_slots_that_came_with_them() {
    let ((mut ownership, now), role) = (serving(), ShardSet::from_iter([Role::Storage]));
    ownership.step(Order::Acquire(slots([2]) | role, None), now);
    for (synced_to, held) in [(2, slots([1, 2])), (3, slots([1, 2]) | role)] {
        ownership.step(advance(synced_to, IDLE), now);
        assert_eq!(ownership.assignment().held, held);
    }
}

#[test]
fn a_split_halts_only_its_own_home_until_that_is_listed() {
    let ((mut ownership, now), home) = (serving(), ShardSet::from_iter([Slot::home("shop")]));
    let layout = Layout::splitting(["shop"]);
    ownership.step(Order::Arrange(Arrangement { layout, ..Arrangement::default() }), now);
    ownership.step(advance(2, IDLE), now);
    assert_eq!(ownership.served(2), Territory { shards: slots([1]), homes: ShardSet::all_slots() - home });
    assert_eq!((ownership.served(3).homes, ownership.rearranging()), (ShardSet::all_slots(), home));
}

#[test]
fn a_reset_serves_nothing_from_the_old_caches() {
    let (mut ownership, now) = serving();
    ownership.step(Order::Reset, now);
    ownership.step(advance(2, IDLE), now);
    assert_eq!([2, 3].map(|serial| ownership.served(serial).shards), [ShardSet::EMPTY, slots([1])]);
    assert_eq!(ownership.assignment().reset_at, 3);
}

#[test]
fn a_blocked_cache_holds_up_no_role_and_its_own_controllers_still_wait() {
    let ((mut ownership, now), role) = (serving(), ShardSet::from_iter([Role::Storage]));
    ownership.step(Order::Acquire(slots([2]) | role, None), now);
    ownership.step(Order::Advance { synced_to: 2, settled_to: 3, busy: IDLE }, now);
    assert_eq!([2, 4].map(|serial| ownership.served(serial).shards), [slots([1]), slots([1, 2]) | role]);
}

/// It has stood by with slot 1 for a while, and cached it at serial 2.
fn standing_by() -> (Ownership, Instant) {
    let (mut ownership, start) = (Ownership::default(), Instant::now());
    let now = start + BRIEFEST_STANDBY;
    ownership.step(Order::Acquire(slots([1]), None), start);
    ownership.step(Order::StandBy(start + PERMIT), start);
    assert!(ownership.assignment().held.is_empty(), "the permit may be about to come");
    ownership.step(Order::StandBy(now + PERMIT), now);
    ownership.step(advance(2, IDLE), now);
    (ownership, now)
}

#[test]
fn a_worker_that_stands_by_caches_its_shards_and_serves_them_only_once_it_has_caught_up() {
    let (mut ownership, now) = standing_by();
    ownership.step(Order::Revoke, now);
    ownership.step(Order::Acquire(slots([2]), None), now);
    ownership.step(advance(3, IDLE), now);
    assert_eq!((ownership.assignment().held, ownership.served(u64::MAX).shards), (slots([1, 2]), ShardSet::EMPTY));

    ownership.step(Order::Permit(now + PERMIT), now);
    ownership.step(advance(3, IDLE), now);
    assert!(ownership.assignment().is_warm);
    assert_eq!([3, 4].map(|serial| ownership.served(serial).shards), [ShardSet::EMPTY, slots([1, 2])]);
    ownership.step(Order::Acquire(slots([3]), None), now);
    assert!(!ownership.assignment().is_warm);
}

#[test]
fn a_handback_lists_nothing() {
    let (mut ownership, now) = serving();
    ownership.step(Order::Revoke, now);
    ownership.step(Order::StandBy(now + PERMIT * 2), now);
    assert_eq!(ownership.assignment().serial, 2);
    ownership.step(Order::Permit(now + PERMIT * 2), now + PERMIT);
    assert!(ownership.assignment().is_warm);
}

#[test]
fn a_split_is_listed_while_standing_by() {
    let (mut ownership, now) = standing_by();
    let layout = Layout::splitting(["shop"]);
    ownership.step(Order::Arrange(Arrangement { layout, ..Arrangement::default() }), now);
    assert_eq!(ownership.assignment().gain_since(2, "pods"), (slots([1]), Freshness::Consistent));
}

#[test]
fn caches_are_not_warm_after_a_restore_or_a_time_out_of_touch() {
    for (order, later) in [(Order::Reset, Duration::ZERO), (Order::Revoke, PERMIT)] {
        let (mut ownership, now) = standing_by();
        ownership.step(order, now);
        ownership.step(Order::Permit(now + later + PERMIT), now + later);
        assert!(!ownership.assignment().is_warm && ownership.listing() == slots([1]));
    }
}
