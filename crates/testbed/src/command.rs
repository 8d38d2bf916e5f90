//! Short-lived commands, such as `kubectl` and `shoal status`, run to their end inside a cluster's sandbox.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::sandbox::Sandbox;

/// Longer than any command that waits for a rollout, a deletion or a takeover should need on a busy machine.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(120);

/// A command-line program, aimed at one cluster. No shell is involved.
#[derive(Clone)]
pub struct Cli {
    pub(crate) sandbox: Arc<Sandbox>,
    pub(crate) program: PathBuf,
    /// Added after the caller's arguments, but before any `--`.
    pub(crate) flags: Vec<OsString>,
}

/// How a command ended, and what it printed.
#[derive(Clone, Debug)]
pub struct Output {
    /// How it ended.
    pub status: ExitStatus,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

impl Cli {
    /// Runs it with the words of `line` as arguments, and returns its standard output. Fails if the command does.
    pub async fn run(&self, line: &str) -> Result<String> {
        self.run_args(&line.split_whitespace().collect::<Vec<_>>()).await
    }

    /// Like [`run`](Self::run), for arguments that hold spaces.
    pub async fn run_args(&self, args: &[&str]) -> Result<String> {
        let Output { status, stdout, stderr } = self.output(args).await?;
        ensure!(status.success(), "`{}` failed ({status}): {stderr}{stdout}", self.describe(args));
        Ok(stdout)
    }

    /// Runs it, and leaves the caller to judge how it ended.
    pub async fn output(&self, args: &[&str]) -> Result<Output> {
        let (own, passed_on) = args.split_at(args.iter().position(|arg| *arg == "--").unwrap_or(args.len()));
        let mut command = Command::new(&self.program);
        command.args(own).args(&self.flags).args(passed_on);
        self.sandbox.confine(&mut command);
        let mut command = tokio::process::Command::from(command);
        let output = tokio::time::timeout(COMMAND_TIMEOUT, command.kill_on_drop(true).output())
            .await
            .with_context(|| format!("`{}` did not end within {COMMAND_TIMEOUT:?}", self.describe(args)))?
            .with_context(|| format!("cannot run {}", self.program.display()))?;
        Ok(Output {
            status: output.status,
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        })
    }

    fn describe(&self, args: &[&str]) -> String {
        format!("{} {}", self.program.file_name().unwrap_or_default().display(), args.join(" "))
    }
}
