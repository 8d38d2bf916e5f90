//! shoal's image on real kubelets. `.ci/full cluster` runs these.

mod availability;
mod hosts;
mod manual;
mod restore;
mod shop;
mod upgrade;

use anyhow::{Result, ensure};
use shoal_kubeadm::{Cluster, tests};

const FLEET: &str = "shoal:kube-system/shoal-plan";

fn main() -> std::process::ExitCode {
    shoal_kubeadm::run(tests![
        upgrade::kubeadm_upgrades_under_the_chart,
        upgrade::a_patch_keeps_a_swapped_image,
        restore::the_fleet_carries_on_from_a_snapshot,
        shop::the_chart_runs_a_cluster,
        availability::three_control_planes_outlive_one_and_the_whole_fleet,
        hosts::a_static_pod_a_unit_and_a_swapped_image_each_run_the_cluster,
        manual::every_command_works_as_written,
    ])
}

/// Does `work` with the fleet in control from start to end, so that none of it can be stock's doing.
async fn under_shoal(cluster: &mut Cluster<'_>, work: impl AsyncFnOnce(&mut Cluster) -> Result<()>) -> Result<()> {
    cluster.until("shoal status --check").await?;
    let before = cluster.tenure().await?;
    ensure!(before.starts_with(FLEET), "the Lease is with {before}");
    work(cluster).await?;
    let after = cluster.tenure().await?;
    ensure!(after == before, "the Lease went from {before} to {after}");
    Ok(())
}

/// Waits until the fleet, or else stock, holds the Lease.
async fn await_holder(cluster: &Cluster<'_>, is_fleet: bool) -> Result<()> {
    let holder = "kubectl -n kube-system get lease kube-controller-manager -o 'jsonpath={.spec.holderIdentity}'";
    let pattern = if is_fleet { FLEET } else { "control-.*" };
    cluster.until(&format!("{holder} | grep -x '{pattern}'")).await.map(drop)
}

/// Some manager takes a Job from a new namespace to its end, on a real kubelet.
async fn runs_a_job(cluster: &Cluster<'_>) -> Result<()> {
    let job = r#"
        apiVersion: batch/v1
        kind: Job
        metadata: {name: once}
        spec:
          template:
            spec:
              restartPolicy: Never
              tolerations: [{key: node-role.kubernetes.io/control-plane}]
              containers: [{name: main, image: registry.example/busybox, command: ["true"]}]"#;
    let script = r#"
        namespace=$(kubectl create --filename - --output 'jsonpath={.metadata.name}' \
            <<<'{"apiVersion": "v1", "kind": "Namespace", "metadata": {"generateName": "job-"}}')
        kubectl --namespace "$namespace" create --filename - <<<"$1"
        kubectl --namespace "$namespace" wait job/once --for condition=Complete --timeout 3m"#;
    cluster.run_with(script, &[job]).await.map(drop)
}
