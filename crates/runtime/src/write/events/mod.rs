//! Writes Events in the background. Namespaces take turns, and when too many Events wait, the one with the most loses
//! its newest. Those that an overloaded server keeps waiting are merged, so that it has fewer to take.

mod history;
mod occurrence;

use std::sync::Arc;

use futures::future::join_all;
use history::History;
use occurrence::{Draft, Occurrence, Subject};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::{sync::Notify, time::Instant};

use super::{Priority, Session, Sink, Writer};
use crate::{Kind, Meta, fair::FairQueue, metrics};

/// How many Events of a type may wait. Stock's figure is 1,000.
const CAPACITY: usize = 4096;

/// For each type, enough to keep up with the reconciles that cause them.
const CONCURRENCY: usize = 8;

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
    normal: Lane,
    warnings: Lane,
    history: Mutex<History>,
}

impl Session {
    /// Records an Event, to be written later.
    pub(crate) fn event(&self, kind: &Kind, on: &Meta, event_type: EventType, reason: &'static str, message: String) {
        if self.writer.sink == Sink::Server {
            let (actor, subject, time) = (self.actor.clone(), Subject::new(kind, on), shoal_seams::now());
            self.writer.recorder.enqueue(Occurrence { actor, subject, event_type, reason, message, time });
        }
    }
}

impl Recorder {
    fn enqueue(&self, new: Occurrence) {
        let mut history = self.history.lock();
        let Some(series) = history.note(new.topic(), new.reason, &new.message, new.time, Instant::now()) else {
            return metrics::EVENTS_DROPPED.inc();
        };
        let lane = match new.event_type {
            EventType::Normal => &self.normal,
            EventType::Warning => &self.warnings,
        };
        let (mut queue, namespace) = (lane.queue.lock(), new.subject.namespace.clone());
        if series.count == 1
            && let Some(earlier) = queue.newest_first(&namespace).find(|draft| draft.latest.is_like(&new))
            && earlier.can_absorb(&new)
        {
            // A repeat of one message must not raise the count of both.
            history.forget(new.topic(), new.reason, &earlier.latest.message);
            history.forget(new.topic(), new.reason, &new.message);
            return earlier.absorb(&new);
        }
        queue.push(namespace, Draft { latest: new, series });
        if queue.len() > CAPACITY {
            queue.shed();
            metrics::EVENTS_DROPPED.inc();
        }
        lane.arrived.notify_one();
    }

    pub(super) async fn run(&self, writer: &Arc<Writer>) {
        let lanes = [&self.normal, &self.warnings].repeat(CONCURRENCY);
        join_all(lanes.into_iter().map(|lane| lane.drain(writer))).await;
    }
}

/// The Events of one type that wait.
#[derive(Default)]
struct Lane {
    queue: Mutex<FairQueue<Draft>>,
    arrived: Notify,
}

impl Lane {
    /// A warning may tell why the server is overloaded, and a lane that is filling up would lose Events. Neither can
    /// wait for the load to pass.
    fn pop(&self) -> Option<(Draft, Priority)> {
        let mut queue = self.queue.lock();
        let draft = queue.pop()?;
        let is_pressing = draft.latest.event_type == EventType::Warning || queue.len() > CAPACITY / 2;
        Some((draft, if is_pressing { Priority::Status } else { Priority::Event }))
    }

    async fn drain(&self, writer: &Arc<Writer>) {
        loop {
            let Some((draft, priority)) = self.pop() else {
                self.arrived.notified().await;
                continue;
            };
            let session = Session::new(writer.clone(), draft.latest.actor.clone(), None);
            if let Err(error) = draft.write(&session, priority).await {
                tracing::debug!(%error, reason = draft.latest.reason, "an Event was not written");
                metrics::EVENTS_DROPPED.inc();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;
    use crate::{Resource, kinds::Pod, write::Actor};

    fn occur(
        recorder: &Recorder,
        event_type: EventType,
        (second, uid, reason, message): (i64, &str, &'static str, &str),
    ) {
        let time = Timestamp::from_second(second).unwrap();
        recorder.enqueue(Occurrence {
            actor: Arc::new(Actor::new("test", "test", None)),
            subject: Subject::new(Pod::KIND, &Meta { uid: uid.into(), ..Meta::default() }),
            event_type,
            reason,
            message: message.to_owned(),
            time,
        });
    }

    /// What waits after these have occurred, each given as second, object, reason and message.
    fn waiting_after(occurrences: &[(i64, &str, &'static str, &str)]) -> Vec<String> {
        let recorder = Recorder::default();
        occurrences.iter().for_each(|&occurrence| occur(&recorder, EventType::Normal, occurrence));
        let waiting = std::iter::from_fn(|| recorder.normal.pop());
        waiting.map(|(it, _)| format!("{} x{}", it.latest.message, it.series.count)).collect()
    }

    #[test]
    fn an_overdue_event_takes_in_those_that_are_like_it() {
        let waiting = waiting_after(&[
            (0, "a", "Scaled", "to 1"),
            (1, "a", "Scaled", "to 2"),
            (9, "b", "Scaled", "another object"),
            (9, "a", "Paused", "another reason"),
            (9, "a", "Scaled", "to 3"),
            (10, "a", "Scaled", "to 4"),
        ]);
        assert_eq!(waiting, ["to 1 x1", "to 2; to 3; to 4 x1", "another object x1", "another reason x1"]);
    }

    #[test]
    fn merging_loses_no_count_and_no_text() {
        let after = |messages: &[&str]| {
            let slowly = (0..).step_by(9).zip(messages).map(|(second, &message)| (second, "a", "Scaled", message));
            waiting_after(&Vec::from_iter(slowly))
        };
        assert_eq!(after(&["up", "up", "down"]), ["up x1", "up x2", "down x1"]);
        assert_eq!(after(&["up", "down", "up", "down"]), ["up; down; up; down x1"]);
        assert_eq!(after(&[&"x".repeat(1020), "down"])[1], "down x1");
    }

    #[test]
    fn warnings_and_a_lane_that_fills_up_go_ahead() {
        let recorder = Recorder::default();
        occur(&recorder, EventType::Warning, (0, "a", "Failed", "no"));
        (0..CAPACITY / 2 + 2)
            .for_each(|uid| occur(&recorder, EventType::Normal, (0, &uid.to_string(), "Scaled", "up")));
        let next = [&recorder.warnings, &recorder.normal, &recorder.normal].map(|lane| lane.pop().unwrap().1);
        assert_eq!(next, [Priority::Status, Priority::Status, Priority::Event]);
    }
}
