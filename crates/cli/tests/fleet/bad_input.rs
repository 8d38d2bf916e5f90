//! Each mistake gives one message that names the cause and the cure, and a non-zero exit.

use std::net::TcpListener;

use shoal_testbed::{Identity, harness::prelude::*};

use crate::rig::{self, NO_CONTROLLERS, Rig, expect_failure, idle_options};

pub fn tests() -> Vec<Test> {
    tests![
        a_bad_flag,
        a_missing_or_wrong_kubeconfig,
        a_missing_permission,
        a_port_in_use,
        a_missing_namespace,
        an_admin_command_with_no_fleet_to_ask,
    ]
}

async fn fails(t: &Context, arguments: &[&str], phrases: &[&str]) -> Result<()> {
    let process = rig::spawn(t, arguments)?;
    expect_failure(&process, phrases).await.with_context(|| format!("shoal {}", arguments.join(" ")))
}

async fn a_bad_flag(t: Context) -> Result<()> {
    let not_a_certificate = format!("--root-ca-file={}", t.cluster().service_account_key_file().display());
    let cases: [(&[&str], &[&str]); 11] = [
        (&["worker", "--colour"], &["--colour", "--help"]),
        (&["worker", "--controllers=*,deploymnet"], &["deploymnet", "choose from"]),
        (&["worker", "--name=Two Words"], &["--name", "lower-case"]),
        (&["worker", "--kube-api-qps=0"], &["--kube-api-qps", "positive"]),
        (&["worker", "--root-ca-file=/no/such/file"], &["/no/such/file", "--root-ca-file"]),
        (&["worker", &not_a_certificate], &["PEM certificates", "--root-ca-file"]),
        (
            &["standalone", "--secure-port=0", "--leader-elect-renew-deadline=20s"],
            &["renew deadline (20s)", "--leader-elect-"],
        ),
        (&["coordinator", "--listen=7443"], &["--listen", "127.0.0.1:8080"]),
        (&["status", "--fleet=a.b"], &["--fleet", "lower-case"]),
        (&["status", "-o", "xml"], &["xml", "json"]),
        (&["locate", "shop"], &["KIND/NAME", "namespace/shop"]),
    ];
    for (arguments, phrases) in cases {
        fails(&t, arguments, phrases).await?;
    }
    Ok(())
}

async fn a_missing_or_wrong_kubeconfig(t: Context) -> Result<()> {
    let garbled = t.cluster().dir().join(t.unique("kubeconfig"));
    std::fs::write(&garbled, "clusters: [")?;
    let garbled = garbled.to_str().context("a path that is not text")?;
    for command in ["coordinator", "worker", "status"] {
        fails(&t, &[command, "--kubeconfig=/no/such/file"], &["/no/such/file", "--kubeconfig"]).await?;
        fails(&t, &[command, "--kubeconfig", garbled], &[garbled, "--kubeconfig"]).await?;
        fails(&t, &[command, "--context=elsewhere"], &["elsewhere", "--context"]).await?;
    }
    Ok(())
}

async fn a_missing_permission(t: Context) -> Result<()> {
    let nobody = format!("--kubeconfig={}", t.cluster().kubeconfig_for(&Identity::user("nobody"))?.display());
    fails(&t, &["coordinator", &nobody], &["missing permission", "leases", "RBAC"]).await?;
    fails(&t, &["worker", &nobody], &["missing permission", "RBAC"]).await?;
    fails(&t, &["status", &nobody], &["shoal-coordinator", "RBAC"]).await
}

async fn a_port_in_use(t: Context) -> Result<()> {
    let taken = TcpListener::bind("127.0.0.1:0")?;
    let (address, namespace) = (taken.local_addr()?.to_string(), t.namespace());
    fails(&t, &["coordinator", "-n", namespace, "--listen", &address], &[&address, "--listen"]).await?;
    fails(
        &t,
        &["worker", "-n", namespace, NO_CONTROLLERS, "--metrics-listen", &address],
        &[&address, "--metrics-listen"],
    )
    .await
}

async fn a_missing_namespace(t: Context) -> Result<()> {
    fails(&t, &["coordinator", "--namespace=nowhere"], &["\"nowhere\" does not exist", "--namespace"]).await
}

async fn an_admin_command_with_no_fleet_to_ask(t: Context) -> Result<()> {
    let status = ["status", "--namespace", t.namespace()];
    fails(&t, &status, &["no coordinator leads", "shoal coordinator"]).await?;

    let rig = Rig::spawn(&t, idle_options(&t, 1, 0)).await?;
    ensure!(!eventually("the coordinator answers", || rig.status()).await?.settled);
    rig.member("coordinator-0")?.process().signal(shoal_testbed::Signal::STOP)?;
    fails(&t, &status, &["cannot reach coordinator \"coordinator-0\"", "no answer"]).await?;
    rig.kill("coordinator-0").await?;
    fails(&t, &status, &["cannot reach coordinator \"coordinator-0\"", "refused"]).await?;
    rig.finish()
}
