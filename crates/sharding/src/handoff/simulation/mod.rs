//! The protocol's state machines alone, replayed from a seed, against what `shoal-simulation` cannot afford or bring
//! about: a hundred workers, stock, deposed leaders, old copies of the plan, and messages that are lost, repeated or reordered.
//!
//! Each process here drives its state machines as the real one does. No two may ever have the right to write one object.

mod admin;
mod coordinator;
mod network;
mod objects;
mod poison;
mod rights;
mod server;
mod stock;
mod tests;
mod worker;

use std::time::Duration;

use shoal_seams::Instant;

use self::{
    admin::Admin,
    coordinator::Coordinator,
    network::{Message, Network},
    objects::Objects,
    server::Server,
    stock::Stock,
    worker::Worker,
};
use crate::Timers;

const FLEET: &str = "fleet";
const STEP: Duration = Duration::from_millis(250);

const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// What a run has, beside the faults of processes and messages, drains, splits and merges that every run has.
#[derive(Clone, Copy, Debug)]
struct Scenario {
    workers: usize,
    /// There is an admission fence, and not just the timer.
    fence: bool,
    /// Stock contends for the manager Lease, and the administrator hands it back and forth.
    stock: bool,
    /// The plan is deleted, or an old copy is put back.
    plan_loss: bool,
    /// Workers replace their controllers, as for another version of Kubernetes.
    upgrades: bool,
    /// A namespace kills each worker that works on it, and workers stall.
    poison: bool,
    sabotage: Option<Sabotage>,
}

/// A safeguard that is left out of the way in which the real state machines are driven.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Sabotage {
    /// A coordinator calls the fence enforced as soon as it is stored.
    ClaimFenceEarly,
    /// A coordinator stores plans over whatever is there.
    SkipCompareAndSwap,
    /// A worker writes on after its permit has run out.
    OutlastPermit,
    /// The administrator releases the manager Lease without waiting for the workers to stop.
    HandBackEarly,
}

/// A promise that was broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Violation {
    /// Two workers could each have had a write of one object admitted at the same moment.
    TwoOwners,
    TogetherWithStock,
    Unsettled,
}

/// What happened, to show that a run was not too tame to mean anything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Tally {
    failovers: usize,
    unsettled_releases: usize,
    layouts_followed: usize,
    changes_of_controllers: usize,
    /// The steps in which stock acted, after the fleet had.
    steps_of_stock: usize,
    rebuilds: usize,
    deaths_by_poison: usize,
    stalls: usize,
}

/// Time, chance, and all that processes share.
struct Env {
    scenario: Scenario,
    timers: Timers,
    now: Instant,
    random: shoal_seams::Rng,
    hostile: bool,
    server: Server,
    network: Network,
    tally: Tally,
}

impl Env {
    /// True once in `odds` times, until the faults stop.
    fn fault(&mut self, odds: u64) -> bool {
        self.hostile && self.random.u64(..odds) == 0
    }

    /// True about once in so many seconds, for something that is asked at each step.
    fn fault_every(&mut self, seconds: u64) -> bool {
        self.fault(secs(seconds).div_duration_f64(STEP) as u64)
    }

    /// Some time from now to `longest` from now.
    fn within(&mut self, longest: Duration) -> Instant {
        self.now + longest.mul_f64(self.random.f64())
    }

    /// Now, except that once in `odds` times it is up to `longest` later.
    fn perhaps_late(&mut self, odds: u64, longest: Duration) -> Instant {
        if self.fault(odds) { self.within(longest) } else { self.now }
    }

    fn sabotaged(&self, sabotage: Sabotage) -> bool {
        self.scenario.sabotage == Some(sabotage)
    }

    fn send(&mut self, message: Message) {
        let copies = if self.fault(8) { 0 } else { 1 + usize::from(self.fault(8)) };
        for message in std::iter::repeat_n(message, copies) {
            let arrives = self.perhaps_late(10, secs(1)).max(self.perhaps_late(30, secs(20)));
            self.network.post(arrives, message);
        }
    }
}

struct World {
    env: Env,
    /// The first is elected. The second has been deposed, and has yet to find out.
    coordinators: [Option<Coordinator>; 2],
    next_election: Instant,
    workers: Vec<Worker>,
    stock: Option<Stock>,
    admin: Admin,
    /// The objects that exactly one worker can write.
    served: Objects,
}

