//! When the fleet takes the manager Lease, and when it lets go.
//!
//! Workers act only while the Lease bears the fleet's plain identity. Two other names mark the times between managers,
//! in which nobody may begin: one while a displaced holder winds down, and one while the fleet itself does.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use shoal_seams::Instant;

use crate::{LeaseObserver, LeaseOrder, LeaseRecord, Timers, Vacancy};

const CLAIMING: &str = " (taking over)";
const LEAVING: &str = " (letting go)";

/// A wait doubles at most this often: from 15 s to 16 minutes, for a takeover.
const MOST_DOUBLINGS: u32 = 6;

/// Serving everything for this many times the patience, ten minutes by default, wipes the slate.
const PATIENCES_TO_RECOVER: u32 = 10;

/// Ten minutes by default, which is as long as a worker waits for one list.
const PATIENCES_WHEN_SLIGHT: u64 = 10;

/// What the fleet remembers of its troubles. It is stored with the Lease, so a crash loop cannot forget it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct OutageHistory {
    /// The takeover that `claims` counts for.
    takeover: u64,
    /// How often the Lease was taken on that order.
    claims: u32,
    /// How long shards have been unserved, less how long they have been served since.
    unserved_ms: u64,
    /// How often in a row the fleet let go, and no other manager came.
    unheeded: u32,
}

/// A manager Lease as it was read or written.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ManagerLeaseRecord {
    /// What it says.
    pub record: LeaseRecord,
    /// How often its holder has changed.
    pub transitions: i32,
    /// What the fleet last noted on it.
    pub history: OutageHistory,
}

/// All that bears on the Lease, beside the Lease itself.
#[derive(Clone, Copy, Debug)]
pub struct LeaseInputs {
    /// The administrator's last word.
    pub order: Option<LeaseOrder>,
    /// Without an order, leave even a free Lease alone.
    pub standby: bool,
    /// The timers of the workers that need the Lease.
    pub timers: Timers,
    /// How well the fleet serves.
    pub service: Service,
    /// The worst that holds up its controllers.
    pub hindrance: Option<Hindrance>,
}

/// How well a fleet serves, by whether another manager would do better.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    /// Every shard is served.
    Whole,
    /// The rest wait for lists, as another manager would.
    Listing,
    /// Some shards have no working owner.
    Lacking,
}

/// Controllers wait for a kind that another manager may be able to list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hindrance {
    /// That is unlikely, and the wait may well end.
    Slight,
    /// It is worth a try soon.
    Grave,
}

/// A write of the Lease, to be made only if it is still as it was seen.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LeaseUpdate {
    /// The name to hold it under.
    pub holder: String,
    /// How long others must wait.
    pub duration: Duration,
    /// What to note on it.
    pub history: OutageHistory,
}

/// Decides each write of one manager Lease. It lives only while a synced worker needs that Lease.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ManagerLeaseKeeper {
    identity: String,
    observer: LeaseObserver,
    /// The Lease's count of transitions, and when that was first seen.
    spell: Option<(i32, Instant)>,
    last_turn: Option<Instant>,
    well_since: Option<Instant>,
    due: Option<Instant>,
}

impl ManagerLeaseKeeper {
    /// For the fleet that holds the Lease as `identity`.
    pub fn new(identity: String) -> Self {
        Self { identity, observer: LeaseObserver::default(), spell: None, last_turn: None, well_since: None, due: None }
    }

    /// Whether `holder` is one of the names of the fleet called `identity`.
    pub fn is_fleet(identity: &str, holder: &str) -> bool {
        holder.strip_prefix(identity).is_some_and(|rest| ["", CLAIMING, LEAVING].contains(&rest))
    }

    /// Takes in the Lease, as read or as written, by `now`. Returns since when it has had its present holder.
    pub fn note(&mut self, seen: &ManagerLeaseRecord, now: Instant) -> Instant {
        self.spell.take_if(|(transitions, _)| *transitions != seen.transitions);
        self.spell.get_or_insert((seen.transitions, now)).1
    }

