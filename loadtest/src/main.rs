//! Load tests that set shoal beside kube-controller-manager.

mod compare;
mod measure;
mod observe;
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
    /// Create and then roll the same Deployments and Services under each manager, each on a fresh cluster.
    Compare(compare::Options),
}

#[tokio::main]
async fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Compare(options) => compare::run(options).await,
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
