//! Load tests that set shoal beside kube-controller-manager.

#![allow(clippy::disallowed_methods, clippy::disallowed_types, reason = "it works with real processes, in real time")]

mod balance;
mod bench;
mod builtin;
mod burner;
mod chaos;
mod failover;
mod latency;
mod measure;
mod observe;
mod operator;
mod output;
mod report;
mod workload;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// The exit code of a run that went well, and missed a threshold.
const UNMET: u8 = 3;
/// What a shell reports of a process that Ctrl-C ended.
const INTERRUPTED: u8 = 130;

/// Load tests that set shoal beside kube-controller-manager ("stock"), on local clusters with simulated nodes.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run built-in workloads or a kube-burner configuration under one manager, or on a real cluster.
    Run(bench::RunOptions),
    /// Run them under each manager in turn, several times and each time on a fresh cluster.
    Compare(bench::CompareOptions),
    /// Merge the JSON files of earlier runs into one report.
    Report(report::MergeOptions),
    /// Measure how evenly a fleet spreads a lopsided cluster, and how little it moves to do so.
    Balance(balance::Options),
    /// Time how long a deleted pod waits for its replacement while a process of each manager stops or fails.
    Failover(failover::Options),
    /// Set the example operator's memory and failover as a fleet beside those of one process.
    Operator(operator::Options),
    /// Strike a fleet with one fault after another, and check that no write did harm.
    Chaos(chaos::Options),
}

#[tokio::main]
async fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Run(options) => bench::run(options).await,
        Command::Compare(options) => bench::compare(options).await,
        Command::Report(options) => report::merge(&options),
        Command::Balance(options) => balance::run(options).await,
        Command::Failover(options) => failover::run(options).await,
        Command::Operator(options) => operator::run(options).await,
        Command::Chaos(options) => chaos::run(options).await,
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    output::say(format!("error: {error:#}"));
    if error.is::<report::Unmet>() {
        ExitCode::from(UNMET)
    } else if error.is::<bench::Interrupted>() {
        ExitCode::from(INTERRUPTED)
    } else {
        ExitCode::FAILURE
    }
}
