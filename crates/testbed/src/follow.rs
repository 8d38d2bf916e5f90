//! List, then watch, for as long as the caller cares: the least that keeps a view of one collection current.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Result, bail};
use futures::StreamExt;
use kube::core::params::ListParams;
use kube::core::{Request, WatchEvent};
use serde::Deserialize;
use serde::de::DeserializeOwned;

/// Keeps a client from spinning while the API server is down, and adds little once it is back.
const RELIST_PAUSE: Duration = Duration::from_millis(250);

/// News about a collection.
#[derive(Debug)]
pub enum Change<T> {
    /// These are all the objects now. Any other is gone.
    Listed(Vec<T>),
    /// An object was created or changed.
    Applied(T),
    /// An object was deleted.
    Deleted(T),
}

#[derive(Deserialize)]
struct List<T> {
    metadata: Version,
    items: Vec<T>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Version {
    resource_version: String,
}

/// Reports every change to the collection at `path`, such as `/api/v1/pods`, until the future is dropped.
///
/// `T` need only have the fields that the caller reads.
pub async fn follow<T: DeserializeOwned + Clone>(
    client: kube::Client,
    path: &str,
    mut report: impl FnMut(Change<T>),
) -> Infallible {
    loop {
        if let Err(error) = list_and_watch(&client, path, &mut report).await {
            tracing::debug!(path, "listing again: {error:#}");
            tokio::time::sleep(RELIST_PAUSE).await;
        }
    }
}

async fn list_and_watch<T: DeserializeOwned + Clone>(
    client: &kube::Client,
    path: &str,
    report: &mut impl FnMut(Change<T>),
) -> Result<()> {
    let collection = Request::new(path);
    let List { metadata, items } = client.request(collection.list(&ListParams::default())?).await?;
    report(Change::Listed(items));

    // With no timeout of ours the server keeps a watch for at least half an hour, so listing again after it is cheap.
    let watch = format!("{path}?watch=true&resourceVersion={}", metadata.resource_version);
    let mut events = pin!(client.request_events::<T>(http::Request::get(watch).body(Vec::new())?).await?);
    while let Some(event) = events.next().await {
        match event? {
            WatchEvent::Added(object) | WatchEvent::Modified(object) => report(Change::Applied(object)),
            WatchEvent::Deleted(object) => report(Change::Deleted(object)),
            WatchEvent::Bookmark(_) => {}
            WatchEvent::Error(status) => bail!("the watch failed: {}", status.message),
        }
    }
    Ok(())
}
