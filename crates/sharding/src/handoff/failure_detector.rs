//! What a leader has heard from its workers, and when it gives up on one.
//!
//! Nothing here bears on safety: a wrong verdict costs a needless move or a longer outage, never a second owner.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use shoal_seams::Instant;

use super::{Baseline, Condition, FailingKind, LoadReport, Profile, Report};
use crate::{Epoch, Instance, Plan, Shard, ShardSet, Timers};

/// Long enough for a live worker to open a new stream, and short beside the wait for the fence that follows.
const CLOSED_STREAM_GRACE: Duration = Duration::from_millis(250);

/// Workers that are cut off together learn it from the same message of the leader's, and so report within this.
const CUT_OFF_GRACE: Duration = Duration::from_millis(100);

/// Workers look for a new leader twice a second, and so reach it within this of each other, if requests take no time.
const STRAGGLER_GRACE: Duration = Duration::from_millis(650);

/// Ten minutes by default. Each new try may leave its share unserved for half a minute or more.
const PATIENCES_SHUNNED: u32 = 10;

/// A list may take this many times as long as another worker's ran beside it. Sooner, heirs would only begin again.
const LIST_LEEWAY: u32 = 2;

/// Another live worker has this name.
#[derive(Debug, thiserror::Error)]
#[error("a live worker is already named {0:?}: give each worker its own --name")]
pub struct NameTaken(String);

/// A worker that has talked to this leader.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Peer {
    pub profile: Profile,
    pub report: Report,
    /// For shards that it was granted and has not taken up yet.
    pub baselines: Vec<Baseline>,
    pub load_report: LoadReport,
    /// The namespaces on probation that it last said it was working on.
    pub working: Vec<String>,
    arrived: Instant,
    heard: Instant,
    last_well: Option<Instant>,
    closed: Option<Instant>,
    unwell_since: Option<Instant>,
    listing: Option<Listing>,
    shunned_until: Option<Instant>,
}

/// A spell in which a worker has shards that it may serve and does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Listing {
    since: Instant,
    /// How long it may last.
    allowed: Duration,
}

impl Peer {
    pub fn is_present(&self, now: Instant) -> bool {
        self.closed.is_none() && now < self.heard + self.profile.timers.heartbeat_timeout()
    }

    /// Whether it can be given shards under `epoch`.
    pub fn is_fit(&self, epoch: Epoch, now: Instant) -> bool {
        self.is_well(now) && !self.report.leaving && self.report.epoch == epoch
    }

    /// Whether it has lately failed to list its shards, so that others had better have them.
    pub fn is_shunned(&self, now: Instant) -> bool {
        self.shunned_until > Some(now)
    }

    pub fn is_listing(&self) -> bool {
        self.listing.is_some()
    }

    /// A role alone may need no list to speak of.
    fn has_listed(&self, now: Instant) -> bool {
        self.is_well(now) && !self.is_listing() && self.report.serving.slots().next().is_some()
    }

