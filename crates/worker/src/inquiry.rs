//! Answers an administrator's question about the queues.

use std::time::Duration;

use shoal_api::v1;
use shoal_runtime::{
    Engine, KeyReport, KeyState, ObjectKey, PastReconcile, QueueReport, WithheldWrite, metrics::Usage,
};

/// For each queue. It keeps an answer well within the size of a message.
const MOST_WITHHELD: usize = 10;

pub(crate) fn answer(engine: &Engine, question: v1::Question) -> v1::Answer {
    let v1::Inquiry { namespace, names } = question.inquiry.unwrap_or_default();
    let objects: Vec<_> = names.iter().map(|name| ObjectKey::new(namespace.as_str(), name.as_str())).collect();
    let queues = engine.inspect(&objects).into_iter().map(queue).collect();
    v1::Answer { id: question.id, queues, usage: Some(usage(Usage::now())) }
}

fn queue(report: QueueReport) -> v1::Queue {
    v1::Queue {
        controller: report.controller.into(),
        name: report.name.into(),
        waiting: report.waiting,
        running: report.running,
        failing: report.failing,
        reconciles: report.reconciles,
        keys: report.keys.into_iter().map(key).collect(),
        withholding: report.withheld.len() as u64,
        withheld: report.withheld.into_iter().take(MOST_WITHHELD).map(withheld).collect(),
    }
}

fn withheld(WithheldWrite { key, request, since, .. }: WithheldWrite) -> v1::Withheld {
    v1::Withheld { key, request, age_ms: millis(since.elapsed()) }
}

fn usage(Usage { age, cpu, resident_bytes, watch_bytes, .. }: Usage) -> v1::Usage {
    v1::Usage { age_ms: millis(age), cpu_ms: millis(cpu), resident_bytes, watch_bytes }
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
