//! `shoal unlabel`: takes the slot label off every object. It needs only the API server, and is safe to repeat.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use futures::{StreamExt, stream};
use serde::Serialize;
use serde_json::{Value, json};
use shoal_api::{ClusterError, v1};
use shoal_controllers::settings::go;
use shoal_daemon::FleetFlags;
use tokio::time::{Instant, MissedTickBehavior, interval};

use super::{
    Format, Remote, Unmet,
    cluster::{Cluster, Filter, Resource, text},
    lease::{self, Holder},
    output::{Column, Row, Show, counted, rows},
    printable, selectors, subject,
};

/// The kinds that may bear the label, each with whether a change to its spec could restart pods. Services get it from
/// `kubectl expose`, and go first because a manager copies their labels to their Endpoints and slices.
const LABELLED: [(Resource, bool); 12] = [
    (Resource::new("v1", "services"), false),
    (Resource::new("v1", "endpoints"), false),
    (Resource::new("discovery.k8s.io/v1", "endpointslices"), false),
    (Resource::new("apps/v1", "deployments"), true),
    (Resource::new("apps/v1", "replicasets"), true),
    (Resource::new("apps/v1", "statefulsets"), true),
    (Resource::new("apps/v1", "daemonsets"), true),
    (Resource::new("apps/v1", "controllerrevisions"), false),
    (Resource::new("v1", "replicationcontrollers"), true),
    (Resource::new("batch/v1", "cronjobs"), true),
    (Resource::new("batch/v1", "jobs"), true),
    (Resource::PODS, true),
];

/// Enough to keep the rate with a server that takes a few hundred milliseconds.
const CONCURRENCY: usize = 16;

const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Args)]
pub struct UnlabelFlags {
    /// Only in this namespace
    #[arg(long = "in", value_name = "NAMESPACE", value_parser = shoal_daemon::namespace)]
    within: Option<String>,
    /// Also on objects of this kind, such as an operator's own; may be repeated
    #[arg(long = "kind", value_name = "KIND")]
    kinds: Vec<String>,
    /// Only count the labelled objects
    #[arg(long)]
    dry_run: bool,
    /// Go ahead even if the fleet goes on labelling what it creates, or a selector names the label
    #[arg(long)]
    force: bool,
    /// So many objects a second
    #[arg(long, default_value = "50", value_parser = clap::value_parser!(u32).range(1..=10_000))]
    rate: u32,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    label: String,
    dry_run: bool,
    resources: Vec<Tally>,
    left: Vec<Remaining>,
}

#[derive(Serialize)]
struct Tally {
    resource: String,
    labelled: usize,
    unlabelled: usize,
}

#[derive(Serialize)]
struct Remaining {
    resource: String,
    namespace: String,
    name: String,
    reason: String,
}

struct Labelled {
    namespace: String,
    name: String,
    generation: Option<i64>,
}

pub async fn unlabel(fleet: &FleetFlags, flags: UnlabelFlags) -> Result<()> {
    let (mut remote, label) = (Remote::new(fleet).await?, fleet.fleet.slot_label());
    let cluster = remote.cluster();
    // Unlike a list, this gives up soon on a server that does not answer.
    cluster.get("/version").await?;
    let mut others = Vec::new();
    for kind in &flags.kinds {
        let (other, is_namespaced) = subject::resolve(&cluster.0, &kind.to_lowercase()).await?;
        ensure!(is_namespaced || flags.within.is_none(), "{} are in no namespace: leave out --in", other.plural);
        others.push(other);
    }
    if !flags.force && !flags.dry_run {
        ensure!(
            !is_labelling(&mut remote).await?,
            "the fleet is at work, and labels what it creates: first run `shoal handback`, or give every worker \
             --label-objects=false"
        );
        let dependents = selectors::dependents(&cluster, &label, flags.within.as_deref()).await?;
        let cures: Vec<_> = dependents.iter().map(|it| format!("{it}: {}", it.cure(&label))).collect();
        ensure!(
            cures.is_empty(),
            "these select by {label}, and would lose their pods:\n{}\ncorrect them, or use --force",
            cures.join("\n")
        );
    }

    let mut report = Report { label, dry_run: flags.dry_run, resources: Vec::new(), left: Vec::new() };
    let others = others.iter().map(|other| (Resource::new(&other.api_version, &other.plural), true));
    for (resource, runs_pods) in LABELLED.into_iter().chain(others) {
        sweep(&cluster, resource, runs_pods, &flags, &mut report).await?;
    }
    flags.format.print(&report)?;
    ensure!(report.left.is_empty(), Unmet(format!("the label stays on {}", counted(report.left.len(), "object"))));
    Ok(())
}

