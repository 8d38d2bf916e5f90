use shoal_kinds::{Kind, Metadata, Pod};
use shoal_sharding::{Arrangement, Layout, ShardSet, Slot};

use super::*;
use crate::{Completeness::*, Failure, Observation, Order, Ownership, Scope};

const LABEL: &str = "shoal.dev/slot";
const MAIN: Purpose = Purpose::Watch(None);
const CLUSTER: Purpose = Purpose::List(Scope::Cluster);
const VERSION: Purpose = Purpose::List(Scope::Version);

fn list_of(namespace: &str) -> Purpose {
    Purpose::List(Scope::Namespace(namespace.into()))
}

fn watch_of(namespace: &str) -> Purpose {
    Purpose::Watch(Some(namespace.into()))
}

/// `path` is `NAMESPACE/NAME`.
fn meta(path: &str, version: u64) -> Meta {
    let (namespace, name) = path.split_once('/').unwrap();
    let (namespace, name, uid) = (namespace.into(), name.into(), path.into());
    Meta { namespace, name, uid, resource_version: Version(version), ..Meta::default() }
}

fn pod(path: &str, version: u64) -> Stored {
    Arc::new(Metadata { meta: meta(path, version) })
}

/// A cache of pods, and the requests that it has under way.
struct Rig {
    cache: Reflector,
    ownership: Ownership,
    requests: BTreeMap<Purpose, (Ticket, Request)>,
    strays: usize,
    went_back: bool,
    now: Instant,
}

impl Rig {
    fn new(label: Option<&str>, coverage: Coverage) -> Self {
        Self::of(Source::typed::<Pod>(label.map(Text::from).as_ref()), coverage)
    }

    fn of(source: Source, coverage: Coverage) -> Self {
        let (cache, now) = (Reflector::new(Arc::new(source), coverage), Instant::now());
        let mut rig = Self {
            cache,
            ownership: Ownership::default(),
            requests: BTreeMap::new(),
            strays: 0,
            went_back: false,
            now,
        };
        rig.order(Order::Permit(now + Duration::from_secs(10)));
        rig
    }

    /// It owns `shop`, has listed `shop/a` at version 5, and watches.
    fn serving(label: Option<&str>) -> Self {
        let mut rig = Self::new(label, Coverage { slots: true, ..Coverage::default() });
        rig.gain("shop", None);
        rig.name(Some(5));
        rig.answer(list_of("shop"), [pod("shop/a", 1)], 5);
        rig.find_leftovers([]);
        rig.open(MAIN, false);
        assert!(rig.is_synced());
        rig
    }

    /// It stands by, and then gets a permit.
    fn take_over(&mut self) {
        let until = self.now + Duration::from_secs(10);
        [Order::Revoke, Order::StandBy(until), Order::Permit(until)].into_iter().for_each(|order| self.order(order));
    }

    fn tell_version(&mut self, version: u64) {
        let ticket = self.take(&VERSION);
        self.step(Input::Version(&ticket, Version(version)));
    }

    fn close(&mut self, purpose: Purpose) {
        let ticket = self.take(&purpose);
        self.step(Input::Ended(&ticket, End::Closed));
    }

    fn watches_briefly(&self) -> bool {
        matches!(self.requests[&MAIN].1, Request::Watch { is_brief: true, .. })
    }

    fn step(&mut self, input: Input) {
        for effect in self.cache.step(input, self.now).effects {
            match effect {
                Effect::Start(ticket, _, request) => {
                    drop(self.requests.insert(ticket.purpose.clone(), (ticket, *request)))
                }
                Effect::Cancel(purpose) => drop(self.requests.remove(&purpose)),
                Effect::Stray(_) => self.strays += 1,
                Effect::WentBack => self.went_back = true,
                Effect::Progressed => {}
            }
        }
    }

    fn order(&mut self, order: Order) {
        self.ownership.step(order, self.now);
        self.step(Input::Assigned(self.ownership.assignment().clone()));
    }

    fn gain(&mut self, namespace: &str, reported: Option<u64>) {
        let versions = reported.map(|version| [("pods".to_owned(), version)].into());
        self.order(Order::Acquire(ShardSet::from_iter([Slot::home(namespace)]), versions));
    }

