//! Lets a worker work on suspect namespaces one at a time, each only once the leader has its name.
//!
//! A process that is killed has no last words. But only the namespace that was named last may run, so if that kills the
//! worker, the leader knows which it was. Reconciles of earlier ones may still wait for replies. To go on, they have
//! their namespace named again.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use shoal_seams::Instant;

use crate::{Namespaces, ShardSet, Slot};

/// The next namespace begins when the reconciles of the last have ended, or after about as long as a few writes take.
/// An operator's reconciles run on other threads, so only this keeps them apart.
const LONGEST_TURN: Duration = Duration::from_millis(50);

/// When many wait, they share this much. Every failover pays for the turns, and mostly for nothing.
const ROUND: Duration = Duration::from_millis(200);

/// How many times as long the turns are after a second failure.
const THOROUGH: u32 = 10;

/// By then a controller has run the keys that it found in a namespace. To go on naming a busy namespace would slow it,
/// and have it blamed for any death.
const TRIAL: Duration = Duration::from_secs(5);

/// A worker does not need a coordinator in order to serve. It goes on without one that takes this long to answer.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

/// What a worker must take up by turns.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Probation {
    /// The slots that have lately been on a worker that failed.
    pub slots: ShardSet,
    /// Some have been on two.
    pub thorough: bool,
    /// The namespaces that are being retried.
    pub namespaces: Namespaces,
}

impl Probation {
    /// Whether it applies to the work of `slot` in `namespace`.
    pub fn covers(&self, slot: Slot, namespace: &str) -> bool {
        self.slots.contains(slot) || self.namespaces.contains(namespace)
    }

    /// Whether it applies to nothing.
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty() && self.namespaces.is_empty()
    }
}

/// The namespaces on probation in which a worker is working, or is about to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Working {
    /// Grows with each change.
    pub serial: u64,
    /// The one that may run comes last.
    pub namespaces: Vec<String>,
}

/// Whether a key may run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    /// Yes: it is not on probation.
    Free,
    /// Yes, and [`Turnstile::leave`] must follow.
    Counted,
    /// Not until [`Turnstile::step`] returns its namespace.
    Wait,
}

#[derive(Debug, Default)]
struct Turn {
    namespace: String,
    /// The serial that last named it.
    serial: u64,
    /// When it first could run.
    began: Option<Instant>,
    /// Since when it may run, unless the leader has yet to hear that it is the latest.
    opened: Option<Instant>,
    running: usize,
    /// Whether any key was woken or has run since the last step, so that more may be about to.
    stirred: bool,
}

/// A worker's state in taking up suspects.
#[derive(Debug, Default)]
pub struct Turnstile {
    probation: Probation,
    /// When each controller first ran in each namespace.
    first_runs: BTreeMap<(&'static str, String), Instant>,
    waiting: VecDeque<String>,
    turns: Vec<Turn>,
    serial: u64,
    noted: u64,
    unanswered_since: Option<Instant>,
}

impl Turnstile {
    /// What is on probation.
    pub fn probation(&self) -> &Probation {
        &self.probation
    }

    /// Follows a grant.
    pub fn follow(&mut self, probation: Probation) {
        if probation.is_empty() || !(probation.slots - self.probation.slots).is_empty() {
            self.first_runs.clear();
        }
        let is_new = |name: &str| probation.namespaces.contains(name) && !self.probation.namespaces.contains(name);
        self.first_runs.retain(|(_, namespace), _| !is_new(namespace));
        self.probation = probation;
    }

    /// Asks to run one of a controller's keys.
    pub fn enter(&mut self, controller: &'static str, slot: Slot, namespace: &str, now: Instant) -> Admission {
        if !self.probation.covers(slot, namespace) {
            return Admission::Free;
        }
        let pair = (controller, namespace.to_owned());
        if self.first_runs.get(&pair).is_some_and(|first| now >= *first + TRIAL) {
            return Admission::Free;
        }
        if !self.resume(namespace) {
            return Admission::Wait;
        }
        self.turns.last_mut().into_iter().for_each(|turn| turn.running += 1);
        self.first_runs.entry(pair).or_insert(now);
        Admission::Counted
    }

    /// Whether a reconcile that was counted may go on. If not, it must wait until [`Turnstile::step`] returns its
    /// namespace.
    pub fn resume(&mut self, namespace: &str) -> bool {
        let has_begun = self.turns.iter().any(|turn| turn.namespace == namespace && turn.running > 0);
        match self.turns.last_mut().filter(|turn| turn.namespace == namespace) {
            _ if self.probation.is_empty() => return true,
            Some(turn) if turn.opened.is_some() => {
                turn.stirred = true;
                return true;
            }
            None if self.waiting.iter().any(|it| it == namespace) => {}
            // Its reconciles may hold places among the requests in flight, which other namespaces need.
            None if has_begun => self.waiting.push_front(namespace.into()),
            None => self.waiting.push_back(namespace.into()),
            Some(_) => {}
        }
        false
    }

