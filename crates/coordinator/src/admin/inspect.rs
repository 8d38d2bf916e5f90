//! Puts an administrator's inquiry to every worker, and gathers what comes back in time.

use std::time::Duration;

use futures::future::join_all;
use shoal_api::v1;
use tokio::{sync::Semaphore, time::timeout};
use tonic::Status;

use crate::term::Term;

/// A worker answers from memory, between two reconciles.
const PATIENCE: Duration = Duration::from_secs(1);

/// A worker compares each of its keys with each name.
const MOST_NAMES: usize = 32;
const LONGEST_NAME: usize = 1024;

/// Each inquiry costs every worker a pass over its queues, so a crowd of viewers takes turns.
static TURNS: Semaphore = Semaphore::const_new(4);

pub(super) async fn inspect(term: &Term, inquiry: v1::Inquiry) -> Result<v1::Inspection, Status> {
    let mut texts = inquiry.names.iter().chain([&inquiry.namespace]);
    if inquiry.names.len() > MOST_NAMES || texts.any(|text| text.len() > LONGEST_NAME) {
        return Err(Status::invalid_argument(format!("give at most {MOST_NAMES} names, of {LONGEST_NAME} bytes")));
    }
    let _turn = TURNS.acquire().await;
    let mut asked: Vec<_> =
        term.state().sessions.values_mut().map(|it| (it.hello.name.clone(), it.ask(inquiry.clone()))).collect();
    asked.sort_by(|a, b| a.0.cmp(&b.0));
    let answers = asked.into_iter().map(|(name, answer)| async move { (name, timeout(PATIENCE, answer).await) });

    let mut inspection = v1::Inspection::default();
    for (name, answer) in join_all(answers).await {
        match answer {
            Ok(Ok(v1::Answer { queues, usage, .. })) => {
                inspection.workers.push(v1::WorkerQueues { name, queues, usage })
            }
            _ => inspection.silent.push(name),
        }
    }
    Ok(inspection)
}
