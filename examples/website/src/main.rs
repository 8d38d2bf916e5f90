//! An operator that runs as a sharded fleet. The `website` module is plain kube, and knows nothing of that.

mod website;

use std::sync::Arc;

use clap::Parser;
use k8s_openapi::api::{apps::v1::Deployment, core::v1::Service};
use shoal_operator::{Controller, Fleet, Options};
use website::{Website, error_policy, reconcile};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let fleet = Fleet::connect(Options::parse()).await?;
    let context = Arc::new(fleet.client());
    let controller = Controller::<Website>::new().owns::<Deployment>().owns::<Service>();
    Ok(fleet.with(controller, reconcile, error_policy, context).run().await?)
}
