//! The Secrets that hold long-lived ServiceAccount tokens.

use shoal_testbed::{Objects, Stock, StockOptions, harness::prelude::*};

use super::{KEYED, decode, who_is};

pub const SHORT_PERIOD: &str = "--legacy-service-account-token-clean-up-period=1s";

const ACCOUNT_UID: &str = "kubernetes.io/service-account.uid";
const INVALID_SINCE: &str = "kubernetes.io/legacy-token-invalid-since";

pub fn tests() -> Vec<Test> {
    let mut all =
        tests![a_token_secret_is_filled_and_logs_in, a_token_goes_with_its_account, a_deleted_token_is_unlisted];
    all.extend(KEYED.of(tests![an_unused_generated_token_is_retired]));
    all
}

fn account(name: &str, secrets: &[&str]) -> Value {
    let secrets: Vec<_> = secrets.iter().map(|name| json!({"name": name})).collect();
    json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}, "secrets": secrets})
}

fn secret(name: &str, account: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": name, "annotations": {"kubernetes.io/service-account.name": account}},
        "type": "kubernetes.io/service-account-token",
    })
}

async fn wait_filled(t: &Context, name: &str) -> Result<Value> {
    t.wait_for("secret", name, |secret| secret["data"]["token"].is_string()).await
}

async fn a_token_secret_is_filled_and_logs_in(t: Context) -> Result<()> {
    let robot = t.create(account("robot", &[])).await?;
    t.create(secret("key", "robot").with(json!({"stringData": {"note": "kept"}}))).await?;
    let filled = wait_filled(&t, "key").await?;
    let data = &filled["data"];
    ensure!(decode(&data["ca.crt"]) == std::fs::read_to_string(t.cluster().ca_file())?);
    ensure!(decode(&data["namespace"]) == t.namespace() && decode(&data["note"]) == "kept");
    ensure!(filled["metadata"]["annotations"][ACCOUNT_UID] == robot.uid());

    let client = Objects::new(t.cluster().client_with_token(&decode(&data["token"]))?, "");
    let user = eventually("the token logs in", || who_is(&client)).await?;
    ensure!(user["username"] == format!("system:serviceaccount:{}:robot", t.namespace()) && user["uid"] == robot.uid());

    // An ECDSA signature differs each time, so equal data means that the token was kept.
    t.patch("secret", "key", json!({"data": {"ca.crt": "AA==", "namespace": null}})).await?;
    t.wait_for("secret", "key", |secret| secret["data"] == *data).await?;
    t.patch("secret", "key", json!({"data": {"token": null}})).await?;
    wait_filled(&t, "key").await?;
    ensure!(t.get("serviceaccount", "robot").await?["secrets"].is_null());
    Ok(())
}

async fn a_token_goes_with_its_account(t: Context) -> Result<()> {
    t.create(account("robot", &[])).await?;
    t.create(secret("opaque", "robot").with(json!({"type": "Opaque"}))).await?;
    t.create(secret("nobody", "nobody")).await?;
    t.create(secret("namesake", "robot").with(json!({"metadata": {"annotations": {ACCOUNT_UID: "another"}}}))).await?;
    for (name, account) in [("doomed", "robot"), ("spared", "default")] {
        t.create(secret(name, account)).await?;
        wait_filled(&t, name).await?;
    }
    t.wait_gone("secret", "nobody").await?;
    t.wait_gone("secret", "namesake").await?;

    t.delete("serviceaccount", "robot").await?;
    t.wait_gone("secret", "doomed").await?;
    let left = t.list("secrets", "").await?;
    ensure!(left.iter().map(Json::name).eq(["opaque", "spared"]) && left[0]["data"].is_null());
    Ok(())
}

async fn a_deleted_token_is_unlisted(t: Context) -> Result<()> {
    let rest = json!({"imagePullSecrets": [{"name": "pull"}], "automountServiceAccountToken": false});
    t.create(account("robot", &["key", "absent"]).with(rest.clone())).await?;
    t.create(secret("key", "robot")).await?;
    wait_filled(&t, "key").await?;
    t.delete("secret", "key").await?;
    let robot = t.wait_for("serviceaccount", "robot", |robot| robot["secrets"] == json!([{"name": "absent"}])).await?;
    ensure!(robot.clone().with(rest) == robot, "{robot}");
    Ok(())
}

async fn an_unused_generated_token_is_retired(t: Context) -> Result<()> {
    let long_invalid = json!({INVALID_SINCE: "2020-01-01"});
    let secrets = [
        ("handmade", long_invalid.clone()),
        ("idle", json!({})),
        ("invalid", long_invalid.clone()),
        ("mounted", long_invalid),
        ("used", json!({"kubernetes.io/legacy-token-last-used": "2999-01-01"})),
    ];
    t.create(account("robot", &["idle", "invalid", "mounted", "used"])).await?;
    let volumes = json!([{"name": "token", "secret": {"secretName": "mounted"}}]);
    t.create(fixtures::pod("user").with(json!({"spec": {"volumes": volumes}}))).await?;
    for (name, labels) in secrets {
        t.create(secret(name, "robot").with(json!({"metadata": {"labels": labels}}))).await?;
        wait_filled(&t, name).await?;
    }
    let all_there = || t.wait_count("secrets", "", 5);
    consistently(Duration::from_secs(2), "tokens outlive the period while tracking is new", all_there).await?;

    let tracking = "kube-apiserver-legacy-service-account-token-tracking";
    t.within("kube-system").patch("configmap", tracking, json!({"data": {"since": "2020-01-01"}})).await?;
    // Stock sweeps only when it starts, and then daily.
    let args = ["--leader-elect=false", "--controllers=legacy-service-account-token-cleaner", SHORT_PERIOD];
    let options =
        StockOptions { name: "sweeper".into(), args: args.map(String::from).into(), ..StockOptions::default() };
    let _sweeper = t.is_stock().then(|| Stock::spawn(t.cluster(), options)).transpose()?;

    t.wait_gone("secret", "invalid").await?;
    let idle = t.wait_for("secret", "idle", |secret| secret["metadata"]["labels"][INVALID_SINCE].is_string()).await?;
    let since: jiff::civil::Date = serde_json::from_value(idle["metadata"]["labels"][INVALID_SINCE].clone())?;
    ensure!(since.year() > 2020, "{since}");
    consistently(Duration::from_secs(1), "the other tokens are left alone", || async {
        ensure!(t.list("secrets", INVALID_SINCE).await?.iter().map(Json::name).eq(["handmade", "idle", "mounted"]));
        t.get("secret", "used").await
    })
    .await
}
