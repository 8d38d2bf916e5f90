//! What the leader knows of a worker's open stream, and how it writes to it.

use std::collections::BTreeMap;

use shoal_api::v1::{self, coordinator_message};
use shoal_seams::Instant;
use shoal_sharding::handoff::{Leader, Profile};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use tonic::Status;

/// A worker that is this many messages behind is not reading. It gets the latest grant when it connects again.
pub(crate) const OUTBOX: usize = 64;

pub(crate) type Outbox = mpsc::Sender<Result<v1::CoordinatorMessage, Status>>;

/// A worker's open stream.
pub(crate) struct Session {
    pub hello: v1::Hello,
    pub profile: Profile,
    /// For each slot, the namespaces that have the most objects in it. They are only shown.
    pub residents: BTreeMap<String, v1::Residents>,
    outbox: Outbox,
    closed: CancellationToken,
    /// The revision of the last grant that was sent.
    told: Option<u64>,
    /// How many questions were sent, and who waits for the answers.
    asked: u64,
    askers: BTreeMap<u64, oneshot::Sender<v1::Answer>>,
}

impl Session {
    pub fn new(hello: v1::Hello, profile: Profile, outbox: Outbox, closed: CancellationToken) -> Self {
        let (residents, askers) = Default::default();
        Self { hello, profile, residents, outbox, closed, told: None, asked: 0, askers }
    }

    /// Whether it is the stream with this outbox. A worker may have opened another since.
    pub fn has(&self, outbox: &Outbox) -> bool {
        self.outbox.same_channel(outbox)
    }

    pub fn close(&self) {
        self.closed.cancel();
    }

    pub fn send(&self, body: coordinator_message::Body) {
        if self.outbox.try_send(Ok(v1::CoordinatorMessage { body: Some(body) })).is_err() {
            self.close();
        }
    }

    /// Asks the worker about its queues, unless it is behind with its reading: a full outbox would end its stream.
    pub fn ask(&mut self, inquiry: v1::Inquiry) -> oneshot::Receiver<v1::Answer> {
        let (asker, answer) = oneshot::channel();
        self.askers.retain(|_, asker| !asker.is_closed());
        if self.outbox.capacity() > OUTBOX / 2 {
            self.asked += 1;
            self.askers.insert(self.asked, asker);
            self.send(coordinator_message::Body::Question(v1::Question { id: self.asked, inquiry: Some(inquiry) }));
        }
        answer
    }

    /// Sends what the worker can do without, unless it is behind with its reading.
    pub fn offer(&self, body: coordinator_message::Body) {
        if self.outbox.capacity() > OUTBOX / 2 {
            self.send(body);
        }
    }

    /// Passes an answer on to whoever still waits for it.
    pub fn answered(&mut self, answer: v1::Answer) {
        if let Some(asker) = self.askers.remove(&answer.id) {
            asker.send(answer).ok();
        }
    }

    /// Tells the worker what the stored plan means for it, if it has not been told.
    pub fn update(&mut self, leader: &Leader) {
        let instance = self.profile.instance;
        let Some(report) = leader.report(instance, Instant::now()).filter(|_| !self.closed.is_cancelled()) else {
            return;
        };
        if report.leaving && leader.plan().epoch_of(instance).is_none() {
            self.send(coordinator_message::Body::Farewell(v1::Farewell {}));
        } else if self.told != Some(leader.plan().revision())
            && let Some(grant) = leader.grant(instance)
        {
            self.told = Some(grant.revision);
            self.send(coordinator_message::Body::Grant(grant.into()));
        }
    }
}