    fn take(&mut self, purpose: &Purpose) -> Ticket {
        self.requests.remove(purpose).unwrap_or_else(|| panic!("no request for {purpose:?}")).0
    }

    fn name(&mut self, version: Option<u64>) {
        let ticket = self.take(&Purpose::List(Scope::Names));
        self.step(Input::Named(&ticket, ["blog", "shop", "wiki"].map(Text::from).into(), version.map(Version)));
    }

    fn find_leftovers<const N: usize>(&mut self, namespaces: [&str; N]) {
        let ticket = self.take(&Purpose::List(Scope::Leftovers));
        self.step(Input::Leftovers(&ticket, namespaces.map(Text::from).into()));
    }

    fn answer<const N: usize>(&mut self, purpose: Purpose, objects: [Stored; N], version: u64) {
        let ticket = self.take(&purpose);
        self.step(Input::Listed(&ticket, objects.into(), Version(version)));
    }

    fn fail(&mut self, purpose: Purpose, failure: Failure) {
        let ticket = self.take(&purpose);
        self.step(Input::Ended(&ticket, End::Failed(failure)));
    }

    fn open(&mut self, purpose: Purpose, excludes: bool) {
        let ticket = self.requests[&purpose].0.clone();
        self.step(Input::Opened { ticket: &ticket, excludes });
    }

    fn show(&mut self, purpose: Purpose, observation: Observation) {
        let ticket = self.requests[&purpose].0.clone();
        self.step(Input::Observed(&ticket, observation));
    }

    fn need(&mut self, namespace: &str, completeness: Completeness) -> bool {
        self.step(Input::Needed(&namespace.into(), completeness));
        self.cache.complete_since(namespace, completeness).is_some()
    }

    fn freshness(&self, purpose: Purpose) -> Freshness {
        let Request::List { freshness, .. } = self.requests[&purpose].1 else { panic!("{purpose:?} is no list") };
        freshness
    }

    fn lists(&self) -> Vec<Purpose> {
        self.requests.keys().filter(|purpose| matches!(purpose, Purpose::List(_))).cloned().collect()
    }

    fn is_synced(&self) -> bool {
        self.cache.synced_to() == self.ownership.assignment().serial
    }

    fn paths(&self) -> String {
        let mut paths = Vec::from_iter(self.cache.store().all().map(|object| object.meta().key().to_string()));
        paths.sort();
        paths.join(" ")
    }
}

#[test]
fn a_gain_lists_only_its_namespaces_and_no_older_than_the_last_owners_report() {
    let mut rig = Rig::serving(Some(LABEL));
    rig.gain("blog", Some(9));
    rig.name(None);
    assert_eq!(rig.lists(), [list_of("blog"), Purpose::List(Scope::Leftovers)]);
    assert_eq!((rig.freshness(list_of("blog")), rig.is_synced()), (Freshness::NotOlderThan(Version(9)), false));
    rig.answer(list_of("blog"), [pod("blog/b", 8)], 9);
    assert!(rig.is_synced());
    rig.find_leftovers(["forced"]);
    assert_eq!((rig.paths(), rig.lists()), ("blog/b shop/a".to_owned(), vec![list_of("forced")]));
}

#[test]
fn a_gain_reopens_only_a_watch_that_may_hide_it() {
    for (label, excludes, reopens) in [(Some(LABEL), false, true), (None, true, true), (None, false, false)] {
        let mut rig = Rig::serving(label);
        rig.open(MAIN, excludes);
        let before = rig.requests[&MAIN].0.clone();
        rig.gain("blog", None);
        assert_eq!(rig.requests[&MAIN].0 != before, reopens);
    }
}

#[test]
fn a_list_does_not_revive_what_a_live_read_has_found_gone() {
    let mut rig = Rig::serving(Some(LABEL));
    // It left the filter at version 6, and was deleted after version 7.
    rig.show(MAIN, Observation::NotFound(pod("shop/a", 6)));
    rig.step(Input::Review);
    rig.step(Input::Written(pod("shop/b", 7)));
    rig.need("shop", Whole);
    rig.answer(list_of("shop"), [pod("shop/a", 6), pod("shop/b", 7)], 7);
    assert_eq!(rig.paths(), "shop/b");
}

