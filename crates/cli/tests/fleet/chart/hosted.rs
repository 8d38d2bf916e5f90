//! A fleet whose pods are in one cluster, and which manages another, as under Kamaji or Gardener.

use std::fs;

use shoal_testbed::{Cluster, ClusterOptions, Fleet, FleetOptions, Identity, Stock, harness::prelude::*};

use super::{OWN_CLUSTER, Site, quick, stock_options};
use crate::rig::{self, SHOAL};

const RBAC: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/rbac.yaml");

pub fn tests() -> Vec<Test> {
    OWN_CLUSTER.of(tests![
        #[alone]
        the_manifest_puts_the_fleets_leases_first,
        #[alone]
        #[slow]
        a_fleet_manages_another_cluster_through_a_kubeconfig,
    ])
}

async fn the_manifest_puts_the_fleets_leases_first(t: Context) -> Result<()> {
    let (kubectl, stock) = (t.cluster().kubectl("kube-system"), t.cluster().client_for(&Identity::stock())?);
    kubectl.run_args(&["apply", "-f", RBAC]).await?;
    let lease = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/shoal-coordinator";
    for (method, path, level) in [
        ("PATCH", lease, "leader-election"),
        ("GET", "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/shoal-plan", "leader-election"),
        ("GET", "/api/v1/pods?limit=1", "workload-high"),
    ] {
        let expected = t.get("prioritylevelconfiguration", level).await?;
        eventually(&format!("{method} {path} is in {level}"), || async {
            let request = http::Request::builder().method(method).uri(path).body(kube::client::Body::empty())?;
            let reply = stock.send(request).await?;
            ensure!(reply.headers().get("x-kubernetes-pf-prioritylevel-uid").is_some_and(|uid| uid == expected.uid()));
            Ok(())
        })
        .await?;
    }
    kubectl.run_args(&["delete", "-f", RBAC]).await.map(drop)
}

async fn a_fleet_manages_another_cluster_through_a_kubeconfig(t: Context) -> Result<()> {
    let site = Site::new(&t, t.namespace(), "shoal").await?;
    site.explain(manage_a_tenant(&t, &site).await)
}

async fn manage_a_tenant(t: &Context, site: &Site) -> Result<()> {
    let tenant = Cluster::start(ClusterOptions::default()).await?;
    tenant.kubectl("kube-system").run_args(&["apply", "-f", RBAC]).await?;
    let management = Stock::start(t.cluster(), stock_options()).await?;
    let stock = Stock::start(&tenant, stock_options()).await?;

    let kubeconfig = tenant.kubeconfig_for(&Identity::stock())?;
    let [kubeconfig, certificate, key, token_key] =
        [&kubeconfig, tenant.ca_file(), tenant.ca_key_file(), tenant.service_account_key_file()]
            .map(fs::read_to_string);
    // Only apiServer leads to the tenant.
    let kubeconfig = kubeconfig?.replace(tenant.url(), t.cluster().url());
    let port: u16 = tenant.url().rsplit(':').next().unwrap_or_default().parse()?;
    for (name, files) in [
        ("tenant", json!({"controller-manager.conf": kubeconfig})),
        ("keys", json!({"ca.crt": certificate?, "ca.key": key?, "sa.key": token_key?})),
    ] {
        t.create(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": files}))
            .await?;
    }
    let values = json!({
        "kubeconfig": {"secretName": "tenant", "key": "controller-manager.conf"},
        "apiServer": {"host": "127.0.0.1", "port": port},
        "signingKeys": {"source": "secret", "secretName": "keys"},
        "takeover": true,
    });
    site.release.install(&quick().with(values)).await?;
    drop(stock);

    Fleet::of_pods(&tenant, site.kubelet.clone(), FleetOptions::new(SHOAL)).wait_all_serving().await?;
    rig::expect_repair(&tenant.objects("default")).await?;
    ensure!(management.process().is_running(), "the management cluster's manager was displaced");
    site.expect_none("roles clusterroles flowschemas validatingadmissionpolicies configmaps secrets leases").await?;

    let stock = Stock::spawn(&tenant, stock_options())?;
    site.release.uninstall().await?;
    ensure!(stock.has_led(), "the tenant's stock has not resumed");
    let kinds = "configmaps,secrets,leases,validatingadmissionpolicies,validatingadmissionpolicybindings";
    let left = tenant.kubectl("kube-system").run(&format!("get {kinds} --output=name")).await?;
    ensure!(!left.contains("/shoal-"), "the tenant still has {left}");
    Ok(())
}
