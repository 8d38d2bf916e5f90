//! The `shoal-loadtest` binary, at a size that checks its counting and says nothing about speed.

use std::process::{Command, Output};

use serde_json::Value;

fn compare(line: &str, json: &std::path::Path) -> std::io::Result<Output> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_shoal-loadtest"));
    command.arg("compare").args(line.split_whitespace()).arg("--json").arg(json).output()
}

#[test]
fn only_the_managers_writes_are_counted() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let output = compare("--only=stock --nodes=3 --pods=12 --replicas=5 --namespaces=2 --quiet-period=1", file.path());
    let output = output.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let report: Value = serde_json::from_slice(&std::fs::read(file.path()).unwrap()).unwrap();
    let sent = |phase: &str, kind: &str| report["stock"][phase]["writes"][kind]["sent"].as_u64();
    assert_eq!(sent("create", "create pods"), Some(12));
    assert_eq!(sent("create", "create replicasets"), Some(3));
    assert_eq!(sent("roll", "create pods"), Some(12));
    // These come from the load test itself, and from the nodes.
    assert_eq!(sent("create", "create deployments"), None);
    assert_eq!(sent("create", "patch pods/status"), None);
}

#[test]
fn a_results_file_that_cannot_be_written_is_reported_before_any_work() {
    let dir = tempfile::tempdir().unwrap();
    let output = compare("", &dir.path().join("missing/results.json")).unwrap();
    assert!(!output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).starts_with("error: cannot write"));
}
