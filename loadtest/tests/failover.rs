//! `shoal-loadtest failover`, at a size that checks its counting and says nothing about speed.

use std::process::Command;

use serde_json::Value;

#[test]
#[ignore = "it takes long"]
fn only_the_namespaces_that_change_hands_count_as_affected() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let line = "failover --nodes=3 --pods=8 --replicas=1 --namespaces=8 --workers=2 --repeat=1 \
        --events=baseline,added,killed,cut-off,takeover --manager-arg=--leader-elect-lease-duration=6s \
        --manager-arg=--leader-elect-renew-deadline=4s --manager-arg=--leader-elect-retry-period=400ms --json";
    let mut command = Command::new(env!("CARGO_BIN_EXE_shoal-loadtest"));
    let output = command.args(line.split_whitespace()).arg(file.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let report: Value = serde_json::from_slice(&std::fs::read(file.path()).unwrap()).unwrap();
    let probed = |manager: &str| -> Vec<_> {
        let any = |waits: &Value| waits["probes"].as_u64().unwrap() > 0;
        let trials = report[manager].as_array().unwrap().iter();
        trials.map(|trial| (trial["event"].as_str().unwrap(), any(&trial["affected"]), any(&trial["others"]))).collect()
    };
    let moves = ["added", "killed", "cut-off"].map(|event| (event, true, true));
    let (baseline, takeover) = ([("baseline", false, true)], [("takeover", true, false)]);
    assert_eq!(probed("shoal"), [baseline.as_slice(), &moves, &takeover].concat());
    assert_eq!(probed("stock"), [("baseline", false, true), ("killed", true, false)]);
}