#[test]
fn a_list_does_not_revive_what_the_watch_has_seen_go() {
    let mut rig = Rig::serving(Some(LABEL));
    rig.gain("blog", Some(5));
    rig.name(None);
    rig.show(MAIN, Observation::Deleted(pod("blog/gone", 8)));
    rig.show(MAIN, Observation::Applied(pod("blog/new", 9)));
    rig.answer(list_of("blog"), [pod("blog/gone", 2), pod("blog/old", 3)], 6);
    assert_eq!(rig.paths(), "blog/new blog/old shop/a");
}

#[test]
fn a_list_from_after_a_restore_revives_what_the_watch_has_seen_go() {
    let mut rig = Rig::serving(Some(LABEL));
    rig.gain("blog", None);
    rig.name(None);
    rig.show(MAIN, Observation::Deleted(pod("blog/back", 8)));
    rig.answer(list_of("blog"), [pod("blog/back", 2)], 1_000_000);
    assert_eq!(rig.paths(), "blog/back shop/a");
}

#[test]
fn a_watch_does_not_revive_what_a_list_has_seen_go() {
    let mut rig = Rig::serving(Some(LABEL));
    rig.gain("blog", None);
    rig.name(None);
    rig.answer(list_of("blog"), [], 9);
    rig.step(Input::Review);
    rig.show(MAIN, Observation::Applied(pod("blog/brief", 7)));
    rig.show(MAIN, Observation::Applied(pod("shop/b", 8)));
    assert_eq!(rig.paths(), "shop/a shop/b");
}

#[test]
fn a_list_from_before_the_filter_changed_is_made_again() {
    let mut rig = Rig::serving(Some(LABEL));
    rig.show(MAIN, Observation::Bookmark(Version(20)));
    rig.gain("blog", Some(6));
    rig.name(None);
    rig.answer(list_of("blog"), [pod("blog/stale", 2)], 10);
    assert_eq!((rig.paths(), rig.freshness(list_of("blog"))), ("shop/a".to_owned(), Freshness::Consistent));
}

#[test]
fn a_key_waits_for_an_unfiltered_list_after_each_filtered_one() {
    let mut rig = Rig::serving(Some(LABEL));
    assert!(rig.need("shop", Unfiltered) && rig.lists().is_empty());
    rig.fail(MAIN, Failure::Expired);
    rig.answer(CLUSTER, [], 30);
    assert!(!rig.need("shop", Unfiltered));

    let slot_labels = [(LABEL, Slot::home("blog").to_string())].into_iter().collect();
    rig.answer(list_of("shop"), [Arc::new(Metadata { meta: Meta { slot_labels, ..meta("shop/a", 20) } })], 30);
    assert_eq!((rig.need("shop", Unfiltered), rig.paths(), rig.strays), (true, "shop/a".to_owned(), 1));

    // No event tells of this deletion, and a list is on its way.
    let stray = rig.cache.store().all().next().unwrap().clone();
    rig.need("shop", Whole);
    rig.step(Input::Review);
    rig.step(Input::Review);
    rig.step(Input::Removed(stray.meta()));
    rig.answer(list_of("shop"), [stray], 30);
    assert_eq!(rig.paths(), "");
}

#[test]
fn only_a_filtered_watch_has_its_deletions_doubted() {
    let mut rig = Rig::serving(Some(LABEL));
    assert!(rig.cache.doubts(&meta("shop/a", 6)) && !rig.cache.doubts(&meta("blog/a", 6)));
    assert!(!Rig::serving(None).cache.doubts(&meta("shop/a", 6)));
    rig.step(Input::Removed(&meta("shop/a", 1)));
    assert!(!rig.cache.doubts(&meta("shop/a", 6)), "we deleted it");
}