impl World {
    fn new(scenario: Scenario, seed: u64) -> Self {
        let now = Instant::now();
        let mut env = Env {
            scenario,
            timers: Timers::default(),
            now,
            random: shoal_seams::Rng::with_seed(seed),
            hostile: false,
            server: Server::new(),
            network: Network::default(),
            tally: Tally::default(),
        };
        let workers = (0..scenario.workers).map(|index| Worker::start(index, &mut env)).collect();
        let (stock, admin) = (scenario.stock.then(|| Stock::start(now)), Admin::default());
        Self { env, coordinators: [None, None], next_election: now, workers, stock, admin, served: 0 }
    }

    /// Lets faults happen for `time`.
    fn suffer(&mut self, time: Duration) -> Result<(), Violation> {
        self.env.hostile = true;
        self.pass(time)
    }

    fn pass(&mut self, time: Duration) -> Result<(), Violation> {
        let end = self.env.now + time;
        while self.env.now < end {
            self.step()?;
        }
        Ok(())
    }

    /// Stops the faults, and runs until the fleet serves everything with no move pending.
    fn settle(&mut self) -> Result<(), Violation> {
        // Time for the fleet to let go of the Lease, wait for stock, and take it back.
        let deadline = self.env.now + self.env.timers.patience() * 3;
        self.env.hostile = false;
        self.admin.want_the_fleet();
        while self.env.now < deadline {
            self.step()?;
            if let [Some(leader), None] = &self.coordinators
                && self.served == objects::ALL
                && leader.is_settled(&self.env)
            {
                return Ok(());
            }
        }
        Err(Violation::Unsettled)
    }

    fn step(&mut self) -> Result<(), Violation> {
        self.env.now += STEP;
        self.env.server.enforce(self.env.now);
        self.elect();
        self.admin.step(&mut self.env, &mut self.coordinators, &self.workers);
        for coordinator in self.coordinators.iter_mut().flatten() {
            coordinator.step(&mut self.env);
        }
        self.deliver();
        for worker in &mut self.workers {
            if let Some(instance) = worker.step(&mut self.env) {
                self.coordinators.iter_mut().flatten().for_each(|it| it.closed(instance, self.env.now));
            }
        }
        self.deliver();
        self.check()
    }

    fn elect(&mut self) {
        let env = &mut self.env;
        // Only a leader that knew a later plan can tell an old copy from the real one.
        if env.server.is_rolled_back() {
            return;
        }
        self.coordinators[1].take_if(|deposed| deposed.has_stepped_down(env.now));
        if env.fault_every(90) {
            self.coordinators[0] = None;
            self.next_election = env.within(secs(15));
        } else if env.fault_every(60) {
            self.coordinators[1] = self.coordinators[0].take().map(|it| it.deposed(env.within(secs(20))));
        }
        if self.coordinators[0].is_none() && self.next_election <= env.now {
            self.coordinators[0] = Some(Coordinator::take_up(env));
        }
    }

    fn deliver(&mut self) {
        let env = &mut self.env;
        for message in env.network.arrivals(env.now, &mut env.random) {
            match message {
                Message::Report(profile, report, load_report) => {
                    // While two lead, a worker may have found either.
                    let seat = usize::from(self.coordinators[1].is_some() && env.random.bool());
                    if let Some(coordinator) = &mut self.coordinators[seat] {
                        coordinator.hear(&profile, report, load_report, env);
                    }
                }
                Message::Working(instance, working) => {
                    if let Some(coordinator) = &mut self.coordinators[0] {
                        coordinator.leader.working(instance, working.namespaces);
                        env.send(Message::Noted(instance, working.serial));
                    }
                }
                Message::Noted(instance, serial) => {
                    if let Some(worker) = self.workers.iter_mut().find(|worker| worker.instance() == instance) {
                        worker.reconciles.turnstile.noted(serial);
                    }
                }
                Message::Grant(instance, grant) => {
                    if let Some(worker) = self.workers.iter_mut().find(|worker| worker.instance() == instance) {
                        worker.follow(grant, env);
                    }
                }
            }
        }
    }

    /// Even a frozen worker counts, as it could wake at any moment.
    fn check(&mut self) -> Result<(), Violation> {
        let env = &mut self.env;
        let stock_acts = self.stock.as_mut().is_some_and(|stock| stock.step(env));
        self.served = 0;
        for worker in &self.workers {
            let writable = worker.writable(env);
            if stock_acts && writable != 0 {
                return Err(Violation::TogetherWithStock);
            } else if self.served & writable != 0 {
                return Err(Violation::TwoOwners);
            }
            self.served |= writable;
        }
        env.tally.steps_of_stock += usize::from(stock_acts && env.hostile);
        Ok(())
    }
}
