//! The command as a terminal, a pipe, a shell and kubectl see it.

use std::process::Stdio;

use shoal_testbed::{MemberSpec, harness::prelude::*};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    process::Command,
};

use super::{UNMET, command, run, shoal};
use crate::rig::{self, Rig, SHOAL, idle_options};

pub fn tests() -> Vec<Test> {
    tests![
        a_watch_prints_changes_and_outlasts_the_leader,
        only_a_terminal_gets_colour_and_a_live_view,
        what_the_cluster_says_stays_text,
        kubectl_runs_and_completes_it_as_a_plugin,
    ]
}

/// Runs `shoal` on a pseudo-terminal, with util-linux's `script`.
fn on_a_terminal(t: &Context, line: &str) -> Command {
    let mut script = command(t, "script");
    script.env("TERM", "xterm").args(["-qec", &format!("'{SHOAL}' -n {} {line}", t.namespace()), "/dev/null"]);
    script
}

async fn read_until(stream: &mut (impl AsyncRead + Unpin), phrase: &str) -> Result<String> {
    let mut bytes = Vec::new();
    while !String::from_utf8_lossy(&bytes).contains(phrase) {
        let read = tokio::time::timeout(Duration::from_secs(30), stream.read_buf(&mut bytes)).await;
        ensure!(matches!(read, Ok(Ok(1..))), "no {phrase:?} in {:?}", String::from_utf8_lossy(&bytes));
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

async fn a_watch_prints_changes_and_outlasts_the_leader(t: Context) -> Result<()> {
    let rig = Rig::spawn(&t, idle_options(&t, 1, 0)).await?;
    eventually("the coordinator answers", || rig.status()).await?;
    shoal(&t, "status --check").await?.expect(UNMET, &["no workers"])?;
    let table = rig::spawn(&t, &["workers", "--watch", "-n", t.namespace()])?;
    let documents = rig::spawn(&t, &["status", "-w", "-o", "json", "-n", t.namespace()])?;
    let prints = async |process: &shoal_testbed::Process, phrase: &str| {
        eventually(phrase, || async { process.log().contains(phrase).then_some(()).with_context(|| process.log()) })
            .await
    };
    prints(&table, "NAME").await?;
    prints(&documents, "\"settled\": false").await?;

    rig.add(MemberSpec::worker("first"))?;
    prints(&documents, "\"settled\": true").await?;
    shoal(&t, "status --check").await?.expect(0, &["settled"])?;
    rig.terminate("coordinator-0").await?;
    prints(&table, "warning: ").await?;
    rig.restart("coordinator-0").await?;
    rig.add(MemberSpec::worker("second"))?;
    prints(&table, "second").await?;
    rig.terminate("first").await?;
    prints(&table, "Gone").await?;
    ensure!(table.log().matches("NAME").count() == 1, "{}", table.log());
    rig.finish()
}

async fn only_a_terminal_gets_colour_and_a_live_view(t: Context) -> Result<()> {
    let rig = Rig::start(&t, idle_options(&t, 1, 1)).await?;
    run(&mut on_a_terminal(&t, "workers")).await?.expect(0, &["\x1b[32mActive"])?;
    let plain = [
        run(on_a_terminal(&t, "workers").env("NO_COLOR", "1")).await?,
        run(&mut on_a_terminal(&t, "workers -o json")).await?,
        shoal(&t, "workers").await?,
        shoal(&t, "top --interval=100ms").await?.expect(0, &["SLOTS"])?,
    ];
    ensure!(plain.iter().all(|ran| ran.stdout.contains("Active") && !ran.stdout.contains('\x1b')), "{plain:?}");

    let mut top = on_a_terminal(&t, "top --interval=100ms").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let (mut keyboard, mut screen) = top.stdin.take().zip(top.stdout.take()).context("no pipes")?;
    ensure!(read_until(&mut screen, "worker-0").await?.contains("\x1b[?1049h"));
    rig.add(MemberSpec::worker("newcomer"))?;
    read_until(&mut screen, "newcomer").await?;
    keyboard.write_all(b"q").await?;
    read_until(&mut screen, "\x1b[?1049l").await?;
    ensure!(top.wait().await?.success());
    rig.finish()
}

async fn what_the_cluster_says_stays_text(t: Context) -> Result<()> {
    let holder = "a\x1b[2J\u{9b}2J\u{202e}\x07@no address";
    let lease =
        json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": "shoal-coordinator"}});
    t.create(lease.with(json!({"spec": {"holderIdentity": holder}}))).await?;
    let credentials = shoal_api::Credentials { ca: "x".into(), certificate: "x".into(), key: "x".into() };
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "shoal-viewer-tls"}});
    t.create(secret.with(credentials.to_secret())).await?;
    let container = json!({"name": "worker", "image": "shoal", "args": ["coordinator"]});
    let spec = json!({"containers": [container], "schedulingGates": [{"name": "example.com/hold"}]});
    t.create(
        fixtures::pod("p").with(json!({"metadata": {"labels": {"app.kubernetes.io/name": "shoal"}}, "spec": spec})),
    )
    .await?;
    let conditions = json!([{"type": "PodScheduled", "status": "False", "reason": "Odd", "message": holder}]);
    t.patch_status("pod", "p", json!({"status": {"conditions": conditions}})).await?;

    let lines = ["status", "doctor", "doctor -o json", "doctor -o yaml"];
    for ran in futures::future::try_join_all(lines.map(|line| shoal(&t, line))).await? {
        let said = format!("{}{}", ran.stdout, ran.stderr);
        ensure!(said.contains("[2J") && !said.contains(['\x1b', '\u{9b}', '\u{202e}', '\x07']), "{ran:?}");
    }
    Ok(())
}

async fn kubectl_runs_and_completes_it_as_a_plugin(t: Context) -> Result<()> {
    let dir = t.cluster().dir().join(t.namespace());
    std::fs::create_dir(&dir)?;
    for name in ["kubectl-shoal", "kubectl_complete-shoal"] {
        std::os::unix::fs::symlink(SHOAL, dir.join(name))?;
    }
    let program = t.cluster().assets().program("kubectl")?;
    let kubectl = async |line: &str| run(command(&t, &program).env("PATH", &dir).args(line.split(' '))).await;
    kubectl("shoal drain --help").await?.expect(0, &["Usage: kubectl shoal drain"])?;
    kubectl(&format!("shoal status -n {}", t.namespace())).await?.expect(1, &["no coordinator leads"])?;
    kubectl("__complete shoal doc").await?.expect(0, &["doctor\n"])?;

    let script = shoal(&t, "completion bash").await?.expect(0, &[])?.stdout;
    let file = dir.join("completion.bash");
    std::fs::write(&file, script)?;
    let tab = r#". "$0"; COMP_WORDS=(shoal unl); COMP_CWORD=1; _shoal shoal unl shoal; echo "${COMPREPLY[@]}""#;
    run(command(&t, "bash").args(["-c", tab]).arg(file)).await?.expect(0, &["unlabel"]).map(drop)
}