#[test]
fn a_namespace_is_narrowed_with_no_list_unless_an_event_would_be_lost() {
    for (passed_over, lists) in [(9, vec![]), (10, vec![list_of("shop")])] {
        let mut rig = Rig::serving(Some(LABEL));
        assert!(!rig.need("shop", Whole));
        rig.answer(list_of("shop"), [pod("shop/a", 1)], 5);
        rig.show(watch_of("shop"), Observation::Deleted(pod("shop/a", 9)));
        rig.show(MAIN, Observation::Applied(pod("shop/a", 8)));
        rig.show(MAIN, Observation::Deleted(pod("shop/b", passed_over)));
        rig.step(Input::Review);
        assert!(rig.cache.complete_since("shop", Whole).is_some());
        rig.step(Input::Review);
        assert_eq!((rig.lists(), rig.paths()), (lists, String::new()));
        assert!(!rig.requests.contains_key(&watch_of("shop")) && rig.cache.complete_since("shop", Whole).is_none());
    }
}

#[test]
fn a_namespace_that_is_widened_during_a_gain_is_still_waited_for() {
    let mut rig = Rig::serving(Some(LABEL));
    rig.order(Order::Arrange(Arrangement { layout: Layout::splitting(["shop"]), ..Arrangement::default() }));
    rig.fail(Purpose::List(Scope::Names), Failure::Broken);
    rig.need("shop", Whole);
    rig.answer(CLUSTER, [], 9);
    assert_eq!((rig.is_synced(), rig.paths()), (false, "shop/a".to_owned()));
    rig.answer(list_of("shop"), [], 9);
    assert!(rig.is_synced());
}

#[test]
fn a_gain_waits_for_the_lists_of_the_last_and_a_reset_does_not() {
    let mut rig = Rig::serving(Some(LABEL));
    rig.step(Input::Written(pod("shop/lost", 90)));
    rig.gain("blog", Some(6));
    rig.name(None);
    rig.gain("wiki", Some(6));
    assert!(rig.lists().contains(&list_of("blog")) && rig.cache.share().is_foreign("wiki"));

    rig.order(Order::Reset);
    assert_eq!((rig.paths(), rig.lists()), (String::new(), vec![Purpose::List(Scope::Names)]));
    rig.name(Some(3));
    assert_eq!(rig.freshness(list_of("shop")), Freshness::Consistent);
    ["blog", "wiki"].into_iter().for_each(|namespace| rig.answer(list_of(namespace), [], 3));
    rig.answer(list_of("shop"), [pod("shop/a", 1)], 3);
    assert_eq!((rig.paths(), rig.is_synced()), ("shop/a".to_owned(), true));
}

#[test]
fn a_consistent_list_gives_no_version_to_report_until_an_object_passes_it() {
    let mut rig = Rig::serving(Some(LABEL));
    rig.show(MAIN, Observation::Bookmark(Version(12)));
    assert_eq!(rig.cache.handoff_version(), None);
    rig.step(Input::Written(pod("shop/a", 13)));
    assert_eq!((rig.cache.handoff_version(), rig.cache.is_behind(&None)), (Some(Version(13)), true));
    rig.show(MAIN, Observation::Applied(pod("shop/a", 13)));
    assert!(!rig.cache.is_behind(&None));
}

#[test]
fn a_kind_that_the_server_lacks_holds_up_nothing_and_is_looked_for_again() {
    let mut rig = Rig::new(None, Coverage { everywhere: true, ..Coverage::default() });
    rig.fail(CLUSTER, Failure::Absent);
    assert!(rig.is_synced() && rig.cache.is_absent());
    rig.answer(CLUSTER, [pod("shop/a", 1)], 4);
    assert!(!rig.cache.is_absent() && rig.requests.contains_key(&MAIN));
}

#[test]
fn an_on_demand_cache_asks_for_nothing_until_it_is_needed() {
    let mut rig = Rig::new(None, Coverage { everywhere: true, on_demand: true, ..Coverage::default() });
    assert!(rig.is_synced() && rig.requests.is_empty() && !rig.need("", Whole));
    rig.answer(CLUSTER, [pod("shop/a", 1)], 4);
    assert!(rig.need("", Whole));
    rig.step(Input::Released);
    assert!(rig.requests.is_empty() && rig.paths().is_empty());
}

#[test]
fn namespaces_that_come_and_go_leave_no_partition() {
    let mut rig = Rig::serving(None);
    rig.show(MAIN, Observation::Deleted(pod("shop/a", 6)));
    rig.now += Duration::from_secs(600);
    rig.step(Input::Review);
    assert!(rig.cache.store.partitions.is_empty());
}

