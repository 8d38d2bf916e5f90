//! The cloud controllers on a real cluster: against a provider that the test steers, and against the real one.

mod controllers;
mod gateway;
mod mock;

use std::path::PathBuf;

use shoal_testbed::{
    Cluster,
    harness::{self, prelude::*},
};

/// Whichever provider a test starts listens here.
fn socket(cluster: &Cluster) -> PathBuf {
    cluster.dir().join("cloud.sock")
}

static CLOUD: Profile = Profile {
    name: "cloud",
    manager_args: |cluster| {
        let flags = "--cloud-provider-timeout=2s --route-reconciliation-period=1s --node-monitor-period=500ms \
            --allocate-node-cidrs --cluster-cidr=10.244.0.0/16";
        let endpoint = format!("--cloud-provider-endpoint=unix://{}", socket(cluster).display());
        Ok(flags.split_whitespace().map(String::from).chain([endpoint]).collect())
    },
    ..Profile::PLAIN
};

fn main() -> std::process::ExitCode {
    harness::run(Setup::default(), [CLOUD.of(controllers::tests()), CLOUD.of(gateway::tests())])
}

fn load_balancer(name: &str) -> Value {
    fixtures::service(name).with(json!({"spec": {"type": "LoadBalancer"}}))
}

async fn wait_address(t: &Context, service: &str, address: &str) -> Result<Value> {
    t.wait_for("service", service, |it| it["status"]["loadBalancer"]["ingress"][0]["ip"] == address).await
}

async fn wait_event(t: &Context, kind: &str, name: &str, reason: &str, text: &str) -> Result<()> {
    eventually(&format!("{name} has an Event {reason} that says {text:?}"), || async {
        let events = t.events(kind, name).await?;
        let says = |event: &Value| event["reason"] == reason && event["message"].to_string().contains(text);
        ensure!(events.iter().any(says), "it has {:?}", events.iter().map(|it| &it["message"]).collect::<Vec<_>>());
        Ok(())
    })
    .await
}

async fn wait_routed(t: &Context, node: &str, status: &str) -> Result<String> {
    let node = t.wait_for("node", node, |node| node.condition("NetworkUnavailable")["status"] == status).await?;
    Ok(node["spec"]["podCIDR"].as_str().unwrap_or_default().to_owned())
}

/// Waits until a check that needs no request holds.
async fn until(what: &str, holds: impl Fn() -> bool) -> Result<()> {
    eventually(what, || async { holds().then_some(()).context("not yet") }).await
}
