//! `shoal-loadtest balance`, at a size that checks its counting and says nothing about speed or balance.

use serde_json::{Value, json};

fn balance(line: &str) -> anyhow::Result<Value> {
    let file = tempfile::NamedTempFile::new()?;
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_shoal-loadtest"));
    // With no labels to write later, a short silence means that the fleet has finished.
    let tiny = "--nodes=2 --workers=2 --replicas=1 --quiet-period=1 --timeout=60 --worker-arg=--label-objects=false";
    command.arg("balance").args(line.split(' ')).args(tiny.split(' ')).arg("--json").arg(file.path());
    let output = command.output()?;
    anyhow::ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(serde_json::from_slice(&std::fs::read(file.path())?)?)
}

#[test]
#[ignore = "it takes long"]
fn a_newcomer_is_seen_to_take_shards_and_nothing_else_happens() {
    let report = balance("uneven scale steady --namespaces=3 --pods=11 --balance-for=0 --scale-from=2 --steady-for=1");
    let report = report.unwrap();
    assert_eq!(report["uneven"]["pods"], 11);
    let workers = report["uneven"]["workers"].as_object().unwrap();
    assert!(workers.values().map(|worker| worker["shards"].as_u64().unwrap()).sum::<u64>() >= 256);
    assert_eq!(report["steady"], json!({"seconds": 1, "changes": 2, "moves": 0}));
    let scale = &report["scale"][0];
    assert!(scale["newcomer_shards"].as_u64() > Some(0), "{scale}");
    assert_eq!((&scale["other_moves"], &scale["writes"]), (&json!(0), &json!([])));
}

#[test]
#[ignore = "it takes long"]
fn a_split_is_seen_to_spread_the_work_and_a_flood_is_probed() {
    let report = balance("skew flood --pods=12 --skew=100 --large-replicas=6").unwrap();
    let busy = |layout: &str| {
        let efforts = report["skew"][layout].as_object().unwrap().values();
        efforts.filter(|effort| effort["workload_reconciles"].as_f64() > Some(0.0)).count()
    };
    assert_eq!([busy("unsplit"), busy("split")], [1, 2]);
    assert!(report["flood"]["replacement"]["count"].as_u64() > Some(0));
}
