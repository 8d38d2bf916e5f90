//! An Event that is waiting to be written.

use std::{sync::Arc, time::Duration};

use http::Method;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;

use super::{
    EventType,
    history::{Series, Topic},
};
use crate::{
    Kind, Meta, Result, Text, Uid, Version, Wire,
    client::{JSON, Request},
    write::{Actor, Priority, Session},
};

const EVENTS: &Kind = &Kind::namespaced("", "v1", "Event", "events");

/// Leaves room in a name for the suffix that makes it unique.
const LONGEST_NAME_PREFIX: usize = 230;

/// Only a server that is overloaded for long keeps an Event waiting like this.
const OVERDUE: Duration = Duration::from_secs(5);

/// The limit of `events.k8s.io`, which serves the same objects.
const LONGEST_MESSAGE: usize = 1024;
const SEPARATOR: &str = "; ";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Subject {
    api_version: Text,
    kind: Text,
    pub(super) namespace: Text,
    name: Text,
    uid: Uid,
    #[serde(skip_serializing_if = "Option::is_none")]
    resource_version: Option<Version>,
}

impl Subject {
    pub(super) fn new(kind: &Kind, about: &Meta) -> Self {
        Self {
            api_version: kind.api_version(),
            kind: kind.name.clone(),
            namespace: about.namespace.clone(),
            name: about.name.clone(),
            uid: about.uid.clone(),
            resource_version: about.resource_version.known(),
        }
    }
}

pub(super) struct Occurrence {
    pub(super) actor: Arc<Actor>,
    pub(super) subject: Subject,
    pub(super) event_type: EventType,
    pub(super) reason: &'static str,
    pub(super) message: String,
    pub(super) time: Timestamp,
}

impl Occurrence {
    /// Whether both are from one controller, about one object, for one reason.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        self.subject.uid == other.subject.uid
            && (&self.subject.name, self.reason) == (&other.subject.name, other.reason)
            && self.actor.component == other.actor.component
    }

    pub(super) fn topic(&self) -> Topic {
        Topic { component: self.actor.component, uid: self.subject.uid.clone(), event_type: self.event_type }
    }
}

/// An Event as it is to be written.
pub(super) struct Draft {
    pub(super) latest: Occurrence,
    pub(super) series: Series,
}

impl Draft {
    /// Whether this one is overdue, and nothing would be lost if it took in a `later` one that is like it.
    pub(super) fn can_absorb(&self, later: &Occurrence) -> bool {
        self.series.count == 1
            && later.time.duration_since(self.series.first).try_into().is_ok_and(|wait: Duration| wait >= OVERDUE)
            && self.latest.message.len() + SEPARATOR.len() + later.message.len() <= LONGEST_MESSAGE
    }

    pub(super) fn absorb(&mut self, later: &Occurrence) {
        self.latest.message.extend([SEPARATOR, &later.message]);
        self.latest.time = later.time;
    }

    pub(super) async fn write(&self, session: &Session, priority: Priority) -> Result {
        let Self { latest, series } = self;
        let namespace =
            Some(latest.subject.namespace.clone()).filter(|it| !it.is_empty()).unwrap_or(Text::new_static("default"));
        let prefix: String = latest.subject.name.chars().take(LONGEST_NAME_PREFIX).collect();
        let name = format!("{prefix}.{:x}", series.first.as_nanosecond());
        // Nothing reads the reply, and this is the form that costs the server least.
        let request = |method, name| Request::new(method, EVENTS.path(&namespace, name, ""), Wire::Protobuf.accept());
        let mut write = session.begin()?;

        if series.count > 1 {
            let patch = json!({"count": series.count, "lastTimestamp": latest.time});
            let patch = request(Method::PATCH, &name).body("application/merge-patch+json", &patch)?;
            match session.send(&mut write, &patch, priority, &namespace).await {
                // The Event has expired, or was never written.
                Err(error) if error.is_not_found() => {}
                patched => return patched.map(drop),
            }
        }
        let event = json!({
            "metadata": {"name": name},
            "involvedObject": latest.subject,
            "type": latest.event_type,
            "reason": latest.reason,
            "message": latest.message,
            "source": {"component": latest.actor.component},
            "reportingComponent": latest.actor.component,
            "firstTimestamp": series.first,
            "lastTimestamp": latest.time,
            "count": series.count,
        });
        session.send(&mut write, &request(Method::POST, "").body(JSON, &event)?, priority, &namespace).await.map(drop)
    }
}
