//! Holds the chart's lists to the table of controllers, and rewrites them when asked to.

use std::{collections::BTreeSet, env, fs, net::TcpListener, path::Path};

use serde_json::json;
use shoal_runtime::{Client, ClientOptions, Engine, EngineOptions, Health};

use super::CONTROLLERS;
use crate::Settings;

const REWRITE: &str = "SHOAL_REWRITE=1 cargo test -p shoal-controllers registry::chart";

const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

fn check(file: &str, lines: BTreeSet<String>) {
    let (path, text) = (Path::new(CHECKOUT).join(file), String::from_iter(lines.into_iter().map(|line| line + "\n")));
    if env::var_os("SHOAL_REWRITE").is_some() {
        fs::write(&path, &text).unwrap();
    }
    assert!(fs::read_to_string(path).unwrap() == text, "{file} is stale; run: {REWRITE}");
}

#[test]
fn the_chart_knows_every_name() {
    let names = CONTROLLERS.iter().flat_map(|controller| controller.alias.into_iter().chain([controller.name]));
    check("helm/files/controllers.txt", names.map(String::from).collect());
}

/// The accounts are those that a worker's preflight would ask for with every controller on.
#[tokio::test]
async fn the_chart_lets_workers_impersonate_just_the_controllers_accounts() {
    let (folder, server) = (tempfile::tempdir().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    let provider = format!("--cloud-provider-endpoint=unix://{}/cloud.sock", folder.path().display());
    let root_ca = format!("--root-ca-file={CHECKOUT}/testdata/pki/p256.crt");
    let settings = Settings::parse([&provider, &root_ca, "--allocate-node-cidrs", "--cluster-cidr=10.0.0.0/16"]);
    let controllers = CONTROLLERS.iter().map(|controller| {
        let registration = (controller.register)(&settings).unwrap();
        registration.unwrap_or_else(|| panic!("{} needs a flag that this test does not give", controller.name))
    });

    let kubeconfig = folder.path().join("kubeconfig");
    let config = json!({
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test"}}],
        "clusters": [{"name": "test", "cluster": {"server": format!("http://{}", server.local_addr().unwrap())}}],
    });
    fs::write(&kubeconfig, config.to_string()).unwrap();
    let client = Client::connect(&ClientOptions { kubeconfig: Some(kubeconfig), ..Default::default() }).await.unwrap();
    let engine = Engine::start(client, EngineOptions::default(), controllers.collect(), Health::default());

    let permissions = engine.permissions().into_iter().map(|permission| json!(permission));
    let accounts = permissions.filter(|it| it["verb"] == "impersonate" && it["resource"] == "serviceaccounts");
    check("helm/files/accounts.txt", accounts.map(|it| it["name"].as_str().unwrap().to_owned()).collect());
}
