//! Writes Events in the background. A repeated Event raises a count, and a flood about one object is dropped.
//! Namespaces take turns, and when too many Events wait, the one with the most loses its newest.

use std::{collections::HashMap, hash::Hash, sync::Arc, time::Duration};

use futures::future::join_all;
use http::Method;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::json;
use tokio::{sync::Notify, time::Instant};

use super::{Actor, Priority, Session};
use crate::{
    Kind, Meta, Result, Text, Uid, Version, Wire,
    client::{JSON, Request},
    engine::Env,
    fair::FairQueue,
    metrics,
};

const EVENTS: &Kind = &Kind::namespaced("", "v1", "Event", "events");

/// How many Events may wait, and how many are remembered. Stock's figures are 1,000 and 4,096.
const CAPACITY: usize = 4096;

/// Enough to keep up with the reconciles that cause them.
const CONCURRENCY: usize = 8;

/// Stock's allowance for each object and type of Event: 25 at once, then one every five minutes.
const BURST: f64 = 25.0;
const REFILL: Duration = Duration::from_secs(300);

/// Leaves room in a name for the suffix that makes it unique.
const LONGEST_NAME_PREFIX: usize = 230;

/// Whether an Event tells of something wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum EventType {
    /// All is well.
    Normal,
    /// Something needs attention.
    Warning,
}

#[derive(Default)]
pub(crate) struct Recorder {
    queue: Mutex<FairQueue<Occurrence>>,
    arrived: Notify,
    history: Mutex<History>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Subject {
    api_version: Text,
    kind: Text,
    namespace: Text,
    name: Text,
    uid: Uid,
    #[serde(skip_serializing_if = "Option::is_none")]
    resource_version: Option<Version>,
}

struct Occurrence {
    actor: Arc<Actor>,
    subject: Subject,
    event_type: EventType,
    reason: &'static str,
    message: String,
    time: Timestamp,
    series: Series,
}

/// The Event object that stands for all equal occurrences.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Series {
    first: Timestamp,
    count: u32,
}

impl Recorder {
    pub(crate) fn record(
        &self,
        actor: &Arc<Actor>,
        kind: &Kind,
        about: &Meta,
        event_type: EventType,
        reason: &'static str,
        message: String,
    ) {
        let time = Timestamp::now();
        let topic = Topic { component: actor.component, uid: about.uid.clone(), event_type };
        let Some(series) = self.history.lock().note(topic, reason, &message, time, Instant::now()) else {
            return metrics::EVENTS_DROPPED.inc();
        };
        let subject = Subject {
            api_version: kind.api_version(),
            kind: kind.name.clone(),
            namespace: about.namespace.clone(),
            name: about.name.clone(),
            uid: about.uid.clone(),
            resource_version: about.resource_version.known(),
        };
        let occurrence = Occurrence { actor: actor.clone(), subject, event_type, reason, message, time, series };
        let mut queue = self.queue.lock();
        queue.push(about.namespace.clone(), occurrence);
        if queue.len() > CAPACITY {
            queue.shed();
            metrics::EVENTS_DROPPED.inc();
        }
        self.arrived.notify_one();
    }

    async fn next(&self) -> Occurrence {
        loop {
            if let Some(occurrence) = self.queue.lock().pop() {
                return occurrence;
            }
            self.arrived.notified().await;
        }
    }

    pub(crate) async fn run(env: Arc<Env>) {
        let writer = || async {
            loop {
                let occurrence = env.recorder.next().await;
                if let Err(error) = occurrence.write(&Session::new(env.clone(), occurrence.actor.clone(), None)).await {
                    tracing::debug!(%error, reason = occurrence.reason, "an Event was not written");
                    metrics::EVENTS_DROPPED.inc();
                }
            }
        };
        join_all(std::iter::repeat_with(writer).take(CONCURRENCY)).await;
    }
}