/// Workers go on without a coordinator, so it is the Lease that says whether they act.
async fn is_labelling(remote: &mut Remote) -> Result<bool> {
    let plan = remote.directory.read_plan().await?.and_then(|stored| stored.plan.ok());
    for key in lease::manager_leases(plan.as_ref()) {
        if lease::observe(&remote.directory, key).await? == Holder::Fleet {
            let abstains = |worker: &v1::WorkerStatus| {
                worker.flags.get("label-objects").is_some_and(|value| go::boolean(value) == Ok(false))
            };
            return Ok(!remote.status().await.is_ok_and(|status| status.workers.iter().all(abstains)));
        }
    }
    Ok(false)
}

async fn sweep(
    cluster: &Cluster,
    resource: Resource<'_>,
    runs_pods: bool,
    flags: &UnlabelFlags,
    report: &mut Report,
) -> Result<(), ClusterError> {
    let label = report.label.as_str();
    // All are listed first, since a list that is paged through for minutes expires.
    let filter = Filter { namespace: flags.within.as_deref(), labels: label, only_metadata: true, fields: "" };
    let objects = cluster.list(resource, filter, |object| {
        let [namespace, name] = ["namespace", "name"].map(|field| text(&object["metadata"][field]).to_owned());
        Some(Labelled { namespace, name, generation: generation(&object) })
    });
    let objects = objects.await?;
    let mut tally = Tally { resource: resource.plural.into(), labelled: objects.len(), unlabelled: 0 };

    let mut pace = interval(Duration::from_secs(1) / flags.rate);
    pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let ticks = stream::poll_fn(move |cx| pace.poll_tick(cx).map(Some));
    let due = stream::iter(objects.into_iter().filter(|_| !flags.dry_run)).zip(ticks);
    let removals =
        due.map(|(object, _)| async move { (remove(cluster, resource, runs_pods, &object, label).await, object) });
    let (mut removals, mut said) = (removals.buffer_unordered(CONCURRENCY), Instant::now());
    while let Some((result, Labelled { namespace, name, .. })) = removals.next().await {
        match result {
            Ok(()) => tally.unlabelled += 1,
            Err(error) => report.left.push(Remaining {
                resource: resource.plural.into(),
                namespace,
                name,
                reason: error.to_string(),
            }),
        }
        if said.elapsed() > PROGRESS_INTERVAL {
            eprintln!("{} of {} {} are unlabelled", tally.unlabelled, tally.labelled, tally.resource);
            said = Instant::now();
        }
    }
    report.resources.push(tally);
    Ok(())
}

async fn remove(
    cluster: &Cluster,
    resource: Resource<'_>,
    runs_pods: bool,
    object: &Labelled,
    label: &str,
) -> Result<()> {
    let namespace = Some(object.namespace.as_str()).filter(|name| !name.is_empty());
    let path = format!("{}/{}", resource.path(namespace), object.name);
    let patch = json!({"metadata": {"labels": {label: null}}});
    let plainly = |error| match error {
        ClusterError::Refused(_, said) | ClusterError::Failed(_, said) | ClusterError::Unavailable(_, said) => {
            anyhow!(said)
        }
        other => other.into(),
    };
    // This is an update like any other, and an admission rule that is newer than the object may rewrite its spec.
    if runs_pods
        && let Some(trial) = cluster.patch(&format!("{path}?dryRun=All"), &patch).await.map_err(plainly)?
        && generation(&trial) != object.generation
        && let Some(current) = cluster.get(&path).await.map_err(plainly)?
    {
        ensure!(generation(&trial) == generation(&current), "admission would change its spec, which may restart pods");
    }
    let patched = cluster.patch(&path, &patch).await.map_err(plainly)?.unwrap_or_default();
    ensure!(patched["metadata"]["labels"].get(label).is_none(), "admission has put the label back");
    Ok(())
}

fn generation(object: &Value) -> Option<i64> {
    object["metadata"]["generation"].as_i64()
}

impl Show for Report {
    fn show(&self, wide: bool) -> String {
        if self.resources.iter().all(|tally| tally.labelled == 0) {
            return format!(
                "No object has the label {}, of the built-in kinds and those named with --kind.",
                printable(&self.label)
            );
        }
        let note = if self.dry_run { "This was a dry run." } else { "" };
        let end = if self.left.is_empty() { note.to_owned() } else { rows(&self.left, wide) };
        format!("{}\n\n{end}", rows(&self.resources, wide))
    }
}

impl Row for Tally {
    const COLUMNS: &[Column<Self>] = &[
        ("RESOURCE", |it| it.resource.clone()),
        ("LABELLED", |it| it.labelled.to_string()),
        ("UNLABELLED", |it| it.unlabelled.to_string()),
    ];
}

impl Row for Remaining {
    const COLUMNS: &[Column<Self>] = &[
        ("STILL-LABELLED", |it| format!("{}/{}", it.resource, it.name)),
        ("NAMESPACE", |it| it.namespace.clone()),
        ("WHY", |it| it.reason.clone()),
    ];
}
