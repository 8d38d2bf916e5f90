//! However a cluster's owner ends, it leaves no process and no file.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};

use rustix::process::{Pid, kill_process_group};
use shoal_testbed::harness::prelude::*;
use shoal_testbed::{Cluster, ClusterOptions, Signal};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::TcpStream;

/// Makes this binary run [`own_a_cluster`] instead of the tests.
pub const OWNER_VARIABLE: &str = "SHOAL_TESTBED_OWNER";

pub fn tests() -> Vec<Test> {
    tests![after_a_panic, after_ctrl_c, after_sigkill]
}

/// Starts a cluster, prints where it is, and panics when its input ends.
#[tokio::main]
pub async fn own_a_cluster() -> ExitCode {
    let cluster = Cluster::start(ClusterOptions::default()).await.expect("the cluster starts");
    println!("{}", json!([cluster.dir(), cluster.url(), [cluster.etcd().pid(), cluster.api_server().pid()]]));
    std::io::stdin().lines().next();
    panic!("as the test asked");
}

async fn leaves_nothing(signal: Option<Signal>) -> Result<()> {
    let mut command = Command::new(std::env::current_exe()?);
    command.env(OWNER_VARIABLE, "1").process_group(0);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut owner = tokio::process::Command::from(command).kill_on_drop(true).spawn()?;
    let mut lines = BufReader::new(owner.stdout.take().context("no output")?).lines();
    let line = lines.next_line().await?.context("the owner started no cluster")?;
    let (dir, url, servers): (PathBuf, String, [u32; 2]) = serde_json::from_str(&line)?;
    let address = url.trim_start_matches("https://");
    assert!(dir.exists());
    TcpStream::connect(address).await?;

    match signal {
        // To the whole group, as a terminal does.
        Some(signal) => {
            let group = owner.id().and_then(|id| Pid::from_raw(id.cast_signed())).context("the owner has ended")?;
            kill_process_group(group, signal)?;
        }
        None => drop(owner.stdin.take()),
    }
    assert!(!owner.wait().await?.success());

    eventually("nothing is left", || async {
        ensure!(!dir.exists(), "{} is", dir.display());
        ensure!(TcpStream::connect(address).await.is_err(), "something listens on {address}");
        for pid in servers {
            // A zombie, which waits for init to reap it, has no command line.
            let command_line = std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
            ensure!(command_line.is_empty(), "process {pid} is");
        }
        Ok(())
    })
    .await
}

async fn after_a_panic(_: Context) -> Result<()> {
    leaves_nothing(None).await
}

async fn after_ctrl_c(_: Context) -> Result<()> {
    leaves_nothing(Some(Signal::INT)).await
}

async fn after_sigkill(_: Context) -> Result<()> {
    leaves_nothing(Some(Signal::KILL)).await
}