    /// Names a namespace at once and as the latest, for work that cannot wait. [`Turnstile::leave`] must follow.
    pub fn barge(&mut self, namespace: &str) {
        self.name(namespace.into()).running += 1;
    }

    /// Something that was counted has ended.
    pub fn leave(&mut self, namespace: &str) {
        if let Some(turn) = self.turns.iter_mut().find(|turn| turn.namespace == namespace) {
            turn.running = turn.running.saturating_sub(1);
        }
    }

    /// What to tell the leader.
    pub fn working(&self) -> Working {
        Working { serial: self.serial, namespaces: self.turns.iter().map(|turn| turn.namespace.clone()).collect() }
    }

    /// The leader has heard what had this serial.
    pub fn noted(&mut self, serial: u64) {
        (self.noted, self.unanswered_since) = (self.noted.max(serial), None);
    }

    /// Ends and begins turns. Returns the namespaces whose keys should ask again, and when to step again if nothing
    /// happens meanwhile. If that is `now`, whatever can run must be let run first.
    pub fn step(&mut self, now: Instant) -> (Vec<String>, Option<Instant>) {
        let (before, length) = (self.turns.len(), self.turn_length());
        let end = |start: Option<Instant>| start.map(|start| start + length).filter(|end| *end > now);
        let is_active = self.turns.last().is_some_and(|turn| turn.stirred && end(turn.opened).is_some());
        self.turns.retain_mut(|turn| std::mem::take(&mut turn.stirred) || turn.running > 0 || turn.opened.is_none());
        self.serial += u64::from(self.turns.len() < before);

        let mut woken = if self.probation.is_empty() { Vec::from_iter(self.waiting.drain(..)) } else { Vec::new() };
        let newcomers_wait = self.turns.iter().filter_map(|turn| end(turn.began)).max();
        let may_go = |name: &String| newcomers_wait.is_none() || self.turns.iter().any(|turn| turn.namespace == *name);
        if !is_active
            && self.turns.iter().all(|turn| turn.opened.is_some())
            && let Some(namespace) = self.waiting.iter().position(may_go).and_then(|at| self.waiting.remove(at))
        {
            self.name(namespace);
        }

        let mut awaits_leader = None;
        for turn in self.turns.iter_mut().filter(|turn| turn.opened.is_none()) {
            let give_up = || *self.unanswered_since.get_or_insert(now) + LONGEST_WAIT;
            match (turn.serial > self.noted).then(give_up).filter(|give_up| *give_up > now) {
                Some(give_up) => awaits_leader = Some(give_up),
                None => {
                    (turn.began, turn.opened, turn.stirred) = (turn.began.or(Some(now)), Some(now), true);
                    woken.push(turn.namespace.clone());
                }
            }
        }
        let is_ending = self.turns.iter().any(|turn| turn.opened.is_some() && turn.running == 0);
        if is_active || is_ending || !woken.is_empty() {
            return (woken, Some(now));
        }
        (woken, awaits_leader.or(newcomers_wait.filter(|_| !self.waiting.is_empty())))
    }

    /// Makes a namespace the latest.
    fn name(&mut self, namespace: String) -> &mut Turn {
        let earlier = self.turns.extract_if(.., |turn| turn.namespace == namespace).next().unwrap_or_default();
        self.serial += 1;
        self.turns.push_mut(Turn { namespace, serial: self.serial, opened: None, ..earlier })
    }

    fn turn_length(&self) -> Duration {
        let sharing = u32::try_from(self.waiting.len().max(1)).unwrap_or(u32::MAX);
        LONGEST_TURN.min(ROUND / sharing) * if self.probation.thorough { THOROUGH } else { 1 }
    }
}

#[cfg(test)]
mod tests {
    use super::{Admission::*, *};

    const SUSPECT: Slot = Slot(1);

    fn turnstile() -> (Turnstile, Instant) {
        let mut turnstile = Turnstile::default();
        turnstile.follow(Probation { slots: ShardSet::from_iter([SUSPECT]), ..Probation::default() });
        (turnstile, Instant::now())
    }

    /// Steps as a worker does whose leader answers at once, and returns the namespaces that are woken.
    fn step_and_answer(turnstile: &mut Turnstile, now: Instant) -> Vec<String> {
        let (mut woken, _) = turnstile.step(now);
        turnstile.noted(turnstile.working().serial);
        woken.extend(turnstile.step(now).0);
        woken
    }