#[test]
fn lists_for_keys_go_in_turn_and_a_failing_server_is_sent_no_more() {
    let mut rig = Rig::serving(Some(LABEL));
    let ours = (0..).map(|number| format!("n{number}")).filter(|name| Slot::home(name) == Slot::home("shop"));
    let names = Vec::from_iter(ours.take(40));
    assert!(!names.iter().rev().any(|name| rig.need(name, Unfiltered)));
    let first = rig.lists();
    first.iter().for_each(|list| rig.fail(list.clone(), Failure::Broken));
    assert_eq!((first.len(), &rig.lists()), (32, &first));
    rig.answer(list_of(&names[39]), [], 5);
    assert!(rig.lists().contains(&list_of(&names[7])));
}

#[test]
fn a_key_lists_nothing_that_a_list_of_the_cluster_is_bringing() {
    let mut rig = Rig::new(Some(LABEL), Coverage { everywhere: true, ..Coverage::default() });
    assert_eq!((rig.need("shop", Whole), rig.lists()), (false, vec![CLUSTER]));
}

#[test]
fn a_consistent_list_that_is_older_than_the_cache_shows_a_restore() {
    let mut rig = Rig::serving(Some(LABEL));
    rig.step(Input::Written(pod("shop/lost", 90)));
    rig.gain("blog", None);
    rig.name(None);
    rig.answer(list_of("blog"), [], 40);
    assert!(rig.went_back && !rig.is_synced());
    rig.answer(CLUSTER, [pod("shop/a", 1)], 40);
    rig.show(MAIN, Observation::Applied(pod("shop/new", 41)));
    assert_eq!(rig.paths(), "shop/a shop/new");
}

#[test]
fn a_consistent_list_overrules_only_the_deletions_before_it() {
    for is_deleted_first in [true, false] {
        let mut rig = Rig::serving(Some(LABEL));
        rig.step(Input::Written(pod("shop/b", 6)));
        rig.step(Input::Removed(&meta(if is_deleted_first { "shop/a" } else { "shop/b" }, 1)));
        rig.fail(MAIN, Failure::Expired);
        rig.step(Input::Removed(&meta("shop/a", 1)));
        rig.answer(CLUSTER, [pod("shop/a", 1)], 1_000_000);
        assert_eq!(rig.paths(), if is_deleted_first { "shop/a" } else { "" });
    }
}

#[test]
fn a_write_in_doubt_holds_up_its_namespace_until_a_consistent_list() {
    let mut rig = Rig::serving(Some(LABEL));
    rig.step(Input::Written(pod("shop/a", 6)));
    rig.step(Input::InDoubt(&"shop".into()));
    assert_eq!((rig.need("shop", Unfiltered), rig.freshness(list_of("shop"))), (false, Freshness::Consistent));
    (0..20).for_each(|_| rig.fail(list_of("shop"), Failure::Broken));
    assert_eq!(rig.freshness(list_of("shop")), Freshness::Consistent);
    rig.answer(list_of("shop"), [], 7);
    assert_eq!((rig.need("shop", Unfiltered), rig.paths()), (true, String::new()));
}

#[test]
fn a_list_of_the_cluster_from_before_a_doubt_does_not_end_it() {
    let mut rig = Rig::serving(None);
    rig.fail(MAIN, Failure::Expired);
    rig.step(Input::InDoubt(&"shop".into()));
    rig.answer(CLUSTER, [pod("shop/a", 1)], 6);
    assert!(!rig.need("shop", Unfiltered));
}

#[test]
fn a_gain_is_blocked_from_a_failure_or_a_long_wait_until_its_lists_are_in() {
    for is_overdue in [false, true] {
        let mut rig = Rig::serving(Some(LABEL));
        rig.gain("blog", None);
        rig.name(None);
        assert!(!rig.cache.progress().is_blocked);
        if is_overdue {
            rig.step(Input::Overdue(&rig.requests[&list_of("blog")].0.clone()));
        } else {
            rig.fail(list_of("blog"), Failure::Throttled);
        }
        assert!(rig.cache.progress().is_blocked && !rig.lists().contains(&CLUSTER));
        rig.answer(list_of("blog"), [], 9);
        assert!(rig.is_synced() && !rig.cache.progress().is_failing);
    }
}

