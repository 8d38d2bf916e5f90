//! Whichever write of a controller is refused, or loses its reply, every step still ends as it does without the fault.
//!
//! Each controller's scenario is played with the fault striking the first attempt at every one of its writes. With
//! `SHOAL_SWEEP=each` it is also played once for each write, with the fault striking only that.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use shoal_conformance::{Portrait, Rig, Space, all_of, setting};
use shoal_testbed::{Fault, Injection, Proxy, Requests};

use crate::scenarios::{self, CLEANERS, KEEPERS, Scenario};

/// The runtime hands a 403 straight to the controller, and sends a write again when its reply is lost.
const FAULTS: [Fault; 2] = [Fault::Status(403), Fault::LoseReply];
/// A run mostly waits for its namespace to be still, so this many keep two cores busy.
const RUNS_AT_ONCE: usize = 24;
/// Making one of these twice would do harm even if it were put right afterwards.
const COUNTED_KINDS: [&str; 4] = ["Pod", "Job", "ReplicaSet", "ControllerRevision"];

/// A verb and a resource.
type Write = (&'static str, String);

/// What a scenario does when nothing goes wrong.
struct Baseline {
    scenario: &'static Scenario,
    portraits: Vec<Portrait>,
    made: [usize; COUNTED_KINDS.len()],
    writes: BTreeMap<Write, usize>,
}

struct Trial<'a> {
    baseline: &'a Baseline,
    target: Target<'a>,
    fault: Fault,
}

#[derive(Clone, Copy, Debug)]
enum Target<'a> {
    EveryWrite,
    /// Counting from 1.
    Nth(usize, &'a Write),
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it takes long"]
async fn any_one_write_may_fail() -> Result<()> {
    let singly = match setting("SHOAL_SWEEP").as_deref() {
        None => false,
        Some("each") => true,
        Some(other) => bail!("SHOAL_SWEEP is {other:?}; set it to each, or leave it unset"),
    };
    let rig = &Rig::start().await?;
    let (_fleet, proxy) = &rig.start_proxied_fleet().await?;
    // The cleaners spend most of their time waiting, which the others can use.
    let (cleaners, keepers) = tokio::join!(sweep(rig, proxy, CLEANERS, singly), sweep(rig, proxy, KEEPERS, singly));
    ensure!(keepers? + cleaners? > 0, "SHOAL_CONTROLLERS names no controller");
    Ok(())
}

/// Returns the number of trials.
async fn sweep(rig: &Rig, proxy: &Proxy, among: &'static [Scenario], singly: bool) -> Result<usize> {
    let clean_runs = scenarios::chosen(among).into_iter().map(|scenario| Baseline::record(rig, proxy, scenario));
    let baselines = all_of(RUNS_AT_ONCE, clean_runs).await?;

    let trials: Vec<_> = baselines.iter().flat_map(|baseline| baseline.trials(singly)).collect();
    let runs = trials.iter().enumerate().map(|(index, trial)| trial.run(rig, proxy, index));
    let hits = all_of(RUNS_AT_ONCE, runs).await?;

    // How many writes are merged depends on timing, so a run may end before a fault is due.
    for Baseline { scenario: Scenario { controller, .. }, writes, .. } in &baselines {
        let own = trials.iter().zip(&hits).filter(|(trial, _)| trial.baseline.scenario.controller == *controller);
        let (planned, struck) = own.fold((0, 0), |sum, (trial, hits)| (sum.0 + trial.planned_hits(), sum.1 + hits));
        println!("{controller}: {struck} faults struck, of about {planned} planned for {writes:?}");
        ensure!(struck * 2 > planned, "most faults missed {controller}");
    }
    Ok(trials.len())
}

impl Baseline {
    async fn record(rig: &Rig, proxy: &Proxy, scenario: &'static Scenario) -> Result<Self> {
        let space = Space::create(rig, &format!("{}-clean", scenario.controller)).await?;
        let portraits = rig.explain(space.name(), space.play(&(scenario.steps)()).await)?;
        let mut writes = BTreeMap::new();
        for request in proxy.seen(writes_of(scenario, space.name())) {
            *writes.entry((request.verb, request.resource)).or_default() += 1;
        }
        ensure!(!writes.is_empty(), "{} wrote nothing as {}", scenario.controller, scenario.account);
        Ok(Self { scenario, portraits, made: COUNTED_KINDS.map(|kind| space.made(kind)), writes })
    }

    fn trials(&self, singly: bool) -> impl Iterator<Item = Trial<'_>> {
        let writes = self.writes.iter().filter(move |_| singly);
        let singles = writes.flat_map(|(write, &count)| (1..=count).map(move |nth| Target::Nth(nth, write)));
        let targets = std::iter::once(Target::EveryWrite).chain(singles);
        targets.flat_map(move |target| FAULTS.map(|fault| Trial { baseline: self, target, fault }))
    }
}

impl Trial<'_> {
    /// Says how often the fault struck.
    async fn run(&self, rig: &Rig, proxy: &Proxy, index: usize) -> Result<usize> {
        let Self { baseline: Baseline { scenario, portraits, made, .. }, target, fault } = self;
        let namespace = format!("{}-{index}", scenario.controller);
        let injection = self.inject(proxy, writes_of(scenario, &namespace));
        let outcome = async {
            let space = Space::create(rig, &namespace).await?;
            space.replay(&(scenario.steps)(), portraits).await?;
            for (kind, needed) in COUNTED_KINDS.iter().zip(made) {
                ensure!(space.made(kind) <= *needed, "it made {} of kind {kind}, not {needed}", space.made(kind));
            }
            Ok(injection.hits())
        };
        (rig.explain(&namespace, outcome.await))
            .with_context(|| format!("{}, with {fault:?} on {target:?}", scenario.controller))
    }

    fn inject(&self, proxy: &Proxy, writes: Requests) -> Injection {
        match self.target {
            Target::EveryWrite => proxy.inject(first_attempts(writes), self.fault),
            Target::Nth(nth, (verb, resource)) => {
                proxy.inject_nth(nth, writes.verb(verb).resource(resource), self.fault)
            }
        }
    }

    fn planned_hits(&self) -> usize {
        match self.target {
            Target::EveryWrite => self.baseline.writes.values().sum(),
            Target::Nth(..) => 1,
        }
    }
}

/// Of the requests with one verb and one path, every other, so that each retry gets through.
fn first_attempts(writes: Requests) -> Requests {
    let awaiting_retry = Mutex::new(HashSet::new());
    writes.when(move |request| {
        let (mut awaiting_retry, write) = (awaiting_retry.lock(), (request.verb, request.uri.clone()));
        !awaiting_retry.remove(&write) && awaiting_retry.insert(write)
    })
}

/// Events are left out, since they may be lost.
fn writes_of(scenario: &Scenario, namespace: &str) -> Requests {
    let namespace = namespace.to_owned();
    Requests::writes()
        .impersonating(&format!("system:serviceaccount:kube-system:{}", scenario.account))
        .when(move |request| request.resource != "events" && [&request.namespace, &request.name].contains(&&namespace))
}
