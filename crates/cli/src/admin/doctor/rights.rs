//! Whether RBAC allows the user to install or run the admin commands, and the fleet to do its work.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use shoal_api::{Audience, ClusterError, MANAGER_NAMESPACE};
use shoal_controllers::{
    Settings,
    settings::{Features, go},
};
use shoal_runtime::{Engine, EngineOptions, Health, Permission};

use super::{Check, Finding, FleetPod, FleetSnapshot, command_line::flag, some_of};
use crate::admin::{Remote, cluster::Cluster, lease};

const RIGHTS: Check = Check("rights");

const CONCURRENCY: usize = 8;

pub(super) async fn of_the_user(remote: &Remote, installed: bool) -> Vec<Finding> {
    let (namespace, fleet) = (remote.directory.namespace(), remote.directory.fleet());
    let own = |verb, group, resource| Permission::new(verb, group, resource).in_namespace(namespace);
    let (task, needed) = if installed {
        let needed = BTreeSet::from([
            own("get", "coordination.k8s.io", "leases").named(fleet.object_name("coordinator")),
            own("get", "", "secrets").named(Audience::Admin.secret_name(fleet)),
            own("get", "coordination.k8s.io", "leases").named(remote.directory.plan_name()),
            own("patch", "coordination.k8s.io", "leases").named(remote.directory.plan_name()),
        ]);
        ("change the fleet", needed)
    } else {
        let (rbac, policies) = ("rbac.authorization.k8s.io", "admissionregistration.k8s.io");
        let system = |verb, group, resource| Permission::new(verb, group, resource).in_namespace(MANAGER_NAMESPACE);
        let needed = BTreeSet::from([
            // The chart's objects, and Helm's record.
            Permission::new("create", rbac, "clusterroles"),
            Permission::new("create", rbac, "clusterrolebindings"),
            Permission::new("create", "flowcontrol.apiserver.k8s.io", "flowschemas"),
            own("create", rbac, "roles"),
            own("create", rbac, "rolebindings"),
            system("create", rbac, "roles"),
            system("create", rbac, "rolebindings"),
            own("create", "", "serviceaccounts"),
            own("create", "", "secrets"),
            own("create", "", "pods"),
            own("create", "apps", "deployments"),
            own("create", "policy", "poddisruptionbudgets"),
            // RBAC lets nobody grant a right that they lack. These are the fleet's rights that an installer most likely
            // lacks.
            Permission::new("get", "*", "*"),
            Permission::new("list", "*", "*"),
            Permission::new("watch", "*", "*"),
            Permission::new("create", policies, "validatingadmissionpolicies"),
            Permission::new("impersonate", "authentication.k8s.io", &format!("userextras/{}", fleet.epoch_key())),
            system("impersonate", "", "serviceaccounts"),
        ]);
        ("install a fleet", needed)
    };
    vec![match denied(&remote.cluster(), None, &needed).await {
        Ok(denied) if denied.is_empty() => RIGHTS.ok(format!("you may {task}")),
        Ok(denied) => RIGHTS.warning(
            format!("you cannot {task}, as you may not {}", some_of(denied)),
            "use a kubeconfig with more rights, or grant these with RBAC",
        ),
        Err(error) => RIGHTS.not_made(&error),
    }]
}

/// Checks `user` for all that a fleet does, or else each pod's account for what that pod does.
pub(super) async fn of_the_fleet(
    remote: &Remote,
    seen: &FleetSnapshot,
    pods: &[FleetPod],
    user: Option<&str>,
) -> Vec<Finding> {
    let namespace = remote.directory.namespace();
    let commands: BTreeSet<(String, Vec<String>)> = match user {
        Some(user) => [(user.to_owned(), vec!["standalone".to_owned()])].into(),
        None => (pods.iter().filter(|pod| flag(&pod.command, "kubeconfig").is_none()))
            .map(|pod| (format!("system:serviceaccount:{namespace}:{}", pod.account), pod.command.clone()))
            .collect(),
    };
    let mut needs = BTreeMap::<String, BTreeSet<Permission>>::new();
    for (user, command) in commands {
        needs.entry(user).or_default().extend(needed_by(remote, seen, &command));
    }
    let mut findings = Vec::new();
    for (user, needed) in needs {
        findings.push(match denied(&remote.cluster(), Some(&user), &needed).await {
            Ok(denied) if denied.is_empty() => RIGHTS.ok(format!("{user} has the {} that it needs", needed.len())),
            Ok(denied) => RIGHTS.fault(
                format!("{user} may not {}", some_of(denied)),
                "restore the chart's roles with `helm upgrade`, or for stock's user apply deploy/rbac.yaml",
            ),
            Err(error) => RIGHTS.not_made(&error),
        });
    }
    findings
}

