//! Short seeded runs of `shoal-loadtest chaos`, with the faults that pass quickly.

use std::process::{Command, Output};

use serde_json::Value;

fn chaos(line: &str) -> std::io::Result<Output> {
    Command::new(env!("CARGO_BIN_EXE_shoal-loadtest")).arg("chaos").args(line.split_whitespace()).output()
}

fn survive(faults: &str, flags: &str) -> anyhow::Result<Value> {
    let file = tempfile::NamedTempFile::new()?;
    let output = chaos(&format!("--faults={faults} {flags} --json={}", file.path().display()))?;
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stderr, output.stdout].concat()));
    let report: Value = serde_json::from_slice(&std::fs::read(file.path())?)?;
    for fault in faults.split(',') {
        assert!(report["faults"][fault]["count"].as_u64() > Some(0), "{report}");
    }
    // The checker had something to check.
    assert!(report["creates"].as_u64() > Some(0) && report["deletes"].as_u64() > Some(0), "{report}");
    Ok(report)
}

/// One test, so that two clusters do not starve each other's timers.
#[test]
#[ignore = "it takes long"]
fn a_fleet_does_no_harm_under_either_fence() {
    let report =
        survive("held-create,freeze,drain,cut-coordinator,storm-500,lagging-watches", "--seed=1 --overlap=0").unwrap();
    assert!(report["harmless"]["fenced"].as_u64() > Some(0), "{report}");

    let report =
        survive("kill,terminate,plan-deleted,compaction", "--seed=2 --overlap=0 --fence=timer --splits").unwrap();
    assert_eq!(report["harmless"]["fenced"], 0, "{report}");
    assert!(report["churn"]["split"].as_u64() > Some(0), "{report}");

    survive("webhook-down,secrets-unreadable,server-loses-etcd", "--seed=3 --overlap=0").unwrap();
    survive("unlistable,server-unready,slow-lists,stall,canary-dies,host-dies,takeover", "--seed=4 --overlap=0")
        .unwrap();

    let report = survive("kill,freeze,kill-leader,storm-500", "--seed=5 --overlap=100").unwrap();
    assert_eq!(report["faults"]["kill"]["overlapped"], report["faults"]["kill"]["count"], "{report}");
}

#[test]
fn a_run_that_makes_no_sense_is_refused() {
    for (line, complaint) in [
        ("--duration=soon", "such as 90s or 30m"),
        ("--overlap=101", "0..=100"),
        ("--faults=meteor", "held-create"),
        ("--fence=timer --faults=policy-deleted", "no policy to delete"),
        ("--splits --shard-by=object", "nothing can be split"),
    ] {
        let output = chaos(line).unwrap();
        assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains(complaint), "{output:?}");
    }
}
