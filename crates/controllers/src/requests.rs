//! What the requests of several controllers share: a body, and a way to send many from one reconcile.

use futures::{StreamExt, stream};
use serde::Serialize;
use shoal_runtime::Result;

/// How many requests one reconcile has under way. The worker's own limit, which adapts to the server, still applies.
const REQUESTS_AT_ONCE: usize = 16;

/// The fields of an object that has only a spec to write.
#[derive(Serialize)]
pub(crate) struct WithSpec<S> {
    pub spec: S,
}

/// Awaits all of `requests`, a few at a time, and returns their results in no particular order.
pub(crate) async fn gather<F: Future>(requests: Vec<F>) -> Vec<F::Output> {
    stream::iter(requests).buffer_unordered(REQUESTS_AT_ONCE).collect().await
}

/// Like [`gather`]. One failure stops none of the others, and is then returned.
pub(crate) async fn try_all<T>(requests: Vec<impl Future<Output = Result<T>>>) -> Result<Vec<T>> {
    gather(requests).await.into_iter().collect()
}