    #[test]
    fn a_suspect_runs_only_once_the_leader_has_its_name_and_others_run_at_once() {
        let (mut turnstile, now) = turnstile();
        assert_eq!(turnstile.enter("job", Slot(2), "blog", now), Free);
        assert_eq!(turnstile.enter("job", SUSPECT, "shop", now), Wait);
        assert_eq!(turnstile.step(now), (Vec::new(), Some(now + LONGEST_WAIT)));
        assert_eq!(turnstile.working().namespaces, ["shop"]);
        assert_eq!(turnstile.enter("job", SUSPECT, "shop", now), Wait);
        assert_eq!(step_and_answer(&mut turnstile, now), ["shop"]);
        assert_eq!(turnstile.enter("job", SUSPECT, "shop", now), Counted);
    }

    #[test]
    fn the_next_begins_when_the_last_has_ended_or_has_had_its_turn() {
        let (mut turnstile, now) = turnstile();
        assert_eq!(["a", "b", "c"].map(|namespace| turnstile.enter("job", SUSPECT, namespace, now)), [Wait; 3]);
        assert_eq!(step_and_answer(&mut turnstile, now), ["a"]);
        turnstile.enter("job", SUSPECT, "a", now);
        assert_eq!([(); 2].map(|()| turnstile.step(now).1), [Some(now), Some(now + LONGEST_TURN)]);
        turnstile.leave("a");
        assert_eq!(step_and_answer(&mut turnstile, now), ["b"]);
        turnstile.enter("job", SUSPECT, "b", now);
        assert_eq!(step_and_answer(&mut turnstile, now + LONGEST_TURN), ["c"]);
        assert_eq!(turnstile.working().namespaces, ["b", "c"]);
    }

    #[test]
    fn a_reconcile_that_gets_its_reply_late_goes_on_once_it_is_the_latest_again() {
        let (mut turnstile, start) = turnstile();
        let now = start + LONGEST_TURN;
        for (namespace, now) in [("a", start), ("b", now)] {
            turnstile.enter("job", SUSPECT, namespace, now);
            step_and_answer(&mut turnstile, now);
            assert_eq!(turnstile.enter("job", SUSPECT, namespace, now), Counted);
        }
        turnstile.enter("job", SUSPECT, "newcomer", now);
        assert_eq!(["a", "b"].map(|namespace| turnstile.resume(namespace)), [false, true]);
        turnstile.step(now);
        assert_eq!(step_and_answer(&mut turnstile, now), ["a"]);
        assert_eq!(["a", "b"].map(|namespace| turnstile.resume(namespace)), [true, false]);
        assert_eq!(turnstile.working().namespaces, ["b", "a"]);
    }

    #[test]
    fn with_no_leader_only_the_first_waits() {
        let (mut turnstile, now) = turnstile();
        assert_eq!(["a", "b"].map(|namespace| turnstile.enter("job", SUSPECT, namespace, now)), [Wait; 2]);
        turnstile.step(now);
        assert_eq!([(); 3].map(|()| turnstile.step(now + LONGEST_WAIT).0).concat(), ["a", "b"]);
    }

    #[test]
    fn a_controller_that_has_survived_a_namespace_is_free_of_it_until_that_is_retried() {
        let (mut turnstile, now) = turnstile();
        turnstile.enter("job", SUSPECT, "shop", now);
        step_and_answer(&mut turnstile, now);
        turnstile.enter("job", SUSPECT, "shop", now);
        assert_eq!(["job", "cronjob"].map(|it| turnstile.enter(it, SUSPECT, "shop", now + TRIAL)), [Free, Counted]);
        turnstile.follow(Probation { namespaces: Namespaces::from_iter(["shop"]), ..Probation::default() });
        assert_eq!(turnstile.enter("job", SUSPECT, "shop", now + TRIAL), Counted);
    }

    #[test]
    fn a_long_list_is_named_last_and_loses_no_key_its_turn() {
        let (mut turnstile, now) = turnstile();
        turnstile.enter("job", SUSPECT, "a", now);
        turnstile.step(now);
        turnstile.barge("b");
        assert_eq!(turnstile.working().namespaces, ["a", "b"]);
        assert_eq!(step_and_answer(&mut turnstile, now), ["a", "b"]);
    }

    #[test]
    fn the_end_of_probation_wakes_all() {
        let (mut turnstile, now) = turnstile();
        assert_eq!(["a", "b"].map(|namespace| turnstile.enter("job", SUSPECT, namespace, now)), [Wait; 2]);
        turnstile.follow(Probation::default());
        assert_eq!(turnstile.step(now).0, ["a", "b"]);
        assert_eq!(turnstile.step(now), (Vec::new(), None));
    }
}
