//! Lets one worker at a time begin to attach a single-node disk.
//!
//! Pods in any namespace can name a disk, and an attachment's name includes its node, so the API server would take
//! two of them. Stock relies on being one process. Here each disk has a record under a fixed name, which is changed by
//! compare-and-swap before each attach, and says which node the disk goes to. Whoever comes next waits until that
//! attach can no longer land, and then asks the server whether that node has let go. So no cache has to be up to date.
//!
//! The record is an `event`, or a `marker` if that cannot be stored. Events may fail for only some workers. So each
//! writes its own kind of record first and then reads the other kind, and of two rivals at least one sees the other.

mod event;
mod marker;

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use shoal_runtime::{Context, Error, Memory, Meta, Query, Result, Text, Uid, kinds::VolumeAttachment};
use shoal_seams::Instant;
use smol_str::format_smolstr;
use tokio::time::timeout;

use self::marker::Marker;
pub(super) use self::{event::Reservation, marker::register_expiry};
use super::actual_state::{ActualState, attachment_key, is_of};
use crate::storage::RECHECK;

/// How long after it has reserved a disk a worker may still send the write that attaches it.
const ATTACH_WINDOW: Duration = Duration::from_secs(30);

/// That window, and the minute after which the API server gives up on a request.
const LANDING: Duration = Duration::from_secs(90);

/// The same by another worker's clock, which may differ by 30 s.
const LIFETIME: Duration = Duration::from_secs(120);

/// Events that take this long count as failing. It leaves half of the window for the attach.
const EVENT_PATIENCE: Duration = Duration::from_secs(15);

fn record_name(disk: &str) -> Text {
    format_smolstr!("shoal-attach-{:x}", Sha256::digest(disk))
}

/// What is left of a `span` that began at `since`.
fn time_left(span: Duration, since: Timestamp, now: Timestamp) -> Option<Duration> {
    // A clock that was far ahead must not hold the disk until its time has come.
    span.checked_sub(now.duration_since(since).unsigned_abs())
}

/// What a key remembers of its own reservations. Forgetting it only delays an attach.
#[derive(Default)]
pub(super) struct Notes {
    /// Ours, while it is in force.
    reservation: Option<Reservation>,
    /// The node of an attach that had no answer, and until when that may land.
    doubt: Option<(Text, Instant)>,
    /// A marker under which we wait out an Event that cannot be read, and since when.
    blind_since: Option<(Uid, Instant)>,
    /// Our node, if the last Event that could be read was a rival's and in force.
    contested: Option<Text>,
    /// A marker whose deletion has had no answer. That may land at any time, so it protects nothing.
    discarded: Option<Uid>,
}

impl Notes {
    fn is_empty(&self) -> bool {
        matches!(self, Self { reservation: None, doubt: None, blind_since: None, contested: None, discarded: None })
    }
}

/// One key's reservations of its disk, during one reconcile.
pub(super) struct Reserver<'a> {
    /// The key's namespace, and its disk.
    subject: &'a Meta,
    holder: Text,
    memory: &'a Memory<Mutex<Notes>>,
    notes: Arc<Mutex<Notes>>,
    actual: &'a ActualState,
    cx: &'a Context,
}

impl<'a> Reserver<'a> {
    pub(super) fn new(
        subject: &'a Meta,
        memory: &'a Memory<Mutex<Notes>>,
        actual: &'a ActualState,
        cx: &'a Context,
    ) -> Self {
        let holder = format_smolstr!("{}/{}", cx.shard(), subject.namespace);
        Self { subject, holder, memory, notes: memory.recall(subject).unwrap_or_default(), actual, cx }
    }

    /// Returns until when an attach to `node` may be sent, or `None` while another may be under way.
    pub(super) async fn reserve(&self, node: &Text, has_one_volume: bool) -> Result<Option<Instant>> {
        let (marker, now) = (self.cached_marker(), self.cx.now());
        if self.node_in_doubt().is_some_and(|doubtful| doubtful != *node)
            || marker.as_ref().is_some_and(|marker| marker.excludes(&self.holder, now))
        {
            return Ok(None);
        }
        if !marker.is_some_and(|marker| marker.admits(&self.holder, node, now)) {
            match patiently(self.by_event(node)).await {
                Err(error) if error.is_failure() => tracing::warn!(%error, "cannot reserve the disk with an Event"),
                outcome => return outcome,
            }
        }
        self.by_marker(node, has_one_volume).await
    }

    async fn by_event(&self, node: &Text) -> Result<Option<Instant>> {
        let last = Reservation::read(self.disk(), self.cx).await?;
        if !self.is_past_event(last.as_ref(), node).await? {
            return Ok(None);
        }
        let deadline = Instant::now() + ATTACH_WINDOW;
        let reservation = Reservation::make(self.disk(), node, self.holder.clone(), last, self.cx).await?;
        self.notes.lock().reservation = Some(reservation);
        let marker = Marker::read(self.disk(), self.cx).await?;
        Ok(self.is_past_marker(marker.as_ref()).await?.then_some(deadline))
    }

    async fn by_marker(&self, node: &Text, has_one_volume: bool) -> Result<Option<Instant>> {
        let Some(marker) = self.mark(node).await? else { return Ok(None) };
        let is_free = match patiently(Reservation::read(self.disk(), self.cx)).await {
            Ok(last) => self.is_past_event(last.as_ref(), node).await?,
            Err(error) if !error.is_failure() => return Err(error),
            // Nearly every disk is like this, and stock does not wait. Only a pod that names it inline could be a rival.
            Err(_) if has_one_volume && self.notes.lock().contested.is_none() => true,
            Err(_) => self.has_outlasted_any_event(&marker).await?,
        };
        Ok((is_free && marker.admits(&self.holder, node, self.cx.now())).then(|| Instant::now() + ATTACH_WINDOW))
    }

