//! Runs many async tests at once on one shared cluster, each in a namespace of its own.
//!
//! A test binary sets `harness = false`, and lists each module's tests with [`tests!`](crate::tests):
//!
//! ```no_run
//! use shoal_testbed::harness::prelude::*;
//!
//! async fn a_deployment_makes_its_pods(t: Context) -> Result<()> {
//!     t.create(fixtures::deployment("web", 2)).await?;
//!     t.wait_count("pods", "app=web", 2).await?;
//!     Ok(())
//! }
//!
//! fn main() -> std::process::ExitCode {
//!     shoal_testbed::harness::run(Setup::default(), [tests![a_deployment_makes_its_pods]])
//! }
//! ```

mod context;
mod profile;
mod stage;

use std::panic::AssertUnwindSafe;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow};
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use libtest_mimic::{Arguments, Trial};
use tokio::sync::{OnceCell, RwLock, watch};

pub use self::context::Context;
pub use self::profile::Profile;
pub use self::stage::Setup;
use self::stage::Stage;
use crate::{Assets, ManagerKind};

/// What nearly every test module needs.
pub mod prelude {
    pub use std::time::Duration;

    pub use anyhow::{Context as _, Result, bail, ensure};
    pub use serde_json::{Value, json};

    pub use super::{Context, Profile, Setup, Test};
    pub use crate::fixtures::{self, Json};
    pub use crate::{BEHAVIOR_ANNOTATION, Cascade, consistently, eventually, eventually_within, status_code, tests};
}

/// Tests mostly wait, so this many fit on even two cores. Twice as many saturate the API server. `--test-threads` overrides it.
const CONCURRENT_TESTS: usize = 10;
/// Ends a test that hangs outside any wait of its own. Several failed waits in a row would still fit.
const TEST_TIMEOUT: Duration = Duration::from_secs(300);

