//! Takes deleted namespaces out of the plan.

use std::convert::Infallible;

use shoal_api::{Directory, is_namespace};
use shoal_seams::Instant;
use shoal_sharding::handoff::Request;

use crate::term::Term;

pub(crate) async fn prune(directory: &Directory, term: &Term) -> Infallible {
    let mut complained = false;
    loop {
        tokio::time::sleep(term.timers.permit()).await;
        let named: Vec<String> = term.state().leader.plan().splits().wishes().keys().cloned().collect();
        for name in named.into_iter().filter(|name| is_namespace(name)) {
            match directory.has_namespace(&name).await {
                Ok(true) => {}
                Ok(false) => {
                    tracing::info!(namespace = name, "forgetting a deleted namespace");
                    term.state().leader.request(Request::Forget(name), Instant::now()).ok();
                    term.news.notify_one();
                }
                Err(error) if !std::mem::replace(&mut complained, true) => {
                    tracing::warn!(%error, "cannot tell whether a split namespace still exists");
                }
                Err(_) => break,
            }
        }
    }
}
