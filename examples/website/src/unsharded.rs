//! The same operator as one process, for comparison. It finds its cluster as kubectl does.

mod website;

use std::sync::Arc;

use futures::StreamExt;
use k8s_openapi::api::{apps::v1::Deployment, core::v1::Service};
use kube::{
    Api, Client,
    runtime::{Controller, controller, watcher::Config},
};
use website::{Website, error_policy, reconcile};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let client = Client::try_default().await?;
    let controller = Controller::new(Api::<Website>::all(client.clone()), Config::default())
        .owns(Api::<Deployment>::all(client.clone()), Config::default())
        .owns(Api::<Service>::all(client.clone()), Config::default())
        .with_config(controller::Config::default().concurrency(128));
    controller.run(reconcile, error_policy, Arc::new(client)).for_each(async |_| ()).await;
    Ok(())
}