/// Lists the tests of a module. Each is an `async fn(Context) -> anyhow::Result<()>`.
///
/// `#[alone]`, `#[slow]`, `#[since(36)]` and so on before a name call those methods of [`Test`](crate::harness::Test).
#[macro_export]
macro_rules! tests {
    ($($(#[$option:ident $(($value:literal))?])* $test:ident),* $(,)?) => {
        vec![$($crate::harness::Test::new(concat!(module_path!(), "::", stringify!($test)), $test)$(.$option($($value)?))*),*]
    };
}

type Body = Box<dyn FnOnce(Context) -> LocalBoxFuture<'static, Result<()>> + Send>;

/// One test.
pub struct Test {
    name: String,
    alone: bool,
    /// The oldest minor version of the server for it, and of stock.
    since: u16,
    stock_since: u16,
    slow: bool,
    /// What it is listed as, beside its name.
    kind: &'static str,
    profile: Option<&'static Profile>,
    body: Body,
}

impl Test {
    /// `path` starts with the name of the test binary, which is dropped.
    pub fn new<F>(path: &str, body: impl FnOnce(Context) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<()>> + 'static,
    {
        let name = path.split_once("::").map_or(path, |(_, name)| name).to_owned();
        Self {
            name,
            alone: false,
            since: 0,
            stock_since: 0,
            slow: false,
            kind: "",
            profile: None,
            body: Box::new(|context| body(context).boxed_local()),
        }
    }

    /// Runs it while no other test runs. It must leave the cluster and the manager working.
    #[must_use]
    pub fn alone(self) -> Self {
        Self { alone: true, ..self }
    }

    /// Reports it as ignored under any other manager.
    #[must_use]
    pub fn shoal_only(self) -> Self {
        self.stock_since(u16::MAX)
    }

    /// Reports it as ignored on a server before 1.`minor`.
    #[must_use]
    pub fn since(self, minor: u16) -> Self {
        Self { since: minor, ..self }
    }

    /// Reports it as ignored under a stock before 1.`minor`.
    #[must_use]
    pub fn stock_since(self, minor: u16) -> Self {
        Self { stock_since: minor, ..self }
    }

    /// Runs it only under `--ignored` or `--include-ignored`.
    #[must_use]
    pub fn slow(self) -> Self {
        Self { slow: true, ..self }
    }

    /// Like [`Test::slow`], for one that needs nothing but time. The filter `[long]` picks all of these.
    #[must_use]
    pub fn long(self) -> Self {
        Self { kind: "long", ..self.slow() }
    }

    fn fits(&self, manager: Option<ManagerKind>, minor: u16) -> bool {
        minor >= self.since && (manager == Some(ManagerKind::Shoal) || minor >= self.stock_since)
    }

    fn profile(&self) -> &'static Profile {
        self.profile.unwrap_or(&Profile::PLAIN)
    }
}

/// Runs the tests that the command line selects. Each cluster starts with the first of its tests.
pub fn run(setup: Setup, modules: impl IntoIterator<Item = Vec<Test>>) -> ExitCode {
    try_run(setup, modules.into_iter().flatten().collect()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn try_run(setup: Setup, mut tests: Vec<Test>) -> Result<ExitCode> {
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(CONCURRENT_TESTS);
    // Several areas in one run share a cluster.
    if let Some(filters) = arguments.filter.take_if(|filter| filter.contains(',')) {
        tests.retain(|test| filters.split(',').any(|filter| test.name.contains(filter)));
    }
    let manager = setup.chosen_manager()?;
    let runtime = tokio::runtime::Runtime::new()?;
    let minor = runtime.block_on(Assets::find())?.minor()?;
    if arguments.ignored || arguments.include_ignored {
        tests.retain(|test| test.fits(manager, minor));
    }

    let mut suites: Vec<Arc<Suite>> = Vec::new();
    for profile in tests.iter().map(Test::profile) {
        if suites.iter().all(|suite| suite.profile.name != profile.name) {
            suites.push(Arc::new(Suite {
                setup: setup.clone(),
                manager,
                profile,
                earlier: suites.iter().map(|suite| suite.alive.subscribe()).collect(),
                stage: OnceCell::new(),
                floor: RwLock::new(()),
                alive: watch::Sender::new(()),
            }));
        }
    }

    // Only its trials hold a suite, so it ends with the last of them. They start in order, so none waits for a later one.
    tests.sort_by_key(|test| test.alone);
    let mut trials = Vec::new();
    for suite in suites {
        for test in tests.extract_if(.., |test| test.profile().name == suite.profile.name) {
            let (index, suite, runtime) = (trials.len(), suite.clone(), runtime.handle().clone());
            let is_ignored = test.slow || !test.fits(manager, minor);
            let (name, kind) = (test.name.clone(), test.kind);
            let trial = Trial::test(name, move || Ok(runtime.block_on(suite.run(index, test))?));
            trials.push(trial.with_kind(kind).with_ignored_flag(is_ignored));
        }
    }
    Ok(libtest_mimic::run(&arguments, trials).exit_code())
}

/// The tests of one profile.
struct Suite {
    setup: Setup,
    manager: Option<ManagerKind>,
    profile: &'static Profile,
    earlier: Vec<watch::Receiver<()>>,
    stage: OnceCell<Result<Arc<Stage>>>,
    /// Shared by ordinary tests, and held outright by one that runs alone.
    floor: RwLock<()>,
    /// Never sends. It is dropped after the stage, which lets later suites start.
    alive: watch::Sender<()>,
}

impl Suite {
    async fn run(&self, index: usize, test: Test) -> Result<(), String> {
        for mut earlier in self.earlier.clone() {
            while earlier.changed().await.is_ok() {}
        }
        let stage = self.stage.get_or_init(|| Stage::start(&self.setup, self.manager, self.profile)).await;
        let stage = stage.as_ref().map_err(|error| format!("the shared cluster did not start: {error:#}"))?;
        let _floor = match test.alone {
            true => (None, Some(self.floor.write().await)),
            false => (Some(self.floor.read().await), None),
        };

        let namespace = namespace_name(index, &test.name);
        let outcome = async {
            let context = Context::enter(stage.clone(), &namespace).await?;
            let body = AssertUnwindSafe((test.body)(context.clone())).catch_unwind();
            let outcome = match tokio::time::timeout(TEST_TIMEOUT, body).await {
                Ok(Ok(outcome)) => outcome,
                Ok(Err(panic)) => Err(anyhow!("panicked: {}", panic_message(&*panic))),
                Err(_) => Err(anyhow!("still running after {TEST_TIMEOUT:?}")),
            };
            let left = context.leave().await.context("cannot clean up after the test");
            stage.check().and(outcome).and(left)
        };
        outcome.await.map_err(|error| format!("{error:#}\n{}", stage.log_tails(&namespace)))
    }
}

fn panic_message(panic: &(dyn std::any::Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("with no message")
}

/// Unique by its index, and short enough that a test can build other names on it.
fn namespace_name(index: usize, test: &str) -> String {
    const LONGEST_HINT: usize = 32;
    let function = test.rsplit("::").next().unwrap_or_default();
    let letter = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' };
    let hint: String = function.chars().take(LONGEST_HINT).map(letter).collect();
    format!("t{index}-{hint}").trim_end_matches('-').to_owned()
}
