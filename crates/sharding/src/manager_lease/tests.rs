use super::*;

/// A Lease, a keeper that takes a turn each second, and perhaps a stock manager.
struct Scene {
    keeper: ManagerLeaseKeeper,
    inputs: LeaseInputs,
    lease: ManagerLeaseRecord,
    stock: Option<LeaseObserver>,
    now: Instant,
}

impl Scene {
    fn new(order: Option<LeaseOrder>, stock: bool) -> Self {
        let inputs =
            LeaseInputs { order, standby: false, timers: Timers::default(), service: Service::Whole, hindrance: None };
        let (lease, stock) = (ManagerLeaseRecord::default(), stock.then(LeaseObserver::default));
        Self { keeper: ManagerLeaseKeeper::new("fleet".into()), inputs, lease, stock, now: Instant::now() }
    }

    fn write(&mut self, holder: String, duration: Duration) {
        self.lease.transitions += i32::from(holder != self.lease.record.holder);
        self.lease.record = LeaseRecord { holder, renewal: self.lease.record.renewal + 1, duration };
    }

    fn step(&mut self, fleet_lives: bool) {
        self.now += Duration::from_secs(1);
        let vacancy = self.stock.as_mut().map(|stock| stock.observe("stock", Some(&self.lease.record), self.now));
        if matches!(vacancy, Some(Vacancy::Ours | Vacancy::Free)) {
            self.write("stock".into(), Timers::default().lease());
        }
        if !fleet_lives {
            self.keeper = ManagerLeaseKeeper::new("fleet".into());
        } else if let Some(hold) = self.keeper.turn(Some(&self.lease), self.inputs, self.now) {
            self.write(hold.holder, hold.duration);
            self.lease.history = hold.history;
            self.keeper.note(&self.lease, self.now);
        }
    }

    /// The seconds until `holder` has the Lease, if that is within an hour.
    fn until(&mut self, holder: &str, fleet_lives: bool) -> Option<u32> {
        (1..3600).find(|_| {
            self.step(fleet_lives);
            self.lease.record.holder == holder
        })
    }
}

#[test]
fn only_a_takeover_displaces_stock_and_nobody_acts_until_it_has_stopped() {
    let mut scene = Scene::new(None, true);
    assert_eq!(scene.until("fleet", true), None);
    scene.inputs.order = Some(LeaseOrder::Takeover(1));
    assert_eq!(scene.until("fleet (taking over)", true), Some(1));
    assert_eq!(scene.until("fleet", true), Some(15 + 2));
    assert_eq!(scene.until("stock", true), None);
    scene.inputs.order = Some(LeaseOrder::Handback);
    assert_eq!(scene.until("stock", true), Some(16));
}

#[test]
fn a_new_leader_begins_the_wait_again() {
    let mut scene = Scene::new(Some(LeaseOrder::Takeover(1)), true);
    (0..10).for_each(|_| scene.step(true));
    scene.step(false);
    assert_eq!(scene.until("fleet", true), Some(1 + 15 + 2));
}

#[test]
fn a_standby_fleet_leaves_even_a_free_lease_alone_but_keeps_one_that_it_has() {
    let mut scene = Scene::new(None, false);
    scene.inputs.standby = true;
    assert_eq!(scene.until("fleet", true), None);
    scene.write("fleet".into(), Timers::default().lease());
    assert!(scene.keeper.turn(Some(&scene.lease), scene.inputs, scene.now).is_some());
}

#[test]
fn each_takeover_after_a_death_waits_twice_as_long_until_the_fleet_has_been_well() {
    let mut scene = Scene::new(Some(LeaseOrder::Takeover(1)), true);
    let die_and_return = |scene: &mut Scene| {
        scene.until("fleet", true).unwrap();
        scene.until("stock", false).unwrap();
        scene.until("fleet (taking over)", true).unwrap() - 1
    };
    assert_eq!([(); 3].map(|()| die_and_return(&mut scene)), [15, 30, 60]);
    (0..700).for_each(|_| scene.step(true));
    assert_eq!(die_and_return(&mut scene), 15);
}

#[test]
fn with_no_lifeboat_the_fleet_lets_go_ever_more_rarely() {
    let mut scene = Scene::new(None, false);
    scene.inputs.service = Service::Lacking;
    let spells = [(); 3].map(|()| {
        scene.until("fleet", true).unwrap();
        scene.inputs.standby = true;
        scene.until("fleet (letting go)", true).unwrap()
    });
    assert_eq!(spells, [60, 120, 240]);
}

#[test]
fn a_crash_loop_ends_in_the_lifeboat_however_short_its_lives() {
    for holder in ["fleet", "fleet (taking over)"] {
        for (life, cycle) in [(7, 8), (1, 10), (3, 12)] {
            let mut scene = Scene::new(Some(LeaseOrder::Takeover(1)), true);
            scene.until(holder, true).unwrap();
            scene.inputs.service = Service::Lacking;
            let rescued = (0..300).any(|second| {
                scene.step(second % cycle < life);
                scene.lease.record.holder == "stock"
            });
            assert!(rescued, "{holder}, alive for {life} s in {cycle}");
        }
    }
}

#[test]
fn a_takeover_outwaits_any_timers_that_a_longer_lease_allows() {
    let mut scene = Scene::new(Some(LeaseOrder::Takeover(1)), false);
    scene.write("stock".into(), Duration::from_secs(60));
    assert_eq!(scene.until("fleet (taking over)", true), Some(1));
    assert_eq!(scene.until("fleet", true), Some(60 + 50));
}

#[test]
fn long_lists_never_cost_the_lease_and_a_hindrance_does_once_if_nobody_comes() {
    let mut scene = Scene::new(None, false);
    scene.inputs.service = Service::Listing;
    assert_eq!(scene.until("fleet (letting go)", true), None);
    for (hindrance, seconds) in [(Hindrance::Grave, 60), (Hindrance::Slight, 600)] {
        let mut scene = Scene::new(None, false);
        scene.until("fleet", true).unwrap();
        scene.inputs.hindrance = Some(hindrance);
        assert_eq!(scene.until("fleet (letting go)", true), Some(seconds));
        scene.until("fleet", true).unwrap();
        assert_eq!(scene.until("fleet (letting go)", true), None);
        scene.inputs.service = Service::Lacking;
        assert_eq!(scene.until("fleet (letting go)", true), Some(120));
    }
}

#[test]
fn a_hindered_fleet_leaves_the_lease_with_stock_until_it_can_list() {
    let mut scene = Scene::new(Some(LeaseOrder::Takeover(1)), true);
    scene.until("fleet", true).unwrap();
    scene.inputs.hindrance = Some(Hindrance::Grave);
    scene.until("stock", true).unwrap();
    assert_eq!(scene.until("fleet (taking over)", true), None);
    scene.inputs.hindrance = None;
    assert_eq!(scene.until("fleet (taking over)", true), Some(1));
}