impl Occurrence {
    async fn write(&self, session: &Session) -> Result {
        let namespace =
            Some(self.subject.namespace.clone()).filter(|it| !it.is_empty()).unwrap_or(Text::new_static("default"));
        let prefix: String = self.subject.name.chars().take(LONGEST_NAME_PREFIX).collect();
        let name = format!("{prefix}.{:x}", self.series.first.as_nanosecond());
        // Nothing reads the reply, and this is the form that costs the server least.
        let request = |method, name| Request::new(method, EVENTS.path(&namespace, name, ""), Wire::Protobuf.accept());
        let mut write = session.begin(&namespace).await?;

        if self.series.count > 1 {
            let patch = json!({"count": self.series.count, "lastTimestamp": self.time});
            let patch = request(Method::PATCH, &name).body("application/merge-patch+json", &patch)?;
            match session.send(&mut write, &patch, Priority::Event, &namespace).await {
                // The Event has expired, or was never written.
                Err(error) if error.is_not_found() => {}
                patched => return patched.map(drop),
            }
        }
        let event = json!({
            "metadata": {"name": name},
            "involvedObject": self.subject,
            "type": self.event_type,
            "reason": self.reason,
            "message": self.message,
            "source": {"component": self.actor.component},
            "reportingComponent": self.actor.component,
            "firstTimestamp": self.series.first,
            "lastTimestamp": self.time,
            "count": self.series.count,
        });
        session
            .send(&mut write, &request(Method::POST, "").body(JSON, &event)?, Priority::Event, &namespace)
            .await
            .map(drop)
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Topic {
    component: &'static str,
    uid: Uid,
    event_type: EventType,
}

#[derive(Default)]
struct History {
    /// How much of each topic's allowance was spent, and when.
    spent: Recent<Topic, (f64, Instant)>,
    series: Recent<(Topic, &'static str, String), Series>,
}

impl History {
    /// Counts an occurrence, and returns its series unless it is to be dropped.
    fn note(
        &mut self,
        topic: Topic,
        reason: &'static str,
        message: &str,
        time: Timestamp,
        now: Instant,
    ) -> Option<Series> {
        let series = self.series.entry((topic.clone(), reason, message.to_owned()), Series { first: time, count: 0 });
        series.count = series.count.saturating_add(1);

        let (spent, at) = self.spent.entry(topic, (0.0, now));
        *spent = (*spent - (now - std::mem::replace(at, now)).div_duration_f64(REFILL)).max(0.0);
        (*spent + 1.0 <= BURST).then(|| {
            *spent += 1.0;
            *series
        })
    }
}

/// A map that forgets what has not been used for a while, by keeping two generations.
struct Recent<K, V> {
    young: HashMap<K, V>,
    old: HashMap<K, V>,
}

impl<K, V> Default for Recent<K, V> {
    fn default() -> Self {
        Self { young: HashMap::new(), old: HashMap::new() }
    }
}

impl<K: Eq + Hash, V> Recent<K, V> {
    fn entry(&mut self, key: K, default: V) -> &mut V {
        if self.young.len() >= CAPACITY / 2 {
            self.old = std::mem::take(&mut self.young);
        }
        let known = self.old.remove(&key);
        self.young.entry(key).or_insert(known.unwrap_or(default))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeats_are_counted_and_a_flood_is_dropped_for_its_own_object_only() {
        let (mut history, start, first) = (History::default(), Instant::now(), Timestamp::UNIX_EPOCH);
        let mut note = |uid: &str, message, now| {
            let topic = Topic { component: "test", uid: uid.into(), event_type: EventType::Warning };
            history.note(topic, "Failed", message, first, now).map(|series| series.count)
        };
        let counts: Vec<_> = (0..30).filter_map(|_| note("a", "same", start)).collect();
        assert_eq!(counts, (1..=25).collect::<Vec<_>>());
        assert_eq!(note("a", "other", start), None);
        assert_eq!(note("b", "same", start), Some(1));
        assert_eq!(note("a", "same", start + REFILL), Some(31));
    }

    #[test]
    fn history_is_bounded_and_keeps_what_is_in_use() {
        let mut recent = Recent::default();
        for key in 1..=10 * CAPACITY {
            recent.entry(key, 0);
            *recent.entry(0, 0) += 1;
        }
        assert!(recent.young.len() + recent.old.len() <= CAPACITY);
        assert_eq!(*recent.entry(0, 0), 10 * CAPACITY);
    }
}
