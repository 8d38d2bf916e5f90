//! Controllers that remove what is no longer wanted.

pub(crate) mod garbage_collector;
pub(crate) mod namespace;
pub(crate) mod pod_garbage_collector;

use futures::{StreamExt, stream};
use shoal_runtime::Result;

/// How many requests one reconcile has under way. The worker's own limit, which adapts to the server, still applies.
const REQUESTS_AT_ONCE: usize = 16;

/// Awaits all of `requests`, a few at a time, and returns their results in no particular order.
async fn gather<F: Future>(requests: Vec<F>) -> Vec<F::Output> {
    stream::iter(requests).buffer_unordered(REQUESTS_AT_ONCE).collect().await
}

/// Like [`gather`]. One failure stops none of the others, and is then returned.
async fn try_all<T>(requests: Vec<impl Future<Output = Result<T>>>) -> Result<Vec<T>> {
    gather(requests).await.into_iter().collect()
}