    /// Our marker for `node`, unless the last one has to stay.
    async fn mark(&self, node: &Text) -> Result<Option<Marker>> {
        if let Some(last) = Marker::read(self.disk(), self.cx).await? {
            let is_past = self.is_past_marker(Some(&last)).await?;
            let is_discarded = self.notes.lock().discarded.as_ref() == Some(&last.meta.uid);
            if last.admits(&self.holder, node, self.cx.now()) && !is_discarded {
                return Ok(Some(last));
            }
            // A rival could come between the removal and the new marker.
            if !is_past || self.node_in_doubt().is_some() {
                return Ok(None);
            }
            self.discard(&last).await?;
        }
        Marker::make(self.disk(), node, &self.holder, self.cx).await.map(Some)
    }

    async fn is_past_event(&self, last: Option<&Reservation>, node: &Text) -> Result<bool> {
        let has_rival = last.is_some_and(|last| last.excludes(&self.holder, self.cx.now()));
        self.notes.lock().contested = has_rival.then(|| node.clone());
        match last {
            _ if has_rival => Ok(false),
            Some(last) => self.expect_detached(last.node()).await.map(|()| true),
            None => Ok(true),
        }
    }

    async fn is_past_marker(&self, last: Option<&Marker>) -> Result<bool> {
        match last {
            Some(last) if last.excludes(&self.holder, self.cx.now()) => Ok(false),
            Some(last) => self.expect_detached(&last.node).await.map(|()| true),
            None => Ok(true),
        }
    }

    /// A rival that did not see the marker had reserved the disk before that was made. Its node is unknown.
    async fn has_outlasted_any_event(&self, marker: &Marker) -> Result<bool> {
        let since = {
            let blind_since = &mut self.notes.lock().blind_since;
            blind_since.take_if(|(uid, _)| *uid != marker.meta.uid);
            blind_since.get_or_insert_with(|| (marker.meta.uid.clone(), Instant::now())).1
        };
        if since.elapsed() < LANDING {
            return Ok(false);
        }
        let attachments = self.cx.api::<VolumeAttachment>().list(&Query::default()).await?;
        unless_attached(attachments.iter().any(|attachment| is_of(attachment, self.disk()))).map(|()| true)
    }

    async fn expect_detached(&self, node: &str) -> Result {
        let Some(key) = attachment_key(self.disk(), node) else { return Ok(()) };
        unless_attached(self.cx.api::<VolumeAttachment>().get(&key).await?.is_some())
    }

    /// An attach to `node` has had no answer, and may yet land.
    pub(super) fn doubt(&self, node: &Text) {
        self.notes.lock().doubt = Some((node.clone(), Instant::now() + LANDING));
    }

    fn node_in_doubt(&self) -> Option<Text> {
        self.notes.lock().doubt.clone().filter(|(_, until)| Instant::now() < *until).map(|(node, _)| node)
    }

    /// Ends the reconcile. What is reserved for a node that does not need the disk any more is released.
    pub(super) async fn finish(&self, is_needed: impl Fn(&Text) -> bool) {
        self.notes.lock().doubt.take_if(|(_, until)| *until <= Instant::now());
        let is_in_doubt = self.notes.lock().doubt.is_some();
        let is_needed = |node: &Text| is_in_doubt || is_needed(node);
        match self.cached_marker().filter(|marker| marker.holder == self.holder) {
            Some(marker) if is_needed(&marker.node) => {}
            unneeded => {
                self.notes.lock().blind_since = None;
                if let Some(marker) = unneeded {
                    self.release(&marker).await;
                }
            }
        }
        let mut notes = std::mem::take(&mut *self.notes.lock());
        notes.doubt.iter().for_each(|(_, until)| self.cx.wake_after(until.saturating_duration_since(Instant::now())));
        notes.contested.take_if(|node| !is_needed(node));
        if let Some(reservation) = notes.reservation.take() {
            let is_needed = is_needed(reservation.node());
            notes.reservation = reservation.keep_if(is_needed, self.cx).await;
        }
        match notes.is_empty() {
            true => self.memory.forget(&self.subject.key()),
            false => self.memory.keep(self.cx, self.subject, Mutex::new(notes)),
        }
    }

    /// A marker stays while its node has the disk, as a rival's cache may not show that.
    async fn release(&self, marker: &Marker) {
        let release = async {
            self.expect_detached(&marker.node).await?;
            self.discard(marker).await
        };
        let stays = self.actual.attachment(self.disk(), &marker.node).is_some() || release.await.is_err();
        // The end of an inline disk's attachment does not wake the key of a pod that is gone.
        if stays && marker.is_in_force(self.cx.now()) {
            self.cx.wake_after(RECHECK);
        }
    }

    async fn discard(&self, marker: &Marker) -> Result {
        self.notes.lock().discarded = Some(marker.meta.uid.clone());
        marker.remove(self.cx).await?;
        self.notes.lock().discarded = None;
        Ok(())
    }

    fn cached_marker(&self) -> Option<Marker> {
        self.actual.attachments.get(&Marker::key(self.disk())).map(|stored| Marker::new(&stored.meta))
    }

    fn disk(&self) -> &str {
        &self.subject.name
    }
}

fn unless_attached(is_attached: bool) -> Result {
    if is_attached { Err(Error::stale("the disk has an attachment already")) } else { Ok(()) }
}

async fn patiently<T>(with_events: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| Error::failed(format!("no answer within {EVENT_PATIENCE:?}"));
    timeout(EVENT_PATIENCE, with_events).await.map_err(late)?
}
