//! `shoal explain`: why nothing is happening to an object.
//!
//! The answer may lie in the object, in the fleet or in a controller's queue, so it asks all three.

mod concerns;
mod diagnosis;
mod view;

use anyhow::Result;
use serde_json::Value;
use shoal_api::{root_cause, v1};
use shoal_daemon::FleetFlags;
use tokio::time::timeout;

use self::{
    diagnosis::Evidence,
    view::{Explanation, KeyView},
};
use super::{
    Format, Remote, Subject,
    cluster::{Filter, GET_TIMEOUT, Resource, items, text},
    remote::bounded,
    subject::Object,
};

/// A rollout has two or three, and the leader takes 32 names.
const MAX_CHILDREN: usize = 16;

pub async fn explain(fleet: &FleetFlags, subject: &Subject, format: Format) -> Result<()> {
    let (mut remote, object) = subject.find(fleet).await?;
    let status = remote.status().await?;
    let location = bounded(object.locate(&mut remote)).await?;
    let stored = read(&remote, &object).await;

    // Each is a resource and a name. What holds up a Deployment shows in the reconciles of its ReplicaSets.
    let mut family = vec![(concerns::resource(&object.resource), object.name.clone())];
    if let Ok(Some(stored)) = &stored {
        let children = timeout(GET_TIMEOUT, children(&remote, &family[0].0, stored)).await.unwrap_or_default();
        family.extend(children.into_iter().take(MAX_CHILDREN));
    }
    let names = family.iter().map(|(_, name)| name.clone()).collect();
    let inquiry = v1::Inquiry { namespace: object.namespace.clone(), names };
    let inspection = remote.ask(async |admin| admin.inspect(inquiry).await).await?;

    let mut keys = Vec::new();
    for (resource, name) in &family {
        for (worker, queue) in inspection.workers.iter().flat_map(|it| it.queues.iter().map(|queue| (&it.name, queue)))
        {
            let is_about =
                |key: &&v1::Key| key.name == *name && concerns::is_about(&queue.controller, &key.key, resource);
            keys.extend(queue.keys.iter().filter(is_about).map(|key| KeyView::new(worker, queue, key)));
        }
    }
    let evidence = Evidence {
        resource: &family[0].0,
        stored: &stored,
        status: &status,
        location: location.as_ref(),
        keys: &keys,
        silent: &inspection.silent,
    };
    let diagnosis = evidence.diagnosis();
    format.print(&Explanation::new(&object, location, diagnosis, keys))
}

/// The object if it exists, or why that is not known. Whoever may not read it still learns the rest.
async fn read(remote: &Remote, object: &Object) -> Result<Option<Value>, String> {
    match timeout(GET_TIMEOUT, object.api(remote).get_opt(&object.name)).await {
        Ok(Ok(stored)) => Ok(stored.map(|stored| serde_json::json!(stored))),
        Ok(Err(error)) => Err(root_cause(&error)),
        Err(_) => Err(format!("no answer within {GET_TIMEOUT:?}")),
    }
}

/// The workloads through which `parent` runs pods at present, or the other key under which it is reconciled.
async fn children(remote: &Remote, resource: &str, parent: &Value) -> Vec<(String, String)> {
    match resource {
        "cronjobs.batch" => items(&parent["status"]["active"])
            .iter()
            .map(|job| ("jobs.batch".into(), text(&job["name"]).into()))
            .collect(),
        "deployments.apps" => {
            let required = parent["spec"]["selector"]["matchLabels"].as_object().into_iter().flatten();
            let labels = required.map(|(key, value)| format!("{key}={}", text(value))).collect::<Vec<_>>().join(",");
            let namespace = Some(text(&parent["metadata"]["namespace"]));
            let child = |set: Value| {
                let is_owned =
                    items(&set["metadata"]["ownerReferences"]).iter().any(|it| it["uid"] == parent["metadata"]["uid"]);
                let is_live = set["spec"]["replicas"] != 0 || set["status"]["replicas"] != 0;
                (is_owned && is_live).then(|| ("replicasets.apps".into(), text(&set["metadata"]["name"]).into()))
            };
            let filter = Filter { namespace, labels: &labels, ..Filter::default() };
            remote.cluster().list(Resource::new("apps/v1", "replicasets"), filter, child).await.unwrap_or_default()
        }
        "storageversionmigrations.storagemigration.k8s.io" => {
            let [plural, group] = ["resource", "group"].map(|field| text(&parent["spec"]["resource"][field]));
            vec![(resource.into(), format!("{plural}.{group}").trim_end_matches('.').into())]
        }
        _ => Vec::new(),
    }
}
