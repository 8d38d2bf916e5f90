//! Finds a `shoal` binary that is not older than its source.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tokio::process::Command;

const OVERRIDE_VARIABLE: &str = "SHOAL_BIN";
/// What Cargo tells a program that it runs. Some build scripts watch these, and would run again if they saw them.
const CARGO_RUN_VARIABLES: [&str; 6] =
    ["CARGO_PKG_", "CARGO_MANIFEST_", "CARGO_CRATE_NAME", "CARGO_BIN_", "CARGO_PRIMARY_PACKAGE", "OUT_DIR"];

/// The `shoal` binary: the one that `SHOAL_BIN` names; or under Cargo, one built just now in the caller's profile; or
/// else the one beside the running program.
pub async fn shoal_binary() -> Result<PathBuf> {
    workspace_binary("shoal").await
}

/// The same for any program of the workspace. With `SHOAL_BIN`, it is looked for beside that.
pub async fn workspace_binary(name: &str) -> Result<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let path = match (variable(OVERRIDE_VARIABLE), variable("CARGO"), variable("CARGO_MANIFEST_DIR")) {
        (Some(path), ..) if name == "shoal" => std::path::absolute(path)?,
        (Some(path), ..) => std::path::absolute(path)?.with_file_name(name),
        (None, Some(cargo), Some(package)) => build(&cargo, &package, name).await?,
        _ => std::env::current_exe()?.with_file_name(name),
    };
    ensure!(path.is_file(), "{} does not exist; set {OVERRIDE_VARIABLE} to the shoal binary", path.display());
    Ok(path)
}

async fn build(cargo: &Path, package: &Path, name: &str) -> Result<PathBuf> {
    let mut command = Command::new(cargo);
    // `--workspace` chooses the same features as a test of the workspace, so dependencies are not built twice.
    command.args(["build", "--workspace", "--bin", name, "--message-format=json-render-diagnostics"]);
    if !cfg!(debug_assertions) {
        command.arg("--release");
    }
    for (name, _) in std::env::vars_os() {
        if CARGO_RUN_VARIABLES.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command.current_dir(package).stdin(Stdio::null()).stdout(Stdio::piped()).kill_on_drop(true);
    let output = command.spawn().context("cannot run cargo")?.wait_with_output().await?;
    ensure!(output.status.success(), "cannot build {name}: see Cargo's errors above");
    serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter::<Value>()
        .map_while(Result::ok)
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .context("Cargo did not say where the binary is")
}
