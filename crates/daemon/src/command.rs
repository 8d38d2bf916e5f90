//! The subcommands that run a coordinator, a worker or both, and how their command lines are read.

use std::ffi::OsString;

use clap::{ArgMatches, Command, CommandFactory, FromArgMatches, Parser, Subcommand, error::ErrorKind};

use crate::{
    alias,
    flags::{self, CoordinatorFlags, FleetFlags, ProcessFlags, WorkerFlags},
    secure::FlagValues,
    serve, stock,
};

// No doc comment: clap would show it as the help of the command into which this is flattened.
#[derive(Subcommand)]
#[allow(missing_docs, reason = "each type says what it holds")]
pub enum Daemon {
    /// Run a coordinator, which divides the shards among the workers
    Coordinator {
        #[command(flatten)]
        process: ProcessFlags,
        #[command(flatten)]
        coordinator: CoordinatorFlags,
    },
    /// Run a worker, which runs the controllers for its shards
    Worker {
        #[command(flatten)]
        process: ProcessFlags,
        #[command(flatten)]
        worker: Box<WorkerFlags>,
    },
    /// Run a coordinator and a worker in one process; several of these form a fleet
    Standalone {
        #[command(flatten)]
        process: ProcessFlags,
        #[command(flatten)]
        coordinator: CoordinatorFlags,
        #[command(flatten)]
        worker: Box<WorkerFlags>,
    },
}

impl Daemon {
    /// Takes from `matches` what the flags' own types cannot hold. Returns a warning for each flag that will have no
    /// effect, or else why one is refused.
    pub fn review(&mut self, matches: &ArgMatches) -> Result<Vec<String>, clap::Error> {
        let (worker, replaces_stock) = match self {
            Self::Coordinator { .. } => return Ok(Vec::new()),
            Self::Worker { worker, .. } => (worker, false),
            Self::Standalone { worker, process, .. } => (worker, !process.shadow),
        };
        let own = matches.subcommand().map_or(matches, |(_, own)| own);
        worker.given = flags::shared_by_workers(own);
        worker.values = FlagValues::new(&Arguments::command(), matches);
        stock::review(own, serve::default_secure_port(replaces_stock))
            .map_err(|refusal| clap::Error::raw(ErrorKind::InvalidValue, refusal + "\n"))
    }

    /// Starts the logs with these `warnings`, and serves until a signal or a failure.
    pub async fn run(self, fleet: &FleetFlags, warnings: &[String]) -> anyhow::Result<()> {
        let (process, coordinator, worker) = match self {
            Self::Coordinator { process, coordinator } => (process, Some(coordinator), None),
            Self::Worker { process, worker } => (process, None, Some(*worker)),
            Self::Standalone { process, coordinator, worker } => (process, Some(coordinator), Some(*worker)),
        };
        process.logs.start();
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        serve::run(fleet, process, coordinator, worker).await
    }
}

/// Matches `words` against a `command` that includes [`Daemon`]'s. It takes Go's spellings, and stock's name as the
/// program's.
pub fn parse(mut command: Command, words: impl IntoIterator<Item = OsString>) -> Result<ArgMatches, clap::Error> {
    let mut words = Vec::from_iter(stock::respell(words));
    if words.first().is_some_and(|program| alias::is_called(program, alias::NAME)) {
        command = alias::adapt(command, &mut words);
    }
    command.try_get_matches_from(words)
}

/// The warnings that a worker would give for `flag`, or else why it would refuse to start.
pub fn check_worker_flag(flag: &str) -> Result<Vec<String>, clap::Error> {
    Arguments::read(["shoal", "worker", flag].map(Into::into)).map(|(_, warnings)| warnings)
}

/// The `shoal` command without its admin subcommands.
#[derive(Parser)]
#[command(name = "shoal", version, propagate_version = true, args_override_self = true)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    pub daemon: Daemon,
    #[command(flatten)]
    fleet: FleetFlags,
}

impl Arguments {
    pub fn read(words: impl IntoIterator<Item = OsString>) -> Result<(Self, Vec<String>), clap::Error> {
        let matches = parse(Self::command(), words)?;
        let mut arguments = Self::from_arg_matches(&matches)?;
        let warnings = arguments.daemon.review(&matches)?;
        Ok((arguments, warnings))
    }
}
