//! The readiness of ServiceCIDRs, and their deletion. Any Service may get its address from a new range, so these
//! tests keep out of the cluster where others make Services.

use std::time::Instant;

use shoal_testbed::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![a_deleted_range_waits_for_its_addresses, another_range_can_take_the_addresses_over]
}

async fn create_range(t: &Context, suffix: &str, range: &str) -> Result<String> {
    let name = t.unique(suffix);
    let (metadata, spec) = (json!({"name": name}), json!({"cidrs": [range]}));
    t.create(json!({"apiVersion": "networking.k8s.io/v1", "kind": "ServiceCIDR", "metadata": metadata, "spec": spec}))
        .await?;
    let cidr = t.wait_for("servicecidr", &name, |cidr| cidr.condition("Ready")["status"] == "True").await?;
    ensure!(cidr.condition("Ready")["message"] == "Kubernetes Service CIDR is ready", "{cidr}");
    ensure!(cidr["metadata"]["finalizers"] == json!(["networking.k8s.io/service-cidr-finalizer"]), "{cidr}");
    Ok(name)
}

/// Takes an address from the range, and deletes the range.
async fn delete_in_use(t: &Context, range: &str, address: &str) -> Result<()> {
    let service = fixtures::service("web").with(json!({"spec": {"clusterIP": address}}));
    eventually("the API server allocates from the range", || t.create(service.clone())).await?;
    t.delete("servicecidr", range).await?;
    let cidr = t.wait_for("servicecidr", range, |cidr| cidr.condition("Ready")["status"] == "False").await?;
    let message =
        "There are still IPAddresses referencing the ServiceCIDR, please remove them or create a new ServiceCIDR";
    ensure!(
        cidr.condition("Ready")["reason"] == "Terminating" && cidr.condition("Ready")["message"] == message,
        "{cidr}"
    );
    Ok(())
}

async fn a_deleted_range_waits_for_its_addresses(t: Context) -> Result<()> {
    let range = create_range(&t, "a", "10.201.0.0/30").await?;
    delete_in_use(&t, &range, "10.201.0.1").await?;
    consistently(Duration::from_secs(12), "it outlasts the grace period", || t.get("servicecidr", &range)).await?;
    t.delete("service", "web").await?;
    t.wait_gone("servicecidr", &range).await
}

async fn another_range_can_take_the_addresses_over(t: Context) -> Result<()> {
    let (old, started) = (create_range(&t, "old", "10.202.0.0/30").await?, Instant::now());
    delete_in_use(&t, &old, "10.202.0.1").await?;
    let new = create_range(&t, "new", "10.202.0.0/29").await?;
    t.wait_gone("servicecidr", &old).await?;
    ensure!(started.elapsed() >= Duration::from_secs(9), "it went after {:?}", started.elapsed());
    t.delete("servicecidr", &new).await
}
