//! Workers that lack a key, and servers that lack an API.

use shoal_testbed::{MemberSpec, harness::prelude::*};

use crate::rig::{self, Rig, expect_failure, options};

pub fn tests() -> Vec<Test> {
    tests![a_role_goes_only_where_its_key_is, a_bad_key_stops_start_up, a_gate_without_its_api_holds_nothing_up]
}

fn serving_pair(t: &Context, key: &std::path::Path) -> [String; 2] {
    [("cert", t.cluster().ca_file()), ("key", key)]
        .map(|(part, file)| format!("--cluster-signing-kubelet-serving-{part}-file={}", file.display()))
}

async fn a_role_goes_only_where_its_key_is(t: Context) -> Result<()> {
    let mut options = options(&t, 1, 1);
    let keyless = ["--controllers=csrsigning,serviceaccount-token", "--service-account-private-key-file="];
    options.worker_args.extend(keyless.map(String::from));
    let rig = Rig::start(&t, options).await?;
    let table = rig.cli().run("status").await?;
    let reasons = [
        "client-signer, kubelet-client-signer, kubelet-serving-signer, legacy-signer: no worker has both \
         --cluster-signing-cert-file and --cluster-signing-key-file",
        "token-signer: no worker has --service-account-private-key-file",
    ];
    ensure!(table.contains("(settled)") && reasons.iter().all(|reason| table.contains(reason)), "{table}");

    let args = serving_pair(&t, t.cluster().ca_key_file()).into();
    rig.add(MemberSpec { args, ..MemberSpec::worker("worker-1") })?;
    rig.wait_all_serving().await?;
    let vacant = |status: &Value| -> Vec<Value> {
        status["vacantRoles"].as_array().into_iter().flatten().map(|vacancy| vacancy["role"].clone()).collect()
    };
    let status = rig.json("status").await?;
    ensure!(
        status["workers"][0]["roles"] == json!([])
            && status["workers"][1]["roles"] == json!(["kubelet-serving-signer"]),
        "{status}"
    );
    ensure!(vacant(&status) == ["client-signer", "kubelet-client-signer", "legacy-signer", "token-signer"], "{status}");

    rig.terminate("worker-1").await?;
    rig.wait_settled().await?;
    eventually("the role is vacant again", || async {
        ensure!(vacant(&rig.json("status").await?).len() == 5);
        Ok(())
    })
    .await?;
    rig.finish()
}

async fn a_bad_key_stops_start_up(t: Context) -> Result<()> {
    let [certificate, another_key] = serving_pair(&t, t.cluster().service_account_key_file());
    let no_key = format!("--service-account-private-key-file={}", t.cluster().ca_file().display());
    let cases: [(&[&str], &[&str]); 3] = [
        (&["worker", &certificate, &another_key], &["does not belong", "--cluster-signing-kubelet-serving-key-file"]),
        (&["worker", &no_key], &["no PEM private key", "--service-account-private-key-file"]),
        (&["worker", "--service-account-private-key-file=/no/such/file"], &["/no/such/file", "cannot be read"]),
    ];
    for (arguments, phrases) in cases {
        expect_failure(&rig::spawn(&t, arguments)?, phrases).await?;
    }
    Ok(())
}

async fn a_gate_without_its_api_holds_nothing_up(t: Context) -> Result<()> {
    let mut options = options(&t, 1, 1);
    let flags = [
        "--controllers=svm,storage-version-gc,podcertificaterequest-cleaner",
        "--controllers=kube-apiserver-serving-clustertrustbundle-publisher",
        "--feature-gates=StorageVersionMigrator=true,InformerResourceVersion=true,StorageVersionAPI=true",
        "--feature-gates=PodCertificateRequest=true,ClusterTrustBundle=true",
    ];
    options.worker_args.extend(flags.map(String::from));
    let rig = Rig::start(&t, options).await?;
    let worker = &rig.json("workers").await?[0];
    ensure!(worker["serving"] == 257 && worker["controllers"].as_array().is_some_and(|it| it.len() == 4), "{worker}");
    let log = rig.member("worker-0")?.process().log();
    ensure!(!log.contains("cannot list") && !log.contains("reconcile failed"), "{log}");
    rig.finish()
}