    fn is_well(&self, now: Instant) -> bool {
        self.is_present(now) && self.unwell_since.is_none()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct FailureDetector {
    peers: BTreeMap<Instance, Peer>,
    /// How long the fleet is given to reconnect after a common fault.
    patience: Duration,
    /// The last time that silence may have been the leader's own fault.
    disturbed: Option<Instant>,
    /// The last time that no worker was fit, as at the start of a term.
    deserted: Instant,
    /// How long a member may take to follow the others to this leader.
    straggler_grace: Duration,
}

impl FailureDetector {
    pub fn new(timers: Timers, now: Instant) -> Self {
        Self {
            peers: BTreeMap::new(),
            patience: timers.silence(),
            disturbed: None,
            deserted: now,
            straggler_grace: timers.silence(),
        }
    }

    /// A worker's way to the leader has fewer requests than that one's way into its term, which took `latency`.
    pub fn expect_deaths(&mut self, latency: Duration) {
        self.straggler_grace = STRAGGLER_GRACE + latency * 2;
    }

    pub fn get(&self, instance: Instance) -> Option<&Peer> {
        self.peers.get(&instance)
    }

    pub fn get_mut(&mut self, instance: Instance) -> Option<&mut Peer> {
        self.peers.get_mut(&instance)
    }

    pub fn peers(&self) -> impl Iterator<Item = &Peer> {
        self.peers.values()
    }

    pub fn peers_mut(&mut self) -> impl Iterator<Item = &mut Peer> {
        self.peers.values_mut()
    }

    /// The members of `plan` that have talked to this leader.
    pub fn members<'a>(&'a self, plan: &'a Plan) -> impl Iterator<Item = (Epoch, &'a Peer)> {
        plan.members().iter().filter_map(|(epoch, member)| Some((*epoch, self.get(member.instance)?)))
    }

    /// Returns whether the report holds news.
    pub fn hear(&mut self, profile: &Profile, report: Report, now: Instant) -> Result<bool, NameTaken> {
        let rival = |peer: &Peer| peer.profile.name == profile.name && peer.profile.instance != profile.instance;
        if self.peers().any(|peer| rival(peer) && peer.is_present(now)) {
            return Err(NameTaken(profile.name.clone()));
        }
        let peer = self.peers.entry(profile.instance).or_insert_with(|| Peer {
            profile: profile.clone(),
            report: Report::default(),
            baselines: Vec::new(),
            load_report: LoadReport::default(),
            working: Vec::new(),
            arrived: now,
            heard: now,
            last_well: None,
            closed: Some(now),
            unwell_since: None,
            listing: None,
            shunned_until: None,
        });
        if report.sequence <= peer.report.sequence {
            return Ok(false);
        }
        peer.report.sequence = report.sequence;
        let news = !peer.is_present(now) || peer.report != report || peer.profile.offers != profile.offers;
        peer.profile.offers = profile.offers;
        let well = matches!(report.condition, Condition::Active | Condition::Standby)
            && !report.cut_off
            && report.blocked().is_none();
        peer.unwell_since = (!well).then(|| peer.unwell_since.unwrap_or(now));
        if well {
            peer.last_well = Some(now);
        }
        let was_blocked = peer.report.failing.iter().any(FailingKind::blocks);
        let begins_to_serve =
            !((report.serving - if was_blocked { ShardSet::EMPTY } else { peer.report.serving }).is_empty());
        peer.baselines.retain(|baseline| !(baseline.shards - report.serving).is_empty());
        (peer.report, peer.heard, peer.closed) = (report, now, None);
        self.time_lists(profile, begins_to_serve, now);
        Ok(news)
    }

    /// A worker that cannot list is otherwise fit. It is relieved, unless the others are about as slow or lack the same
    /// kinds: then the cluster is large or its server sick, and a move only adds lists.
    fn time_lists(&mut self, profile: &Profile, begins_to_serve: bool, now: Instant) {
        let Some(peer) = self.get(profile.instance) else { return };
        let blocked = Vec::from_iter(peer.report.failing.iter().filter(|kind| kind.blocks()).map(|it| &it.resource));
        let has_them = |other: &Peer| !other.report.failing.iter().any(|kind| blocked.contains(&&kind.resource));
        let (is_blocked, is_outdone) =
            (!blocked.is_empty(), self.peers().any(|other| other.has_listed(now) && has_them(other)));
        let Some(peer) = self.get_mut(profile.instance) else { return };
        let (Report { condition, holding, serving, .. }, patience) = (&peer.report, profile.timers.patience());
        if is_blocked && is_outdone && holding.is_empty() {
            peer.shunned_until = peer.shunned_until.max(Some(now + profile.timers.silence()));
        }
        if *condition == Condition::Active && !(if is_blocked { *holding } else { *holding - *serving }).is_empty() {
            let own = peer.listing.get_or_insert(Listing { since: now, allowed: patience / 2 });
            if is_outdone && now >= own.since + own.allowed {
                peer.shunned_until = Some(now + patience * PATIENCES_SHUNNED);
            }
        } else if let Some(ended) = peer.listing.take().filter(|_| begins_to_serve) {
            for other in self.peers_mut().filter_map(|peer| peer.listing.as_mut()) {
                let overlap = now.saturating_duration_since(ended.since.max(other.since));
                other.allowed = other.allowed.max(overlap * LIST_LEEWAY);
            }
        }
    }

    pub fn close(&mut self, instance: Instance, now: Instant) {
        if let Some(peer) = self.peers.get_mut(&instance) {
            peer.closed.get_or_insert(now);
        }
    }

    /// Every worker gets time to recover, even one that seems well: its report may have waited in a buffer.
    pub fn disturb(&mut self, now: Instant) {
        self.disturbed = Some(now);
    }

    /// No worker is fit. The first to recover must not depose the others, so each gets time until it has been well again.
    pub fn desert(&mut self, now: Instant) {
        self.deserted = now;
    }

    /// Forgets the workers that have hung up and are not in `plan`.
    pub fn prune(&mut self, plan: &Plan) {
        self.peers.retain(|instance, peer| peer.closed.is_none() || plan.epoch_of(*instance).is_some());
    }

    /// When each member counts as failed, unless it is heard from again.
    pub fn deadlines(&self, plan: &Plan, now: Instant) -> Vec<(Epoch, Instant)> {
        let owners: BTreeSet<Epoch> = Shard::all().filter_map(|shard| plan.placement(shard).owner()).collect();
        let sound = self.members(plan).filter(|(epoch, peer)| owners.contains(epoch) && peer.is_well(now)).count();
        let troubled = owners.len() - sound;
        // When most fail at once the cause is probably shared, and will pass for all of them together.
        let extra = if troubled > sound.max(1) { self.patience } else { Duration::ZERO };
        let recovered_by = self.deserted + self.patience;
        let deadline = |epoch: Epoch, peer: &Peer| {
            let silence = peer.profile.timers.silence();
            let closed = peer.closed.map(|closed| closed + CLOSED_STREAM_GRACE);
            // A paused worker with no shards holds nothing up.
            let paused = peer
                .unwell_since
                .filter(|_| owners.contains(&epoch))
                .map(|since| since + if peer.report.cut_off { CUT_OFF_GRACE } else { silence });
            let silent = peer.heard + peer.profile.timers.heartbeat_timeout();
            let failed = closed.into_iter().chain(paused).fold(silent, Instant::min) + extra;
            if peer.last_well >= Some(self.deserted) { failed } else { failed.max(recovered_by) }
        };
        // Once half have found this leader, the way is open, and one that does not follow has probably died.
        let arrivals = self.members(plan).filter(|(epoch, _)| owners.contains(epoch)).map(|(_, peer)| peer.arrived);
        let absent = match arrivals.max() {
            Some(latest) if sound >= troubled => recovered_by.min(latest.max(self.deserted) + self.straggler_grace),
            _ => recovered_by,
        };
        let members = plan.members().iter().map(|(epoch, member)| {
            let deadline = self.get(member.instance).map_or(absent, |peer| deadline(*epoch, peer));
            (*epoch, self.disturbed.map_or(deadline, |disturbed| deadline.max(disturbed + self.patience)))
        });
        members.collect()
    }
}
