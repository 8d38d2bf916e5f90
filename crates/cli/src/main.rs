//! The `shoal` command.

mod admin;
mod completion;
#[cfg(feature = "demo")]
mod demo;
mod hook;

use std::{ffi::OsStr, process::ExitCode};

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand, error::ErrorKind};
use shoal_daemon::{
    Daemon, FleetFlags,
    alias::{self, is_called},
};

use crate::admin::{DoctorFlags, Format, Subject, TopFlags, UnlabelFlags, Waiting, Watching};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A sharded kube-controller-manager: a fleet in which every replica works.
#[derive(Parser)]
#[command(version, propagate_version = true, args_override_self = true)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten, next_help_heading = "Fleet")]
    fleet: FleetFlags,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Daemon(Daemon),
    /// Take a tour of a fleet on a local cluster, which then stays up for kubectl
    #[cfg(feature = "demo")]
    Demo {
        /// Stop after the tour
        #[arg(long)]
        exit: bool,
    },
    /// Run one of the Helm chart's hooks
    #[command(hide = true, subcommand)]
    Hook(hook::Hook),
    /// Show the state of the fleet
    Status {
        /// Exit with 3 unless the fleet is settled
        #[arg(long, conflicts_with = "watch")]
        check: bool,
        #[command(flatten)]
        watching: Watching,
    },
    /// List the workers
    Workers(Watching),
    /// List the shards, and who serves each
    Shards(Watching),
    /// Show workers, slots, queues and moves as they change
    Top(TopFlags),
    /// Say which worker serves an object
    Locate {
        #[command(flatten)]
        subject: Subject,
        #[command(flatten)]
        format: Format,
    },
    /// Say why nothing is happening to an object: its worker, last reconcile, last error and next retry
    Explain {
        #[command(flatten)]
        subject: Subject,
        #[command(flatten)]
        format: Format,
    },
    /// Say what a fleet with --shadow would write, and what it costs
    Shadow(Format),
    /// Look for faults in the cluster and the fleet, installed or not, and give their cures
    Doctor(DoctorFlags),
    /// Move a worker's shards to the others, and give it no more
    Drain {
        /// The worker's name
        worker: String,
        #[command(flatten)]
        waiting: Waiting,
    },
    /// Give a drained or stalled worker its share again
    Undrain {
        /// The worker's name
        worker: String,
        #[command(flatten)]
        waiting: Waiting,
    },
    /// Serve an isolated namespace again, without waiting out its back-off
    Retry {
        /// The namespace
        #[arg(value_name = "NAMESPACE", value_parser = shoal_daemon::namespace)]
        name: String,
        #[command(flatten)]
        format: Format,
    },
    /// Relieve overloaded workers now
    Rebalance {
        /// Only print the moves and their effect
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        waiting: Waiting,
    },
    /// Spread a namespace's workloads over all workers
    Split {
        /// The namespace
        #[arg(value_name = "NAMESPACE", value_parser = shoal_daemon::namespace)]
        name: String,
        #[command(flatten)]
        waiting: Waiting,
    },
    /// Bring a split namespace back to one worker
    Merge {
        /// The namespace
        #[arg(value_name = "NAMESPACE", value_parser = shoal_daemon::namespace, required_unless_present = "all")]
        name: Option<String>,
        /// End sharding by object; namespaces that were split by name stay so
        #[arg(long, conflicts_with = "name")]
        all: bool,
        #[command(flatten)]
        waiting: Waiting,
    },
    /// Take the cluster from kube-controller-manager, which takes over again if the fleet fails
    Takeover {
        /// Go ahead even if a controller would go unserved, stock has other flags, or the API server's version is
        /// untested
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        waiting: Waiting,
    },
    /// Give the cluster back to kube-controller-manager, and stand by
    Handback(Waiting),
    /// Stop one controller or all, and keep kube-controller-manager out meanwhile
    Pause {
        /// The controller [default: all]
        controller: Option<String>,
        #[command(flatten)]
        waiting: Waiting,
    },
    /// Start what was paused
    Resume {
        /// The controller [default: all]
        controller: Option<String>,
        #[command(flatten)]
        waiting: Waiting,
    },
    /// Take the slot label off every object, once the fleet has handed back
    Unlabel(UnlabelFlags),
    /// Print the release of this command and of the fleet, and the API server's version
    Version {
        /// Only this command's, which needs no cluster
        #[arg(long)]
        client: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Print a script that has a shell complete these commands
    #[command(alias = "completions")]
    Completion {
        /// The shell
        shell: clap_complete::Shell,
    },
}

/// The exit code of a command that did its work, and whose answer is no.
const UNMET: u8 = 3;