/// What the process would check as it starts, but for the controllers that need a key: those files are not here.
fn needed_by(remote: &Remote, seen: &FleetSnapshot, command: &[String]) -> Vec<Permission> {
    let subcommand = command.first().map_or("", String::as_str);
    let is_shadow = command.iter().any(|word| word == "--shadow");
    let directory = &if is_shadow { remote.directory.clone().into_shadow() } else { remote.directory.clone() };
    let mut needed = Vec::new();
    if matches!(subcommand, "coordinator" | "standalone") {
        needed.extend(shoal_coordinator::permissions(directory));
    }
    // Only an operator itself knows what its controllers need.
    if matches!(subcommand, "worker" | "standalone") {
        let choices: Vec<_> = flag(command, "controllers").unwrap_or("*").split(',').map(String::from).collect();
        let features = seen.plan().and_then(|plan| Some(Features::of(plan.kubernetes()?.followed())));
        let settings = Settings { features: features.unwrap_or_default(), ..Settings::default() };
        let controllers = shoal_controllers::select(&choices, &settings).unwrap_or_default();
        let label_objects = flag(command, "label-objects").is_none_or(|on| go::boolean(on) != Ok(false));
        let options = EngineOptions { fleet: directory.fleet().clone(), label_objects, ..EngineOptions::default() };
        let start = if is_shadow { Engine::shadow } else { Engine::start };
        needed.extend(start(remote.client.clone(), options, controllers, Health::default()).permissions());
    }
    if subcommand != "coordinator" {
        let private = directory.private_lease();
        let named = if is_shadow { Some(private.as_str()) } else { flag(command, "leader-elect-resource-name") };
        let leases = named.map_or(lease::manager_leases(seen.plan()), |it| [it].into());
        needed.extend(leases.into_iter().flat_map(|key| shoal_worker::permissions(directory, key)));
    }
    needed
}

/// Those of `needed` that `user` lacks, or with no name the caller.
async fn denied<'a>(
    cluster: &Cluster,
    user: Option<&str>,
    needed: impl IntoIterator<Item = &'a Permission>,
) -> Result<Vec<&'a Permission>, ClusterError> {
    let reviews = stream::iter(needed).map(|permission| async move {
        let (resource, mut spec) =
            user.map_or(("selfsubjectaccessreviews", json!({})), |user| ("subjectaccessreviews", subject(user)));
        spec["resourceAttributes"] = json!(permission);
        let review = cluster.post(&format!("/apis/authorization.k8s.io/v1/{resource}"), &json!({"spec": spec})).await?;
        Ok::<_, ClusterError>((review.unwrap_or_default()["status"]["allowed"] != true).then_some(permission))
    });
    Ok(reviews.buffered(CONCURRENCY).try_collect::<Vec<_>>().await?.into_iter().flatten().collect())
}

/// A user, with the groups that the name implies.
fn subject(user: &str) -> Value {
    let mut groups = vec!["system:authenticated".to_owned()];
    if let Some((namespace, _)) = user.strip_prefix("system:serviceaccount:").and_then(|rest| rest.split_once(':')) {
        groups.extend(["system:serviceaccounts".to_owned(), format!("system:serviceaccounts:{namespace}")]);
    }
    json!({"user": user, "groups": groups})
}