#[test]
fn a_busy_namespace_is_listed_once_and_ahead_of_the_rest() {
    for is_answered_first in [false, true] {
        let mut rig = Rig::serving(Some(LABEL));
        rig.order(Order::Acquire(["blog", "wiki"].map(Slot::home).into_iter().collect(), None));
        rig.step(Input::Busy(&"wiki".into()));
        let hurried = rig.requests[&list_of("wiki")].0.clone();
        assert_eq!((rig.freshness(list_of("wiki")), rig.cache.synced_in("wiki")), (Freshness::Consistent, 2));
        if !is_answered_first {
            rig.name(None);
            assert_eq!(rig.requests[&list_of("wiki")].0, hurried);
        }
        rig.answer(list_of("wiki"), [], 9);
        if is_answered_first {
            rig.name(None);
        }
        assert_eq!(["blog", "wiki"].map(|namespace| rig.cache.synced_in(namespace)), [2, 3]);
        rig.answer(list_of("blog"), [], 9);
        assert!(rig.is_synced());
    }
}

#[test]
fn an_heir_replays_the_last_seconds_and_keeps_nothing_of_them() {
    let mut rig = Rig::serving(Some(LABEL));
    rig.show(MAIN, Observation::Applied(pod("shop/brief", 6)));
    rig.show(MAIN, Observation::Deleted(pod("shop/brief", 7)));
    rig.gain("blog", None);
    let watches_from =
        |rig: &Rig, version| matches!(rig.requests[&MAIN].1, Request::Watch { from, .. } if from.0 == version);
    assert!(watches_from(&rig, 5) && !rig.cache.doubts(&meta("shop/brief", 7)));
    rig.show(MAIN, Observation::Applied(pod("shop/brief", 6)));
    rig.fail(MAIN, Failure::Expired);
    assert!(watches_from(&rig, 7) && !rig.lists().contains(&CLUSTER));
    assert_eq!(rig.paths(), "shop/a");
}

#[test]
fn a_warm_cache_is_synced_with_no_list_once_its_watch_has_passed_the_present_version() {
    let mut rig = Rig::serving(Some(LABEL));
    let audit = rig.requests[&Purpose::Audit].0.clone();
    rig.show(MAIN, Observation::Applied(pod("shop/brief", 6)));
    rig.show(MAIN, Observation::Deleted(pod("shop/brief", 7)));
    rig.take_over();
    assert!(rig.watches_briefly() && rig.lists() == [VERSION]);
    rig.open(MAIN, false);
    rig.show(MAIN, Observation::Applied(pod("shop/brief", 6)));
    rig.show(MAIN, Observation::Bookmark(Version(8)));
    assert!(!rig.is_synced(), "the version is not known yet");
    rig.tell_version(10);
    rig.show(MAIN, Observation::Applied(pod("shop/late", 9)));
    assert!(!rig.is_synced());
    rig.show(MAIN, Observation::Bookmark(Version(10)));
    assert!(rig.is_synced() && rig.lists().is_empty() && rig.requests[&Purpose::Audit].0 == audit);
    assert_eq!(rig.paths(), "shop/a shop/late");

    rig.close(MAIN);
    assert!(!rig.watches_briefly());
    // A stray may have come meanwhile, and no event would have raised the floor for it.
    assert_eq!((rig.need("shop", Unfiltered), rig.freshness(list_of("shop"))), (false, Freshness::Consistent));
}

#[test]
fn a_busy_namespace_does_not_wait_for_the_barrier_and_no_earlier_list_counts_for_it() {
    let mut rig = Rig::serving(Some(LABEL));
    rig.step(Input::InDoubt(&"shop".into()));
    let earlier = rig.requests[&list_of("shop")].0.clone();
    rig.take_over();
    rig.step(Input::Busy(&"shop".into()));
    rig.step(Input::Listed(&earlier, Vec::new(), Version(6)));
    assert_eq!((rig.cache.synced_in("shop"), rig.freshness(list_of("shop"))), (2, Freshness::Consistent));
    rig.answer(list_of("shop"), [pod("shop/late", 8)], 9);
    assert_eq!((rig.cache.synced_in("shop"), rig.is_synced(), rig.paths()), (3, false, "shop/late".to_owned()));
}

