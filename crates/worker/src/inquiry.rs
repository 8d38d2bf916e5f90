//! Answers an administrator's question about the queues.

use std::time::Duration;

use shoal_api::v1;
use shoal_runtime::{Engine, KeyReport, KeyState, ObjectKey, PastReconcile, QueueReport};

pub(crate) fn answer(engine: &Engine, question: v1::Question) -> v1::Answer {
    let v1::Inquiry { namespace, names } = question.inquiry.unwrap_or_default();
    let objects: Vec<_> = names.iter().map(|name| ObjectKey::new(namespace.as_str(), name.as_str())).collect();
    v1::Answer { id: question.id, queues: engine.inspect(&objects).into_iter().map(queue).collect() }
}

fn queue(QueueReport { controller, name, waiting, running, failing, reconciles, keys, .. }: QueueReport) -> v1::Queue {
    let keys = keys.into_iter().map(key).collect();
    v1::Queue { controller: controller.into(), name: name.into(), waiting, running, failing, reconciles, keys }
}

fn key(report: KeyReport) -> v1::Key {
    let (state, next_run) = match report.state {
        KeyState::Idle => ("Idle", None),
        KeyState::Scheduled(wait) => ("Scheduled", Some(wait)),
        KeyState::Queued => ("Queued", None),
        KeyState::Running => ("Running", None),
    };
    v1::Key {
        name: report.object.name.to_string(),
        key: report.key,
        state: state.into(),
        next_run_ms: next_run.map(millis),
        failures: report.failures,
        last: report.last.map(reconcile),
        last_failure: report.last_failure.map(reconcile),
    }
}

fn reconcile(past: PastReconcile) -> v1::Reconcile {
    v1::Reconcile {
        ago_ms: millis(past.ended.elapsed()),
        took_ms: millis(past.took),
        outcome: past.outcome.into(),
        error: past.error.map(String::from).unwrap_or_default(),
    }
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}
