//! What the Helm chart makes of its values, with nothing installed.

use std::collections::BTreeSet;

use shoal_controllers::CATALOG;
use shoal_testbed::{Release, harness::prelude::*};

pub fn tests() -> Vec<Test> {
    tests![bad_values_fail_by_name, every_controller_can_be_named, every_option_gives_objects_that_the_server_accepts]
}

async fn bad_values_fail_by_name(t: Context) -> Result<()> {
    let release = Release::new(t.cluster(), t.namespace())?;
    for (values, name) in [
        (json!({"takeOver": true}), "takeOver"),
        (json!({"fleet": "Big_Fleet"}), "fleet"),
        (json!({"worker": {"replicas": 0}}), "replicas"),
        (json!({"worker": {"resources": {"limits": {"memory": "1GB"}}}}), "memory"),
        (json!({"coordinator": {"fence": "none"}}), "fence"),
        (json!({"worker": {"extraArgs": ["cluster-cidr=10.0.0.0/8"]}}), "extraArgs"),
        (json!({"worker": {"extraArgs": ["--leader_elect=false"]}}), "worker.extraArgs must not have --leader-elect"),
        (json!({"worker": {"autoscaling": {"minReplicas": 9}}}), "worker.autoscaling.minReplicas"),
        (json!({"leaderElection": {"renewDeadline": "15000ms"}}), "renewDeadline"),
        (json!({"leaderElection": {"resourceName": "beside"}}), "leaderElection.resourceName"),
        (json!({"signingKeys": {"source": "secret"}}), "signingKeys.secretName"),
        (json!({"signingKeys": {"clusterSigningKeyFile": ""}}), "signingKeys.clusterSigningKeyFile"),
        (json!({"controllers": ["*", "-jobs"]}), "controllers has \"-jobs\""),
        (json!({"worker": {"extraArgs": ["--controllers=*"]}}), "set controllers"),
        (json!({"leaderElection": {"retryPeriod": "5ms"}}), "retryPeriod"),
        (json!({"takeover": true}), "signingKeys.source"),
        (json!({"operator": {"image": "sites:1"}}), "set fleet"),
        (json!({"operator": {"image": "sites:1"}, "fleet": "sites"}), "operator.rules"),
        (json!({"takeover": true, "shadow": true}), "a shadow cannot take over"),
    ] {
        let output = release.render(&values).await?;
        ensure!(!output.status.success() && output.stderr.contains(name), "{values} gave: {}", output.stderr);
    }
    Ok(())
}

async fn every_controller_can_be_named(t: Context) -> Result<()> {
    let names = CATALOG.iter().flat_map(|listing| listing.alias.into_iter().chain([listing.name]));
    let names = BTreeSet::from_iter(names);
    ensure!(names == include_str!("../../../../helm/files/controllers.txt").lines().collect());
    let choices = names.iter().flat_map(|name| [name.to_string(), format!("-{name}-controller")]);
    let values = json!({"controllers": Vec::from_iter(choices), "takeover": true, "forceTakeover": true});
    let output = Release::new(t.cluster(), t.namespace())?.render(&values).await?;
    ensure!(output.stdout.contains("- --force"), "{}", output.stderr);
    Ok(())
}

async fn every_option_gives_objects_that_the_server_accepts(t: Context) -> Result<()> {
    let peers = json!([{"namespaceSelector": {"matchLabels": {"team": "operations"}}}]);
    let digest = format!("sha256:{}", "0".repeat(64));
    let values = json!({
        "image": {"digest": digest},
        "imagePullSecrets": [{"name": "registry"}],
        "takeover": true,
        "controllers": ["job", "cronjob"],
        "leaderElection": {"resourceName": "beside"},
        "signingKeys": {"source": "host"},
        "coordinator": {"fence": "timer", "splitAbove": 2_000_000, "extraEnv": [{"name": "SHOAL_LOG", "value": "debug"}]},
        "worker": {
            "autoscaling": {"enabled": true},
            "podLabels": {"team": "platform"},
            "podAnnotations": {"note": "a: b"},
            "podDisruptionBudget": {"maxUnavailable": "50%"},
            "extraVolumes": [{"name": "more", "emptyDir": {}}],
            "extraVolumeMounts": [{"name": "more", "mountPath": "/more"}],
        },
        "nodeSelector": {"pool": "system"},
        "tolerations": [{"key": "system", "operator": "Exists"}],
        "ipFamily": "IPv6",
        "networkPolicy": {"enabled": true, "adminFrom": peers, "metricsFrom": peers},
        "monitoring": {
            "serviceMonitor": {"enabled": true, "job": "stock", "labels": {"release": "prometheus"}},
            "prometheusRule": {"enabled": true},
            "dashboard": {"enabled": true},
        },
    });
    let output = Release::new(t.cluster(), t.namespace())?.render(&values).await?;
    ensure!(output.status.success(), "{}", output.stderr);
    for text in ["--split-above=2000000", "--listen=[::]:7443", &format!("shoal@{digest}")] {
        ensure!(output.stdout.contains(text), "nothing says {text}");
    }

    // Admission wants a pod's account to exist, and this server has none of the Prometheus Operator's kinds.
    t.create(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "shoal-hook"}})).await?;
    let objects: Vec<Value> = serde_saphyr::from_multiple(&output.stdout)?;
    let (foreign, native): (Vec<_>, Vec<_>) =
        objects.into_iter().partition(|object| object["apiVersion"] == "monitoring.coreos.com/v1");
    let monitor = foreign.iter().find(|object| object["kind"] == "ServiceMonitor").context("no ServiceMonitor")?;
    ensure!(monitor["metadata"]["labels"]["release"] == "prometheus", "{monitor}");
    ensure!(monitor["spec"]["endpoints"][0]["relabelings"][0]["replacement"] == "stock", "{monitor}");
    ensure!(foreign.iter().any(|object| object["spec"]["groups"][0]["rules"].is_array()), "there are no alerts");

    let file = t.cluster().dir().join(t.unique("chart.json"));
    std::fs::write(&file, json!({"apiVersion": "v1", "kind": "List", "items": native}).to_string())?;
    let apply = ["apply", "--server-side", "--dry-run=server", "--filename", &file.to_string_lossy()];
    // With no namespace of its own, kubectl takes each object's.
    t.cluster().kubectl("").run_args(&apply).await.map(drop)
}
