//! Whether the API server lets the fleet's own objects be written. A webhook that is down shows in a dry run.

use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{ConfigMap, Secret},
};
use shoal_api::{Audience, ClusterError, Directory};

use super::{Check, Finding, Severity};

const OBJECTS: Check = Check("objects");

/// As in `User "…" cannot patch resource "secrets"`, which says nothing of the fleet.
const RBAC_REFUSAL: &str = "\" cannot ";

pub(super) async fn findings(directory: &Directory) -> Vec<Finding> {
    let fleet = directory.fleet();
    // The fence refuses a dry run under the name of its own probe.
    let names = [directory.plan_name(), Audience::Worker.secret_name(fleet), fleet.object_name("dry-run")];
    let (plan, secret, config_map) = tokio::join!(
        directory.try_out::<Lease>(&names[0]),
        directory.try_out::<Secret>(&names[1]),
        directory.try_out::<ConfigMap>(&names[2]),
    );
    let outcomes = [
        (plan, Severity::Fault, "no shard can move, and no order be given"),
        (secret, Severity::Warning, "the fleet's certificates cannot be issued or replaced"),
        (config_map, Severity::Warning, "the fence may not be confirmed, which slows a failover"),
    ];
    let findings = outcomes.into_iter().filter_map(|(outcome, severity, harm)| {
        let cause = match outcome.err()? {
            ClusterError::Refused(_, said) if said.contains(RBAC_REFUSAL) => return None,
            ClusterError::NoNamespace(_) | ClusterError::Conflict(_) => return None,
            ClusterError::Refused(what, said)
            | ClusterError::Failed(what, said)
            | ClusterError::Unavailable(what, said) => {
                format!("a dry run on {what} failed: {said}")
            }
        };
        let cure = "repair the webhook, policy or encryption key that is at fault, or exempt the fleet's namespace";
        Some(OBJECTS.finds(severity, format!("{harm}: {cause}"), cure))
    });
    findings.collect()
}
