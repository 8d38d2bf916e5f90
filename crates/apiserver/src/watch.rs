//! Watches. A write is filtered once for each watch of its kind, and wakes only those that it concerns.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, stream};
use serde_json::json;
use shoal_seams::Instant;
use tokio::{
    sync::{mpsc, oneshot},
    time::{sleep_until, timeout_at},
};

use crate::{
    ApiServer, Body, Object, Status, encoding::Form, kinds::Kind, request::Request, selector::Filter, status::Result,
    table::Change,
};

/// The real server's times: a bookmark every minute and another shortly before the end, which by default comes after
/// at least half an hour.
const BOOKMARK_PERIOD: Duration = Duration::from_secs(60);
const LAST_BOOKMARK_LEAD: Duration = Duration::from_secs(2);
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(1800);

/// A table's end of a watch. To drop it ends the watch at once.
pub(crate) struct Watcher {
    filter: Filter,
    /// A watch from a version that etcd has not reached is silent until then.
    after: u64,
    events: mpsc::UnboundedSender<Event>,
    _open: oneshot::Sender<()>,
}

struct Event {
    arrival: Instant,
    event_type: &'static str,
    object: Arc<Object>,
}

/// The client's end.
struct Watch {
    server: ApiServer,
    kind: &'static Kind,
    form: Form,
    events: mpsc::UnboundedReceiver<Event>,
    /// An event that has been taken from the channel, but has yet to reach the cache.
    held: Option<Event>,
    /// The real server sends no bookmark until its cache has moved past the start, and past the writes that it replayed.
    began_at: u64,
    next_bookmark: Option<Instant>,
    end: Instant,
}

impl Watcher {
    /// Sends the event that `change` is to this watch, if any. Returns whether the client is still there.
    pub fn offer(&self, change: &Change) -> bool {
        let shows = |object: &Option<Arc<Object>>| {
            change.revision > self.after && object.as_ref().is_some_and(|object| self.filter.matches(object))
        };
        let (event_type, object) = match (shows(&change.before), shows(&change.after)) {
            (false, true) => ("ADDED", change.after.as_ref()),
            (true, true) => ("MODIFIED", change.after.as_ref()),
            (true, false) => ("DELETED", change.departed()),
            (false, false) => ("", None),
        };
        object.map_or(!self.events.is_closed(), |object| self.send(change.arrival, event_type, object))
    }

    fn send(&self, arrival: Instant, event_type: &'static str, object: &Arc<Object>) -> bool {
        self.events.send(Event { arrival, event_type, object: object.clone() }).is_ok()
    }
}

/// Where a watch begins.
pub(crate) enum Start {
    /// With the changes after this revision.
    After(u64),
    /// With the objects that there were at this revision, each as added.
    With(u64),
}

pub(crate) fn open(server: &ApiServer, request: &Request, form: Form, start: Start) -> Result<Body> {
    let (kind, now) = (request.kind, Instant::now());
    let timeout = request.number("timeoutSeconds")?.filter(|&seconds: &u32| seconds > 0);
    let end = now + timeout.map_or(DEFAULT_TIMEOUT, |seconds| Duration::from_secs(seconds.into()));
    let ((sender, events), (open, closed)) = (mpsc::unbounded_channel(), oneshot::channel());
    let (Start::After(after) | Start::With(after)) = start;
    let watcher = Watcher { filter: Filter::of(request)?, after, events: sender, _open: open };

    let mut store = server.store();
    let table = store.table(kind.resource);
    let missed = match table.changes_after(after) {
        Ok(missed) => missed,
        Err(expired) => return Ok(failed(form, &expired)),
    };
    if let Start::With(revision) = start {
        for object in table.select(&watcher.filter, revision)? {
            watcher.send(now, "ADDED", &object);
        }
    }
    for change in missed {
        watcher.offer(change);
    }
    let replayed = missed.iter().rfind(|change| change.arrival <= now && change.key().is_some());
    let began_at = replayed.map_or(after, |change| change.revision);
    table.watchers.push(watcher);

    let next_bookmark = bookmark_after(now, end).filter(|_| request.flag("allowWatchBookmarks"));
    let watch = Watch { server: server.clone(), kind, form, events, held: None, began_at, next_bookmark, end };
    let frames = stream::unfold(watch, async |mut watch| Some((watch.next_frame().await?, watch)));
    Ok(Body::streaming(frames.take_until(closed)))
}

/// A watch that cannot begin says so in an event, and not in the reply's status code.
pub(crate) fn failed(form: Form, status: &Status) -> Body {
    form.event("ERROR", &form.status(&status.to_json())).into()
}

impl Watch {
    async fn next_frame(&mut self) -> Option<Bytes> {
        loop {
            let alarm = self.next_bookmark.unwrap_or(self.end);
            if self.held.is_none()
                && let Ok(event) = timeout_at(alarm, self.events.recv()).await
            {
                self.held = Some(event?);
            }
            if let Some(event) = self.held.take_if(|event| event.arrival <= alarm) {
                wait_until(event.arrival).await;
                return Some(self.form.event(event.event_type, &self.form.object(&event.object)));
            }
            wait_until(alarm).await;
            self.next_bookmark = bookmark_after(self.next_bookmark?, self.end);
            let revision = self.server.store().table(self.kind.resource).cached_revision(alarm);
            // If the client reads late, a compaction may have moved the answer past the event that is held.
            if revision > self.began_at && self.held.as_ref().is_none_or(|event| event.object.version() > revision) {
                let bookmark = Object::new(self.kind, json!({}), revision);
                return Some(self.form.event("BOOKMARK", &self.form.object(&bookmark)));
            }
        }
    }
}

fn bookmark_after(last: Instant, end: Instant) -> Option<Instant> {
    Some((last + BOOKMARK_PERIOD).min(end - LAST_BOOKMARK_LEAD)).filter(|&next| next > last)
}

/// Unlike a sleep, it takes no turn and no millisecond if the time has come.
pub(crate) async fn wait_until(instant: Instant) {
    if instant > Instant::now() {
        sleep_until(instant).await;
    }
}
