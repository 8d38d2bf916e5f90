//! Runs each scenario on a thread and a runtime of its own, as many at once as there are cores.

use std::{
    cell::RefCell,
    fmt,
    sync::{
        Once,
        atomic::{AtomicUsize, Ordering},
        mpsc,
    },
    thread,
    time::Duration,
};

use jiff::{Timestamp, civil::date, tz::TimeZone};
use tokio::{
    runtime::{Builder, RngSeed},
    task::LocalSet,
};
use tracing_subscriber::{EnvFilter, fmt::format::Writer, util::SubscriberInitExt};

use crate::{scenario::Scenario, trace::Trace, world};

/// A run takes seconds. One that takes this long is spinning, which a paused clock cannot show.
const LONGEST_RUN: Duration = Duration::from_secs(300);

thread_local! {
    /// Tokio and the controllers' runner survive a panic, but a run must not.
    static PANIC: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// Those of `SHOAL_SEEDS`, such as `7,20..30`.
pub fn chosen_seeds() -> Option<Vec<u64>> {
    let number = |text: &str| text.trim().parse::<u64>().expect("SHOAL_SEEDS must look like 7,20..30");
    let range = |part: &str| match part.split_once("..") {
        Some((start, end)) => number(start)..number(end),
        None => number(part)..number(part) + 1,
    };
    Some(std::env::var("SHOAL_SEEDS").ok()?.split(',').flat_map(range).collect())
}

/// Returns what `keep` takes from the trace of each run, in no order. Panics if any run breaks a promise.
pub fn run_all<T: Send>(scenarios: &[Scenario], keep: fn(Trace) -> T) -> Vec<T> {
    let (next, (report, outcomes)) = (AtomicUsize::new(0), mpsc::channel());
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some(scenario) = scenarios.get(next.fetch_add(1, Ordering::Relaxed)) {
                    let outcome = run_apart(scenario.clone()).map(keep);
                    let outcome = outcome.inspect_err(|cause| eprintln!("{scenario}: {cause}"));
                    report.send(outcome.map_err(|_| scenario.seed)).expect("the receiver outlives the scope");
                }
            });
        }
    });
    let (mut kept, mut failed) = (Vec::new(), Vec::new());
    outcomes.try_iter().for_each(|outcome| outcome.map_or_else(|seed| failed.push(seed), |it| kept.push(it)));
    failed.sort_unstable();
    if let Some(seed) = failed.first() {
        let test = thread::current().name().unwrap_or_default().to_owned();
        panic!(
            "{} of {} runs failed, with seeds {failed:?}. To see the log of one:\n  SHOAL_SEEDS={seed} \
             RUST_LOG=simulation=debug,shoal=debug cargo test --workspace --test simulation -- \
             --include-ignored --exact {test}",
            failed.len(),
            scenarios.len(),
        );
    }
    kept
}

/// The seams, and the executor's measure of latency, belong to a thread.
fn run_apart(scenario: Scenario) -> Result<Trace, String> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let print = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            PANIC.set(Some(panic.to_string()));
            print(panic);
        }));
    });
    let (report, outcome) = mpsc::channel();
    thread::spawn(move || {
        let outcome = run(&scenario);
        report.send(PANIC.take().map_or(outcome, Err)).ok();
    });
    outcome.recv_timeout(LONGEST_RUN).unwrap_or_else(|cause| Err(format!("the run gave no result: {cause}")))
}

fn run(scenario: &Scenario) -> Result<Trace, String> {
    let _log = EnvFilter::try_from_default_env().ok().map(|filter| {
        let clock: fn(&mut Writer<'_>) -> fmt::Result = |out| write!(out, "{:.3}", shoal_seams::now());
        let log = tracing_subscriber::fmt().with_env_filter(filter).with_timer(clock).with_ansi(false);
        log.with_test_writer().finish().set_default()
    });
    let choices = RngSeed::from_bytes(&scenario.seed.to_le_bytes());
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).rng_seed(choices).build();
    LocalSet::new().block_on(&runtime.expect("a runtime with no I/O needs nothing of the system"), async {
        shoal_seams::simulate(scenario.seed, start());
        world::run(scenario).await
    })
}

fn start() -> Timestamp {
    date(2030, 1, 1).to_zoned(TimeZone::UTC).expect("the date is in range").timestamp()
}