impl Arguments {
    /// Parses the command line of `program`, and returns a warning for each flag that will have no effect.
    fn read(program: &OsStr) -> Result<(Self, Vec<String>), clap::Error> {
        let mut command = Self::command();
        if is_called(program, completion::PLUGIN) {
            command = command.bin_name("kubectl shoal");
        }
        let matches = shoal_daemon::parse(command, std::env::args_os())?;
        let mut arguments = Self::from_arg_matches(&matches)?;
        if let Command::Pause { controller: Some(name), .. } | Command::Resume { controller: Some(name), .. } =
            &mut arguments.command
        {
            let refusal =
                |cause| clap::Error::raw(ErrorKind::InvalidValue, format!("invalid value {name:?}: {cause}\n"));
            *name = admin::controller(name, &arguments.fleet.fleet).map_err(refusal)?;
        }
        if let Command::Locate { subject, .. } | Command::Explain { subject, .. } = &arguments.command {
            subject.words().map_err(|usage| clap::Error::raw(ErrorKind::InvalidValue, format!("{usage}\n")))?;
        }
        let warnings = match &mut arguments.command {
            Command::Daemon(daemon) => daemon.review(&matches)?,
            _ => Vec::new(),
        };
        Ok((arguments, warnings))
    }
}

fn main() -> ExitCode {
    let mut words = std::env::args_os();
    let program = words.next().unwrap_or_default();
    if is_called(&program, completion::PLUGIN_COMPLETER) {
        let words: Vec<_> = words.map(|word| word.to_string_lossy().into_owned()).collect();
        return exit(admin::emit(&completion::for_kubectl(Arguments::command(), &words)).map(drop));
    }
    // Before the flags are read, as that opens the files which they name.
    if is_called(&program, alias::NAME)
        && let Err(error) = alias::raise_file_access()
    {
        eprintln!("warning: cannot raise CAP_DAC_OVERRIDE, so files that only root may read stay closed: {error}");
    }
    let (arguments, warnings) = Arguments::read(&program).unwrap_or_else(|error| error.exit());
    let result = shoal_runtime::executor().map_err(Into::into).and_then(|runtime| {
        let result = runtime.block_on(run(arguments, &warnings));
        // A name lookup that hangs must not hold up the exit.
        runtime.shutdown_background();
        result
    });
    exit(result)
}

fn exit(result: anyhow::Result<()>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    if shoal_daemon::logs_are_json() {
        tracing::error!(%error, "stopping");
    } else {
        let lines: Vec<_> = error.to_string().lines().map(admin::printable).collect();
        eprintln!("error: {}", lines.join("\n    "));
    }
    if error.is::<admin::Unmet>() { ExitCode::from(UNMET) } else { ExitCode::FAILURE }
}

async fn run(Arguments { command, fleet }: Arguments, warnings: &[String]) -> anyhow::Result<()> {
    // These need only the plan, so whatever stops them is a fault of the fleet's.
    let gives_orders = matches!(command, Command::Handback(_) | Command::Pause { .. } | Command::Resume { .. });
    let result = match command {
        Command::Daemon(daemon) => return daemon.run(&fleet, warnings).await,
        #[cfg(feature = "demo")]
        Command::Demo { exit } => demo::run(exit).await,
        Command::Hook(hook) => hook.run(&fleet).await,
        Command::Completion { shell } => completion::script(shell, Arguments::command()),
        Command::Doctor(flags) => return admin::doctor(&fleet, flags).await,
        Command::Status { check, watching } => admin::status(&fleet, watching, check).await,
        Command::Workers(watching) => admin::workers(&fleet, watching).await,
        Command::Shards(watching) => admin::shards(&fleet, watching).await,
        Command::Top(flags) => admin::top(&fleet, flags).await,
        Command::Locate { subject, format } => admin::locate(&fleet, &subject, format).await,
        Command::Explain { subject, format } => admin::explain(&fleet, &subject, format).await,
        Command::Version { client, format } => admin::version(&fleet, client, format).await,
        Command::Shadow(format) => admin::shadow(&fleet, format).await,
        Command::Unlabel(flags) => admin::unlabel(&fleet, flags).await,
        Command::Drain { worker, waiting } => admin::drain(&fleet, worker, waiting).await,
        Command::Undrain { worker, waiting } => admin::undrain(&fleet, worker, waiting).await,
        Command::Retry { name, format } => admin::retry(&fleet, name, format).await,
        Command::Rebalance { dry_run, waiting } => admin::rebalance(&fleet, dry_run, waiting).await,
        Command::Split { name, waiting } => admin::split(&fleet, name, waiting).await,
        Command::Merge { name, all: _, waiting } => admin::merge(&fleet, name, waiting).await,
        Command::Takeover { force, waiting } => admin::takeover(&fleet, force, waiting).await,
        Command::Handback(waiting) => admin::handback(&fleet, waiting).await,
        Command::Pause { controller, waiting } => admin::pause(&fleet, controller, waiting).await,
        Command::Resume { controller, waiting } => admin::resume(&fleet, controller, waiting).await,
    };
    result.map_err(|error| match gives_orders || admin::is_out_of_reach(&error) {
        true => anyhow::anyhow!("{error}\n`shoal doctor` looks for the cause"),
        false => error,
    })
}

#[test]
fn the_command_line_is_consistent() {
    Arguments::command().debug_assert();
}