#[test]
fn a_warm_cache_is_listed_if_it_cannot_reach_the_barrier() {
    let troubles: [fn(&mut Rig); 4] = [
        |rig| (0..3).for_each(|_| rig.close(MAIN)),
        |rig| rig.fail(MAIN, Failure::Expired),
        |rig| rig.fail(VERSION, Failure::Broken),
        |rig| rig.tell_version(0),
    ];
    for trouble in troubles {
        let mut rig = Rig::serving(Some(LABEL));
        rig.take_over();
        trouble(&mut rig);
        assert_eq!((rig.lists(), rig.freshness(CLUSTER)), (vec![CLUSTER], Freshness::Consistent));
        assert!(!rig.is_synced() && !rig.went_back);
        rig.answer(CLUSTER, [], 9);
        assert!(rig.is_synced());
    }
}

#[test]
fn a_small_warm_cache_is_listed_and_only_that_of_a_workload_looks_back() {
    for (kind, watches_from) in [("Deployment", 5), ("Widget", 6)] {
        let source = Source::metadata(Kind::namespaced("apps", "v1", kind, "things"));
        let mut rig = Rig::of(source, Coverage { slots: true, ..Coverage::default() });
        rig.gain("shop", None);
        rig.answer(CLUSTER, [], 5);
        rig.show(MAIN, Observation::Applied(pod("shop/a", 6)));
        rig.close(MAIN);
        rig.take_over();
        assert_eq!((rig.lists(), rig.freshness(CLUSTER)), (vec![CLUSTER], Freshness::Consistent));
        assert!(
            matches!(rig.requests[&MAIN].1, Request::Watch { from, is_brief: false, .. } if from.0 == watches_from)
        );
        rig.answer(CLUSTER, [], 9);
        assert!(rig.is_synced());
    }
}

#[test]
fn a_present_version_that_is_older_than_a_warm_cache_shows_a_restore() {
    let mut rig = Rig::serving(Some(LABEL));
    rig.take_over();
    rig.tell_version(4);
    assert!(rig.went_back && !rig.is_synced());
}

#[test]
fn a_warm_cache_lists_what_its_main_watch_does_not_show() {
    let slot_labels = [(LABEL, Slot::home("blog").to_string())].into_iter().collect();
    let stray: Stored = Arc::new(Metadata { meta: Meta { slot_labels, ..meta("shop/a", 6) } });
    for is_widened in [false, true] {
        let mut rig = Rig::serving(Some(LABEL));
        rig.show(MAIN, Observation::Hidden { version: Version(6), current: stray.clone() });
        if is_widened {
            rig.need("shop", Whole);
            rig.answer(list_of("shop"), [stray.clone()], 6);
        }
        rig.take_over();
        rig.tell_version(9);
        rig.show(MAIN, Observation::Bookmark(Version(9)));
        assert_eq!((rig.is_synced(), rig.freshness(list_of("shop"))), (false, Freshness::Consistent));
        rig.answer(list_of("shop"), [], 9);
        assert_eq!((rig.is_synced(), rig.paths()), (true, String::new()));
    }
}

#[test]
fn a_cache_that_has_missed_a_gain_is_listed_however_warm_the_others_are() {
    let mut rig = Rig::serving(Some(LABEL));
    rig.ownership.step(Order::Acquire(ShardSet::from_iter([Slot::home("blog")]), None), rig.now);
    rig.ownership.step(Order::Revoke, rig.now);
    rig.order(Order::Permit(rig.now + Duration::from_secs(10)));
    assert_eq!(rig.lists(), [Purpose::List(Scope::Names)]);
}

#[test]
fn a_watch_that_expires_after_its_replay_calls_for_a_list() {
    let mut rig = Rig::serving(Some(LABEL));
    rig.show(MAIN, Observation::Applied(pod("shop/b", 6)));
    rig.gain("blog", None);
    rig.show(MAIN, Observation::Applied(pod("shop/b", 6)));
    rig.fail(MAIN, Failure::Expired);
    assert_eq!(rig.lists(), [CLUSTER]);
}
