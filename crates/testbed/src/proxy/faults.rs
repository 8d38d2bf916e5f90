//! The faults in force at one proxy, and its record of requests.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{Requests, SeenRequest};
use crate::eventually;

/// What the proxy does to a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Answers with this HTTP status and a `Status` object, and does not forward. A 429 asks for a second's wait.
    Status(u16),
    /// Forwards late, even if the client has gone by then.
    Delay(Duration),
    /// Forwards when the fault is lifted, even if the client has gone by then.
    Hold,
    /// Forwards, waits for the answer, then breaks the request off.
    LoseReply,
    /// Lets a watch open, but passes on none of its events until the fault is lifted.
    Stall,
}

/// A fault in force. Dropping it lifts the fault, and releases whatever it held back.
#[must_use = "the fault is lifted when this is dropped"]
pub struct Injection(pub(super) Arc<Effect>);

#[derive(Default)]
pub(super) struct Effect {
    pub lifted: CancellationToken,
    pub hits: AtomicUsize,
}

impl Injection {
    /// How many requests, watches or connections it has hit.
    pub fn hits(&self) -> usize {
        self.0.hits.load(Ordering::Relaxed)
    }

    /// Waits until it has hit at least `count`.
    pub async fn wait_hits(&self, count: usize) -> Result<()> {
        eventually(&format!("the fault hits {count} times"), || async {
            ensure!(self.hits() >= count, "it has hit {} times", self.hits());
            Ok(())
        })
        .await
    }

    /// The same as dropping it.
    pub fn lift(self) {}
}

impl Drop for Injection {
    fn drop(&mut self) {
        self.0.lifted.cancel();
    }
}

pub(super) struct Rule {
    pub requests: Requests,
    /// Which of the matching requests are hit, counting from 1.
    pub turns: Range<usize>,
    pub matched: usize,
    pub fault: Fault,
    pub effect: Arc<Effect>,
}

pub(super) struct OpenWatch {
    pub request: SeenRequest,
    pub broken: CancellationToken,
    /// Events wait until all of these are lifted.
    pub stalls: Mutex<Vec<CancellationToken>>,
}

#[derive(Default)]
pub(super) struct Faults {
    pub rules: Vec<Rule>,
    pub cuts: Vec<Arc<Effect>>,
    /// Cancelled, and replaced, to close the connections that are open.
    pub connections: CancellationToken,
    pub seen: Vec<SeenRequest>,
    watches: Vec<Weak<OpenWatch>>,
}

impl Faults {
    /// The token that will close a new connection, or none if it must be closed at once.
    pub fn admit_connection(&mut self) -> Option<CancellationToken> {
        self.cuts.retain(|cut| !cut.lifted.is_cancelled());
        for cut in &self.cuts {
            cut.hits.fetch_add(1, Ordering::Relaxed);
        }
        self.cuts.is_empty().then(|| self.connections.clone())
    }

    /// Every rule counts a request that it matches, and the oldest whose turn it is hits it.
    pub fn judge(&mut self, request: &SeenRequest) -> Option<(Fault, CancellationToken)> {
        self.rules.retain(|rule| !rule.effect.lifted.is_cancelled());
        let mut verdict = None;
        for rule in &mut self.rules {
            if !rule.requests.include(request) || (rule.fault == Fault::Stall && request.verb != "watch") {
                continue;
            }
            rule.matched += 1;
            if verdict.is_none() && rule.turns.contains(&rule.matched) {
                rule.effect.hits.fetch_add(1, Ordering::Relaxed);
                verdict = Some((rule.fault, rule.effect.lifted.clone()));
            }
        }
        verdict
    }

    pub fn open_watch(&mut self, request: SeenRequest, stall: Option<CancellationToken>) -> Arc<OpenWatch> {
        let stalls = Mutex::new(stall.into_iter().collect());
        let watch = Arc::new(OpenWatch { request, broken: CancellationToken::new(), stalls });
        self.watches.retain(|watch| watch.strong_count() > 0);
        self.watches.push(Arc::downgrade(&watch));
        watch
    }

    pub fn watches(&self, among: &Requests) -> Vec<Arc<OpenWatch>> {
        let open = self.watches.iter().filter_map(Weak::upgrade);
        open.filter(|watch| !watch.broken.is_cancelled() && among.include(&watch.request)).collect()
    }
}
