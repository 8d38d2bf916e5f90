//! `run` and `compare`, at a size that checks their counting and says nothing about speed.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Output, Stdio};

use serde_json::{Value, json};
use shoal_testbed::fixtures::{self, Json};
use shoal_testbed::{Audit, Cluster, ClusterOptions, Nodes, NodesOptions, Stock, StockOptions};
use tokio::sync::Mutex;

const SHOP: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/workloads/shop");
const SMALL: &str = "--nodes=3 --pods=12 --replicas=5 --namespaces=2 --quiet-period=1 --repeat=1";

/// One cluster at a time.
static CLUSTER: Mutex<()> = Mutex::const_new(());

fn loadtest(line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_shoal-loadtest"));
    command.args(line.split_whitespace()).env("ITERATIONS", "2").env_remove("IMAGE");
    command
}

/// Runs `command`, which must end with `code`, and returns its results.
fn results(command: &mut Command, code: i32) -> anyhow::Result<Value> {
    let file = tempfile::NamedTempFile::new()?;
    let output = command.arg("--json").arg(file.path()).output()?;
    assert_eq!(output.status.code(), Some(code), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(serde_json::from_slice(&std::fs::read(file.path())?)?)
}

fn phases(run: &Value) -> Vec<&str> {
    run["phases"].as_array().into_iter().flatten().filter_map(|phase| phase["name"].as_str()).collect()
}

#[test]
#[ignore = "it takes long"]
fn only_the_managers_writes_are_counted_and_a_threshold_sets_the_exit_code() {
    let (_turn, page) = (CLUSTER.blocking_lock(), tempfile::NamedTempFile::new().unwrap());
    let limits = "--ratio-at-most=roll:writes.create-pods=1 --at-most=create:writes.create-pods=11";
    let report = results(loadtest(&format!("compare {SMALL} {limits}")).arg("--html").arg(page.path()), 3).unwrap();
    assert_eq!(report["unmet"], json!(["create:writes.create-pods is 12.000, and may be at most 11"]));
    for manager in ["stock", "shoal"] {
        let sent = |phase: &str, kind: &str| report[manager][phase]["writes"][kind]["sent"].as_u64();
        assert_eq!(sent("create", "create pods"), Some(12));
        assert_eq!(sent("create", "create replicasets"), Some(3));
        assert_eq!(sent("roll", "create pods"), Some(12));
        // These come from the load test itself, and from the nodes.
        assert_eq!(sent("create", "create deployments"), None);
        assert_eq!(sent("create", "patch pods/status"), None);
        for latency in ["pod-created", "pod-ready", "endpoint-published"] {
            assert_eq!(report[manager]["roll"]["latencies"][latency]["count"], 12, "{manager}: {latency}");
        }
    }
    assert!(std::fs::read_to_string(page.path()).unwrap().contains("roll: shoal / stock"));
}

#[test]
#[ignore = "it takes minutes"]
fn every_built_in_workload_runs_under_both_managers() {
    let _turn = CLUSTER.blocking_lock();
    let workloads = "takeover rolling-update churn jobs daemonsets large-service zone-outage cold-start quiet scale-out \
        namespace-deletion density --duration=1 --service-pods=20 --samples=3 --scale=1,2 --heartbeat=2";
    let report = results(&mut loadtest(&format!("compare {workloads} {SMALL}")), 0).unwrap();
    let common = "takeover roll churn jobs daemonsets daemonsets-roll large-service large-service-roll zone-outage \
        zone-recovery cold-start quiet";
    assert_eq!(
        [0, 1].map(|run| phases(&report["runs"][run]).join(" ")),
        ["", " workers-1 workers-2"].map(|own| format!("{common}{own} namespace-deletion create"))
    );
    for manager in ["stock", "shoal"] {
        let created = |phase: &str| report[manager][phase]["writes"]["create pods"]["sent"].as_u64();
        let counts =
            ["takeover", "jobs", "daemonsets", "large-service", "zone-outage", "cold-start", "quiet"].map(created);
        assert_eq!(counts, [Some(2), Some(12), Some(9), Some(20), None, Some(2), Some(3)], "{manager}");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it takes long"]
async fn on_a_real_cluster_only_what_the_run_made_is_deleted() -> anyhow::Result<()> {
    let _turn = CLUSTER.lock().await;
    let cluster = Cluster::start(ClusterOptions::default()).await?;
    let _nodes = Nodes::start(&cluster, NodesOptions::default()).await?;
    let _stock = Stock::start(&cluster, StockOptions { lift_rate_limit: true, ..StockOptions::default() }).await?;
    // It is in one of the run's namespaces, and its delete job selects it.
    let theirs = cluster.objects("shop-1");
    theirs.create(fixtures::namespace("shop-1")).await?;
    let bystander =
        fixtures::deployment("theirs", 0).with(json!({"metadata": {"labels": {"kube-burner.io/job": "shop"}}}));
    theirs.create(bystander).await?;
    let left = async || {
        let objects = cluster.objects("");
        let mut left = objects.list("namespaces", "kube-burner.io/runid").await?;
        left.extend(objects.list("deployments", "").await?);
        left.extend(objects.list("services", "kube-burner.io/runid").await?);
        anyhow::Ok(
            left.iter().map(|object| json!([object.name(), object["metadata"]["generation"]])).collect::<Vec<_>>(),
        )
    };
    let run = |line: &str| {
        let mut command = loadtest(line);
        command.arg("--kubeconfig").arg(cluster.kubeconfig());
        command
    };

    let report = results(run("run").arg("-c").arg(Path::new(SHOP).join("config.yml")), 0)?;
    assert_eq!(phases(&report["runs"][0]), ["shop", "shop-churn", "restart", "browse", "close", "gc"]);
    assert_eq!(left().await?, [json!(["theirs", 1])]);

    let file = tempfile::NamedTempFile::new()?;
    let mut churn = run("run churn --pods=2 --namespaces=1 --images=app:1,app:2 --duration=600");
    let mut churn = churn.arg("--json").arg(file.path()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
    // Its messages then have nowhere to go, as under `tee`.
    let mut lines = BufReader::new(churn.stderr.take().unwrap()).lines();
    assert!(lines.any(|line| line.is_ok_and(|line| line.contains("create took"))));
    drop(lines);
    shoal_testbed::eventually("it churns", || async {
        let namespaces = cluster.objects("").list("namespaces", "kube-burner.io/runid").await?;
        anyhow::ensure!(namespaces.iter().any(|namespace| namespace.name() != "load-0"));
        Ok(())
    })
    .await?;
    assert!(Command::new("kill").args(["-INT", &churn.id().to_string()]).status()?.success());
    assert_eq!(churn.wait()?.code(), Some(130));
    let report: Value = serde_json::from_slice(&std::fs::read(file.path())?)?;
    assert_eq!(phases(&report["runs"][0]), ["create"]);
    assert_eq!(left().await?, [json!(["theirs", 1])]);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it takes long"]
async fn the_gvr_strategy_deletes_objects_before_their_namespace() -> anyhow::Result<()> {
    let _turn = CLUSTER.lock().await;
    let cluster = Cluster::start(ClusterOptions { audit: Audit::Writes, ..ClusterOptions::default() }).await?;
    let _stock = Stock::start(&cluster, StockOptions { lift_rate_limit: true, ..StockOptions::default() }).await?;
    let folder = tempfile::tempdir()?;
    // The claim cannot go while the pod is there.
    let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}});
    let claim =
        json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "note"}, "spec": spec});
    let volume = json!({"name": "note", "persistentVolumeClaim": {"claimName": "note"}});
    let pod = fixtures::pod("reader")
        .with(json!({"spec": {"nodeName": "absent", "terminationGracePeriodSeconds": 0, "volumes": [volume]}}));
    std::fs::write(folder.path().join("claim.yml"), format!("{claim:#}"))?;
    std::fs::write(folder.path().join("pod.yml"), format!("{pod:#}"))?;
    let deleted = async |in_churn: &str, at_the_end: &str| {
        let job = json!({
            "name": "notes", "namespace": "notes", "waitWhenFinished": false,
            "objects": [{"objectTemplate": "claim.yml"}, {"objectTemplate": "pod.yml"}],
            "churn": true, "churnCycles": 1, "churnDelay": "0s", "churnDeletionStrategy": in_churn,
        });
        let config = json!({"global": {"gc": true, "deletionStrategy": at_the_end}, "jobs": [job]});
        std::fs::write(folder.path().join("config.yml"), format!("{config:#}"))?;
        let start = cluster.audit()?.mark()?;
        results(loadtest("run -c config.yml --kubeconfig").arg(cluster.kubeconfig()).current_dir(folder.path()), 0)?;
        let deletions =
            cluster.audit()?.events_since(start, |it| it.verb == "delete" && it.name.starts_with("note"))?;
        anyhow::Ok(Vec::from_iter(deletions.into_iter().map(|it| it.resource)))
    };
    assert_eq!(deleted("gvr", "default").await?, ["persistentvolumeclaims", "namespaces", "namespaces"]);
    assert_eq!(deleted("default", "gvr").await?, ["namespaces", "persistentvolumeclaims", "namespaces"]);
    Ok(())
}

