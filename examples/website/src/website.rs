//! Gives each Website a Deployment and a Service, and says in its status how many pods are ready.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::{apps::v1::Deployment, core::v1::Service};
use kube::{
    Api, Client, CustomResource, Resource, ResourceExt,
    api::{Patch, PatchParams},
    runtime::controller::Action,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "example.com", version = "v1", kind = "Website", namespaced, status = "WebsiteStatus")]
pub struct WebsiteSpec {
    image: String,
    replicas: i32,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct WebsiteStatus {
    observed_generation: Option<i64>,
    ready_replicas: i32,
}

pub async fn reconcile(site: Arc<Website>, client: Arc<Client>) -> kube::Result<Action> {
    let (name, namespace) = (site.name_any(), site.namespace().unwrap_or_default());
    let (client, apply) = (|| Client::clone(&client), PatchParams::apply("website-operator").force());
    let labels = json!({"example.com/website": name});
    let metadata = json!({"name": name, "ownerReferences": [site.controller_owner_ref(&())]});

    let pod =
        json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "web", "image": site.spec.image}]}});
    let spec = json!({"replicas": site.spec.replicas, "selector": {"matchLabels": labels}, "template": pod});
    let deployment = json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec});
    let deployments = Api::<Deployment>::namespaced(client(), &namespace);
    let deployment = deployments.patch(&name, &apply, &Patch::Apply(deployment)).await?;

    let spec = json!({"selector": labels, "ports": [{"port": 80}]});
    let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec});
    Api::<Service>::namespaced(client(), &namespace).patch(&name, &apply, &Patch::Apply(service)).await?;

    let ready_replicas = deployment.status.and_then(|status| status.ready_replicas).unwrap_or(0);
    let status = WebsiteStatus { observed_generation: site.metadata.generation, ready_replicas };
    if site.status.as_ref() != Some(&status) {
        let (sites, patch) = (Api::<Website>::namespaced(client(), &namespace), json!({"status": status}));
        sites.patch_status(&name, &PatchParams::default(), &Patch::Merge(patch)).await?;
    }
    Ok(Action::await_change())
}

pub fn error_policy(_: Arc<Website>, _: &kube::Error, _: Arc<Client>) -> Action {
    Action::requeue(Duration::from_secs(5))
}
