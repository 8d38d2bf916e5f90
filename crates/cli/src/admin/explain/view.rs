//! What `shoal explain` prints.

use std::time::Duration;

use serde::Serialize;
use shoal_api::v1;

use crate::admin::{
    output::{Column, Row, Show, rows, span, table},
    subject::Object,
    views::LocationView,
};

#[derive(Serialize)]
pub struct Explanation {
    object: String,
    namespace: String,
    slot: Option<u32>,
    worker: String,
    state: String,
    diagnosis: Vec<String>,
    keys: Vec<KeyView>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct KeyView {
    pub controller: String,
    pub queue: String,
    pub queue_length: u64,
    pub key: String,
    worker: String,
    pub state: String,
    pub failures: u32,
    pub next_run_ms: Option<u64>,
    pub last: Option<v1::Reconcile>,
    last_failure: Option<v1::Reconcile>,
}

impl Explanation {
    pub fn new(object: &Object, location: Option<LocationView>, diagnosis: Vec<String>, keys: Vec<KeyView>) -> Self {
        let (slot, worker, state) = location.map(|it| (Some(it.slot), it.worker, it.state)).unwrap_or_default();
        Self { object: object.title(), namespace: object.namespace.clone(), slot, worker, state, diagnosis, keys }
    }
}

impl KeyView {
    pub fn new(worker: &str, queue: &v1::Queue, key: &v1::Key) -> Self {
        let v1::Key { key, state, next_run_ms, failures, last, last_failure, .. } = key.clone();
        Self {
            controller: queue.controller.clone(),
            queue: queue.name.clone(),
            queue_length: queue.waiting,
            key,
            worker: worker.into(),
            state,
            failures,
            next_run_ms,
            last,
            last_failure,
        }
    }
}

fn millis(millis: u64) -> String {
    span(Duration::from_millis(millis))
}

impl Show for Explanation {
    fn show(&self, wide: bool) -> String {
        let Self { object, namespace, worker, state, .. } = self;
        let mut facts =
            vec![("Object:", if namespace.is_empty() { object.clone() } else { format!("{object} in {namespace}") })];
        facts.extend(self.slot.map(|slot| {
            ("Worker:", format!("{} (slot {slot}, {state})", if worker.is_empty() { "none" } else { worker }))
        }));
        facts.extend(self.diagnosis.iter().map(|cause| ("Diagnosis:", cause.clone())));
        facts.extend(self.keys.iter().filter_map(|key| {
            let v1::Reconcile { ago_ms, error, .. } = key.last_failure.as_ref()?;
            Some(("Last error:", format!("{}, {} ago: {error}", key.queue, millis(*ago_ms))))
        }));
        let keys = if self.keys.is_empty() { String::new() } else { rows(&self.keys, wide) };
        format!("{}\n\n{keys}", table(facts.into_iter().map(|(label, fact)| [label.to_owned(), fact])))
    }
}

impl Row for KeyView {
    const COLUMNS: &[Column<Self>] = &[
        ("CONTROLLER", |it| it.queue.clone()),
        ("KEY", |it| it.key.clone()),
        ("STATE", |it| it.state.clone()),
        ("LAST-RUN", |it| it.last.as_ref().map(|last| format!("{} ago", millis(last.ago_ms))).unwrap_or_default()),
        ("OUTCOME", |it| it.last.as_ref().map(|last| last.outcome.clone()).unwrap_or_default()),
        ("FAILURES", |it| it.failures.to_string()),
        ("NEXT-RUN", |it| it.next_run_ms.map(|wait| format!("in {}", millis(wait))).unwrap_or_default()),
        ("WORKER", |it| it.worker.clone()),
        ("TOOK", |it| it.last.as_ref().map(|last| millis(last.took_ms)).unwrap_or_default()),
    ];
    const NARROW: usize = 8;
}