/// A dry run of the sample, with one of its files edited.
fn dry_run(file: &str, edit: impl Fn(String) -> String) -> std::io::Result<Output> {
    let folder = tempfile::tempdir()?;
    std::fs::create_dir(folder.path().join("templates"))?;
    for name in ["config.yml", "templates/app.yml", "templates/restart.yml"] {
        let text = std::fs::read_to_string(Path::new(SHOP).join(name))?;
        std::fs::write(folder.path().join(name), if name == file { edit(text) } else { text })?;
    }
    loadtest("run -c config.yml --dry-run").current_dir(folder.path()).output()
}

#[test]
fn yaml_as_people_save_it_gives_the_same_run() {
    let clean = dry_run("", |text| text).unwrap();
    assert!(String::from_utf8_lossy(&clean.stdout).contains(r#""port":8001"#), "{clean:?}");
    let windows: fn(String) -> String = |text| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let edits = [
        ("config.yml", windows),
        ("templates/app.yml", windows),
        ("config.yml", |text| text.replace("qps: 50", "qps: \"50\"").replace("replicas: 2", "replicas: '2'")),
        ("config.yml", |text| text.replace("  - name: restart", "---\njobs:\n  - name: restart") + "---\n"),
        ("config.yml", |text| text.replace("    namespace: shop", "    namespace: shop\n    jobPause:")),
    ];
    for (at, (file, edit)) in edits.into_iter().enumerate() {
        assert_eq!(dry_run(file, edit).unwrap(), clean, "edit {at}");
    }
}

#[test]
fn a_fault_is_reported_with_its_file_and_line() {
    let (deep, long) = (format!("pods: {}", "[".repeat(100)), format!("#{}", " ".repeat(1 << 20)));
    for (file, old, new, fault) in [
        ("config.yml", "burst: 50\n    churn", "brust: 50\n    churn", "config.yml:14: unknown field `brust`"),
        ("config.yml", "threshold: 1m", "threshold: soon", "config.yml:7: "),
        ("config.yml", "templates/app.yml", "absent.yml", "config.yml:17: cannot read absent.yml"),
        (
            "config.yml",
            "    namespace: shop",
            "    beforeCleanup: x",
            "config.yml:11: `beforeCleanup` is not supported",
        ),
        ("config.yml", "pods: 3", &deep, "config.yml:"),
        ("config.yml", "global:", &long, "larger than the limit of 1 MiB"),
        ("templates/app.yml", ".pods", ".pod", "templates/app.yml:6: the variable pod is not set"),
        ("templates/app.yml", "| quote", "| sparkle", "templates/app.yml:15: "),
    ] {
        let output = dry_run(file, |text| text.replace(old, new)).unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && output.stdout.is_empty() && said.contains(fault), "{fault}: {said}");
    }
    let output = dry_run("config.yml", |text| text.replace("podLatency", "nodeLatency")).unwrap();
    assert!(
        output.status.success() && String::from_utf8_lossy(&output.stderr).contains("nodeLatency is not supported")
    );
}

#[test]
fn a_results_file_that_cannot_be_written_is_reported_before_any_work() {
    let dir = tempfile::tempdir().unwrap();
    let output = loadtest("compare --json").arg(dir.path().join("missing/results.json")).output().unwrap();
    assert!(!output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).starts_with("error: cannot write"));
}
