//! Load tests that set shoal beside kube-controller-manager.

mod balance;
mod chaos;
mod compare;
mod failover;
mod measure;
mod observe;
mod output;
mod report;
mod workload;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Load tests that set shoal beside kube-controller-manager ("stock"), on local clusters with simulated nodes.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Measure how evenly a fleet spreads a lopsided cluster, and how little it moves to do so.
    Balance(balance::Options),
    /// Create and then roll the same Deployments and Services under each manager, each on a fresh cluster.
    Compare(compare::Options),
    /// Time how long a deleted pod waits for its replacement while a process of each manager stops or fails.
    Failover(failover::Options),
    /// Strike a fleet with one fault after another, and check that no write did harm.
    Chaos(chaos::Options),
}

#[tokio::main]
async fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Balance(options) => balance::run(options).await,
        Command::Compare(options) => compare::run(options).await,
        Command::Failover(options) => failover::run(options).await,
        Command::Chaos(options) => chaos::run(options).await,
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
