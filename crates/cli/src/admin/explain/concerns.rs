//! Which controllers' keys name objects of which kind. A key has only a namespace and a name.

use kube::api::ApiResource;
use shoal_controllers::CONTROLLERS;

/// Its keys are of every kind, and begin with the resource.
const GARBAGE_COLLECTOR: &str = "garbage-collector";

/// The first controller of each row is the main one, whose absence is reported. Those with one key for all Nodes are
/// left out.
#[rustfmt::skip]
const CONCERNS: &[(&str, &[&str])] = &[
    ("deployments.apps", &["deployment"]),
    ("replicasets.apps", &["replicaset"]),
    ("statefulsets.apps", &["statefulset"]),
    ("daemonsets.apps", &["daemonset"]),
    ("replicationcontrollers", &["replicationcontroller"]),
    ("jobs.batch", &["job", "ttl-after-finished"]),
    ("cronjobs.batch", &["cronjob"]),
    ("pods", &["pod-garbage-collector", "taint-eviction", "device-taint-eviction", "ephemeral-volume", "resourceclaim", "selinux-warning"]),
    ("services", &["endpointslice", "endpoints", "endpointslice-mirroring", "service-lb"]),
    ("endpoints", &["endpoints", "endpointslice-mirroring"]),
    ("servicecidrs.networking.k8s.io", &["service-cidr"]),
    ("horizontalpodautoscalers.autoscaling", &["horizontal-pod-autoscaler"]),
    ("poddisruptionbudgets.policy", &["disruption"]),
    ("resourcequotas", &["resourcequota"]),
    ("namespaces", &["namespace", "serviceaccount", "root-ca-certificate-publisher"]),
    ("nodes", &["node-lifecycle", "cloud-node-lifecycle"]),
    ("persistentvolumeclaims", &["persistentvolume-binder", "persistentvolumeclaim-protection", "persistentvolume-expander"]),
    ("persistentvolumes", &["persistentvolume-binder", "persistentvolume-protection"]),
    ("volumeattributesclasses.storage.k8s.io", &["volumeattributesclass-protection"]),
    ("resourceclaims.resource.k8s.io", &["resourceclaim"]),
    ("resourcepoolstatusrequests.resource.k8s.io", &["resourcepoolstatusrequest"]),
    ("secrets", &["serviceaccount-token", "legacy-serviceaccount-token-cleaner", "token-cleaner"]),
    ("certificatesigningrequests.certificates.k8s.io", &["certificatesigningrequest-signing", "certificatesigningrequest-approving", "certificatesigningrequest-cleaner"]),
    ("clusterroles.rbac.authorization.k8s.io", &["clusterrole-aggregation"]),
    ("validatingadmissionpolicies.admissionregistration.k8s.io", &["validatingadmissionpolicy-status"]),
    ("storageversionmigrations.storagemigration.k8s.io", &["storage-version-migrator"]),
];

/// As kubectl spells it: `pods`, `deployments.apps`.
pub fn resource(ApiResource { plural, group, .. }: &ApiResource) -> String {
    if group.is_empty() { plural.clone() } else { format!("{plural}.{group}") }
}

pub fn controllers(resource: &str) -> &'static [&'static str] {
    CONCERNS.iter().find(|(known, _)| *known == resource).map_or(&[], |(_, controllers)| controllers)
}

/// Whether a controller's key may be about an object of `resource`. That of a custom controller may be about any.
pub fn is_about(controller: &str, key: &str, resource: &str) -> bool {
    match controller {
        GARBAGE_COLLECTOR => key.split(' ').next() == Some(resource),
        _ => controllers(resource).contains(&controller) || CONTROLLERS.iter().all(|it| it.name != controller),
    }
}

#[test]
fn namesakes_of_other_kinds_are_told_apart() {
    let mut named = CONCERNS.iter().flat_map(|(_, controllers)| *controllers);
    assert_eq!(named.find(|name| CONTROLLERS.iter().all(|it| it.name != **name)), None);

    assert!(is_about("endpointslice", "shop/web", "services") && !is_about("deployment", "shop/web", "services"));
    assert!(
        is_about(GARBAGE_COLLECTOR, "pods shop/web", "pods")
            && !is_about(GARBAGE_COLLECTOR, "pods shop/web", "secrets")
    );
    assert!(is_about("backup", "shop/web", "backups.example.com"));
}