    /// When time alone will change what [`ManagerLeaseKeeper::turn`] last said, if that is sooner than usual.
    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    /// What to write, if anything, given a Lease that was known by `now`.
    pub fn turn(
        &mut self,
        seen: Option<&ManagerLeaseRecord>,
        inputs: LeaseInputs,
        now: Instant,
    ) -> Option<LeaseUpdate> {
        let LeaseInputs { order, timers, .. } = inputs;
        let since = seen.map_or(now, |seen| self.note(seen, now));
        // A long gap was an outage of the API server, or of this process, in which stock would have done no better. A
        // first turn counts as such a gap, or a loop of short lives would keep the Lease and never count anything.
        let longest_gap = timers.period() * 2;
        let elapsed = self.last_turn.replace(now).map_or(longest_gap, |last| longest_gap.min(now - last));
        let mut record = seen.map(|seen| seen.record.clone());
        let own_name = seen.and_then(|seen| seen.record.holder.strip_prefix(&self.identity));
        let mut history = seen.map(|seen| seen.history).unwrap_or_default();
        let ordered = matches!(order, Some(LeaseOrder::Takeover(_)));
        if let Some(LeaseOrder::Takeover(takeover)) = order
            && takeover != history.takeover
        {
            history = OutageHistory { takeover, ..OutageHistory::default() };
        }
        if let Some(record) = record.as_mut().filter(|_| own_name == Some(LEAVING)) {
            // Stock may begin after one duration, and gets another in which to do so.
            record.duration *= 2;
        }
        let theirs = record.as_ref().map_or(Duration::ZERO, |record| record.duration);
        let vacancy = self.observer.observe(&self.identity, record.as_ref(), now);
        self.due = None;
        if vacancy != Vacancy::Ours {
            self.well_since = None;
        }

        let (suffix, duration, history) = match vacancy {
            _ if order == Some(LeaseOrder::Handback) => return None,
            Vacancy::Ours => return Some(self.keep(history, inputs, elapsed, now)),
            _ if ordered && own_name == Some(CLAIMING) => match self.wait(since + wind_down(theirs, timers), now) {
                Some(()) => ("", timers.lease(), OutageHistory { unserved_ms: 0, ..history }),
                // Each new leader begins the wait again, so a crash loop may never see its end.
                None => {
                    let unserved_ms = history.unserved_ms.saturating_add(elapsed.as_millis() as u64);
                    let gives_up = Duration::from_millis(unserved_ms) >= theirs * 2 + timers.patience();
                    (if gives_up { LEAVING } else { CLAIMING }, theirs, OutageHistory { unserved_ms, ..history })
                }
            },
            Vacancy::Free if inputs.standby && !ordered && own_name != Some(LEAVING) => return None,
            Vacancy::Free => {
                let unheeded = if own_name == Some(LEAVING) { history.unheeded.saturating_add(1) } else { 0 };
                ("", timers.lease(), OutageHistory { unheeded, unserved_ms: 0, ..history })
            }
            Vacancy::Taken { until } => {
                self.due = Some(until);
                let would_let_go_again = history.claims > 0 && inputs.hindrance.is_some();
                (ordered && own_name != Some(LEAVING) && !would_let_go_again).then_some(())?;
                let back_off =
                    history.claims.checked_sub(1).map_or(Duration::ZERO, |times| doubled(timers.lease(), times));
                self.wait(since + back_off, now)?;
                let history = OutageHistory {
                    claims: history.claims.saturating_add(1),
                    takeover: history.takeover,
                    ..OutageHistory::default()
                };
                (CLAIMING, theirs.max(timers.lease()), history)
            }
        };
        Some(self.hold(suffix, duration, history))
    }

    /// Renews, or lets go if shards have been unserved for too long.
    fn keep(
        &mut self,
        mut history: OutageHistory,
        LeaseInputs { timers, service, hindrance, .. }: LeaseInputs,
        elapsed: Duration,
        now: Instant,
    ) -> LeaseUpdate {
        let elapsed = elapsed.as_millis() as u64;
        history.claims = history.claims.max(1);
        if service == Service::Whole && hindrance.is_none() {
            history.unserved_ms = history.unserved_ms.saturating_sub(elapsed);
            if now >= *self.well_since.get_or_insert(now) + timers.patience() * PATIENCES_TO_RECOVER {
                (history.claims, history.unheeded) = (1, 0);
            }
        } else {
            let counted = match hindrance.filter(|_| history.unheeded == 0) {
                _ if service == Service::Lacking => elapsed,
                Some(Hindrance::Grave) => elapsed,
                Some(Hindrance::Slight) => elapsed / PATIENCES_WHEN_SLIGHT,
                None => 0,
            };
            history.unserved_ms = history.unserved_ms.saturating_add(counted);
            self.well_since = None;
        }
        // Where no other manager ever comes, letting go only stops the shards that are served.
        let gives_up = Duration::from_millis(history.unserved_ms) >= doubled(timers.patience(), history.unheeded);
        self.hold(if gives_up { LEAVING } else { "" }, timers.lease(), history)
    }

    fn hold(&self, suffix: &str, duration: Duration, history: OutageHistory) -> LeaseUpdate {
        LeaseUpdate { holder: format!("{}{suffix}", self.identity), duration, history }
    }

    /// `Some` once `time` has come.
    fn wait(&mut self, time: Instant, now: Instant) -> Option<()> {
        if now < time {
            self.due = Some(self.due.map_or(time, |due| due.min(time)));
        }
        (now >= time).then_some(())
    }
}

/// How long a displaced manager may work on, if its Lease lasts for `theirs`: its renew deadline and one retry period.
/// The Lease tells neither. Where it is longer than ours, only stock's own bounds on them can be assumed.
fn wind_down(theirs: Duration, timers: Timers) -> Duration {
    theirs + if theirs <= timers.lease() { timers.period() } else { theirs * 5 / 6 }
}

fn doubled(wait: Duration, times: u32) -> Duration {
    wait * (1 << times.min(MOST_DOUBLINGS))
}

#[cfg(test)]
mod tests;
