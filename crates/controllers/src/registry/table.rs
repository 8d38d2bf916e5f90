//! One row for each controller. The chart's lists are written from these: see `chart.rs`.
//!
//! A `register` function that reads flags takes `&Settings`, and is named without a closure.
//!
//! A row may go on with `.alias("old-name")`, `.off_by_default()`, `.behind(&[Gate])`, `.needs_cloud()`, and `.syncs(…)` for
//! the flag that sets its concurrency.

use super::descriptor::{ControllerDescriptor, Outcome};
use crate::{api, cloud, identity, lifecycle, network, nodes, policy, settings::Gate::*, storage, workloads};

/// Lets each `register` function have its own [`Outcome`].
macro_rules! row {
    ($name:literal, $register:expr) => {
        ControllerDescriptor::new($name, |settings| ($register)(settings).registered())
    };
}

/// Every controller.
pub const CONTROLLERS: &[ControllerDescriptor] = &[
    // Workloads
    row!("replicaset", workloads::replicaset::register).syncs(|flags| flags.workloads.concurrent_replicaset_syncs),
    row!("replicationcontroller", |_| workloads::replicaset::register_replication_controllers())
        .syncs(|flags| flags.workloads.concurrent_rc_syncs),
    row!("deployment", workloads::deployment::register).syncs(|flags| flags.workloads.concurrent_deployment_syncs),
    row!("statefulset", workloads::statefulset::register).syncs(|flags| flags.workloads.concurrent_statefulset_syncs),
    row!("daemonset", workloads::daemonset::register).syncs(|flags| flags.workloads.concurrent_daemonset_syncs),
    row!("job", workloads::job::register).syncs(|flags| flags.workloads.concurrent_job_syncs),
    row!("cronjob", |_| workloads::cronjob::register()).syncs(|flags| flags.workloads.concurrent_cron_job_syncs),
    row!("ttl-after-finished", |_| workloads::ttl_after_finished::register())
        .syncs(|flags| flags.workloads.concurrent_ttl_after_finished_syncs),
    row!("podgroup-protection", |_| workloads::pod_group_protection::register()).behind(&[GenericWorkload]),
    row!("horizontal-pod-autoscaler", policy::autoscaler::register)
        .alias("horizontalpodautoscaling")
        .syncs(|flags| flags.policy.concurrent_horizontal_pod_autoscaler_syncs),
    row!("disruption", |_| policy::disruption::register()).syncs(|flags| flags.policy.concurrent_disruption_syncs),
    // Network
    row!("endpoints", network::endpoints::register)
        .alias("endpoint")
        .syncs(|flags| flags.network.concurrent_endpoint_syncs),
    row!("endpointslice", network::endpointslice::register)
        .syncs(|flags| flags.network.concurrent_service_endpoint_syncs),
    row!("endpointslice-mirroring", network::mirroring::register)
        .alias("endpointslicemirroring")
        .syncs(|flags| flags.network.mirroring_concurrent_service_endpoint_syncs),
    row!("service-cidr", |_| network::service_cidr::register()),
    // Lifecycle
    row!("garbage-collector", lifecycle::garbage_collector::register)
        .alias("garbagecollector")
        .syncs(|flags| flags.lifecycle.concurrent_gc_syncs),
    row!("namespace", |_| lifecycle::namespace::register()).syncs(|flags| flags.lifecycle.concurrent_namespace_syncs),
    row!("resourcequota", policy::resource_quota::register).syncs(|flags| flags.policy.concurrent_resource_quota_syncs),
    row!("pod-garbage-collector", lifecycle::pod_garbage_collector::register).alias("podgc"),
    // Nodes
    row!("node-lifecycle", nodes::node_lifecycle::register).alias("nodelifecycle"),
    row!("taint-eviction", nodes::taint_eviction::register),
    row!("device-taint-eviction", nodes::device_taint_eviction::register)
        .behind(&[DynamicResourceAllocation, DRADeviceTaints])
        .syncs(|flags| flags.nodes.concurrent_device_taint_eviction_syncs),
    row!("node-ipam", nodes::node_ipam::register).alias("nodeipam"),
    row!("ttl", |_| nodes::ttl::register()),
    // Storage
    row!("persistentvolume-binder", storage::binder::register),
    row!("persistentvolume-protection", |_| storage::protection::volume::register()).alias("pv-protection"),
    row!("volumeattributesclass-protection", |_| storage::protection::attributes_class::register())
        .behind(&[VolumeAttributesClass]),
    row!("persistentvolume-attach-detach", storage::attach_detach::register).alias("attachdetach"),
    row!("persistentvolume-expander", |_| storage::expander::register()),
    row!("persistentvolumeclaim-protection", storage::protection::claim::register).alias("pvc-protection"),
    row!("ephemeral-volume", |_| storage::ephemeral::register())
        .syncs(|flags| flags.storage.concurrent_ephemeralvolume_syncs),
    row!("resourceclaim", storage::resource_claim::register)
        .alias("resource-claim-controller")
        .behind(&[DynamicResourceAllocation])
        .syncs(|flags| flags.storage.concurrent_resourceclaim_syncs),
    row!("resourcepoolstatusrequest", storage::pool_status::register).behind(&[DRAResourcePoolStatus]),
    row!("selinux-warning", storage::selinux::register).off_by_default().behind(&[SELinuxChangePolicy]),
    // Identity
    row!("serviceaccount", |_| identity::service_account::register()),
    row!("root-ca-certificate-publisher", identity::root_ca_publisher::register).alias("root-ca-cert-publisher"),
    row!("serviceaccount-token", identity::token::tokens_controller::register)
        .syncs(|flags| flags.identity.concurrent_serviceaccount_token_syncs),
    row!("legacy-serviceaccount-token-cleaner", identity::token::cleaner::register)
        .alias("legacy-service-account-token-cleaner"),
    row!("certificatesigningrequest-approving", |_| identity::csr::approving::register()).alias("csrapproving"),
    row!("certificatesigningrequest-signing", identity::csr::signing::register).alias("csrsigning"),
    row!("certificatesigningrequest-cleaner", |_| identity::csr::cleaner::register()).alias("csrcleaner"),
    row!("bootstrap-signer", |_| identity::bootstrap::signer::register()).alias("bootstrapsigner").off_by_default(),
    row!("token-cleaner", |_| identity::bootstrap::register_cleaner()).alias("tokencleaner").off_by_default(),
    row!("clusterrole-aggregation", |_| identity::role_aggregation::register()),
    row!("podcertificaterequest-cleaner", |_| identity::pod_certificate_cleaner::register())
        .behind(&[PodCertificateRequest]),
    row!("kube-apiserver-serving-clustertrustbundle-publisher", identity::trust_bundle::register)
        .behind(&[ClusterTrustBundle]),
    // API
    row!("validatingadmissionpolicy-status", |_| api::policy_status::register())
        .syncs(|flags| flags.api.concurrent_validating_admission_policy_status_syncs),
    row!("storage-version-migrator", api::migrator::register)
        .alias("svm")
        .behind(&[StorageVersionMigrator, InformerResourceVersion]),
    row!("storageversion-garbage-collector", |_| api::storage_versions::register())
        .alias("storage-version-gc")
        .behind(&[APIServerIdentity, StorageVersionAPI]),
    // Cloud
    row!("service-lb", cloud::service_lb::register)
        .alias("service")
        .needs_cloud()
        .syncs(|flags| flags.cloud.concurrent_service_syncs),
    row!("node-route", cloud::routes::register).alias("route").needs_cloud(),
    row!("cloud-node-lifecycle", cloud::node_lifecycle::register).needs_cloud(),
];
