//! Decides which request goes next, and how many are in flight.
//!
//! The limit adapts: it grows while the server answers quickly, and shrinks when it is slow or says 429. Requests thus
//! queue here, where priorities and fairness apply, and not in the server.

use std::{pin::pin, sync::Arc, time::Duration};

use parking_lot::{Mutex, MutexGuard};
use shoal_seams::HashMap;
use tokio::{
    sync::oneshot,
    time::{Instant, timeout},
};

use crate::{Text, executor, fair::FairQueue, metrics};

/// The least keeps a worker useful behind slow webhooks. The most is more than one server's share for controllers.
const LEAST_IN_FLIGHT: f64 = 8.0;
const MOST_IN_FLIGHT: f64 = 256.0;

/// A write takes an unloaded server a few milliseconds. One that takes this long has been queued. Under a
/// flood the server's queue settles at about this length, and every other client waits in it too.
const SLOW: Duration = Duration::from_millis(100);

/// A request that takes this long gives up its place. It may be waiting for one namespace's webhook, and must not
/// keep the others waiting too.
const STALLED: Duration = Duration::from_millis(500);

/// Under overload, every so-manyth admission goes to each of these priorities, so that none starves.
const NORMAL_TURN: u64 = 3;
const STATUS_TURN: u64 = 4;
const EVENT_TURN: u64 = 31;

/// So many requests of one reconcile leave together. What follows from them, such as a change of endpoints, can then be
/// one write too. Sent singly, a roll of 2,000 pods takes 13,100 writes instead of 11,300.
const BATCH: usize = 8;

/// How soon a request should leave, most urgent first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// Users are short of something until it is done: a missing pod, or a change of a Service's addresses.
    Urgent,
    /// Any other change, and live reads.
    Normal,
    /// A status, or an Event that cannot wait.
    Status,
    /// Any other Event.
    Event,
    /// Only when nothing else waits.
    Idle,
}

/// A fixed ceiling on the rate of a worker's requests, beside the adaptive limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RateLimit {
    /// Requests a second, in the long run.
    pub qps: f64,
    /// How many may leave at once after a quiet time.
    pub burst: u32,
}

pub(crate) struct Throttle(Mutex<State>);

struct State {
    limit: f64,
    /// The admissions of all origins that are not parked.
    in_flight: usize,
    holders: HashMap<Origin, Holder>,
    last_cut: Instant,
    admissions: u64,
    waiting: [FairQueue<Waiter>; 5],
    pacer: Option<Pacer>,
}

/// Tells apart the reconciles that are running.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Origin(pub(super) usize);

/// An origin that has admissions, or is parked.
#[derive(Default)]
struct Holder {
    admissions: usize,
    /// While it is parked, its waiters whose turn has come, each with the index of its line.
    passed_over: Option<Vec<(usize, Waiter)>>,
    resumed: Option<Instant>,
}

struct Waiter {
    origin: Origin,
    namespace: Text,
    turn: oneshot::Sender<Admission>,
}

/// The right to have one request in flight.
pub(super) struct Admission(Arc<Throttle>, Origin);

/// While it is held, an origin is not polled, and takes up no room.
pub(crate) struct Parked(Arc<Throttle>, Origin);

impl Throttle {
    pub(crate) fn new(rate_limit: Option<RateLimit>) -> Self {
        Self(Mutex::new(State {
            limit: 2.0 * LEAST_IN_FLIGHT,
            in_flight: 0,
            holders: HashMap::default(),
            last_cut: Instant::now(),
            admissions: 0,
            waiting: Default::default(),
            pacer: rate_limit.and_then(Pacer::new),
        }))
    }

    /// Whether the server takes writes more slowly than they come, Events and labels aside.
    pub(crate) fn is_backlogged(&self) -> bool {
        self.0.lock().waiting[..Priority::Event as usize].iter().any(|line| !line.is_empty())
    }

    pub(super) async fn admit(
        self: &Arc<Self>,
        priority: Priority,
        namespace: &Text,
        origin: Origin,
    ) -> Option<Admission> {
        let turn = {
            let mut state = self.0.lock();
            if state.has_room() {
                state.count_in(origin, 1);
                None
            } else {
                let (turn, receiver) = oneshot::channel();
                let waiter = Waiter { origin, namespace: namespace.clone(), turn };
                state.waiting[priority as usize].push(namespace.clone(), waiter);
                Some(receiver)
            }
        };
        let admission = match turn {
            Some(turn) => turn.await.ok()?,
            None => Admission(self.clone(), origin),
        };
        let departure = self.0.lock().pacer.as_mut().map(|pacer| pacer.reserve(Instant::now()));
        if let Some(departure) = departure {
            tokio::time::sleep_until(departure).await;
        }
        Some(admission)
    }

    /// Gives an origin's room to others. It keeps its admissions, which count again when it goes on, even beyond the
    /// limit: if it had to queue anew, it could be parked each time that its turn came.
    pub(super) fn park(self: &Arc<Self>, origin: Origin) -> Parked {
        let mut state = self.0.lock();
        let holder = state.holders.entry(origin).or_default();
        holder.passed_over = Some(Vec::new());
        state.in_flight -= holder.admissions;
        self.fill(state);
        Parked(self.clone(), origin)
    }

    /// Admits waiters while there is room.
    fn fill(self: &Arc<Self>, mut state: MutexGuard<State>) {
        let mut admitted = Vec::new();
        while state.has_room()
            && let Some((origin, batch)) = state.next_batch()
        {
            state.count_in(origin, batch.len());
            admitted.extend(batch);
        }
        drop(state);
        for Waiter { origin, turn, .. } in admitted {
            // If the waiter has just left, this drops its admission, which passes the turn on.
            let _ = turn.send(Admission(self.clone(), origin));
        }
    }
}

impl State {
    fn count_in(&mut self, origin: Origin, admissions: usize) {
        self.holders.entry(origin).or_default().admissions += admissions;
        self.in_flight += admissions;
    }

    fn has_room(&self) -> bool {
        (self.in_flight as f64) < self.limit.floor()
    }

    fn next_batch(&mut self) -> Option<(Origin, Vec<Waiter>)> {
        self.admissions += 1;
        let favoured =
            [(EVENT_TURN, Priority::Event), (STATUS_TURN, Priority::Status), (NORMAL_TURN, Priority::Normal)]
                .into_iter()
                .filter(|(turn, _)| self.admissions.is_multiple_of(*turn))
                .map(|(_, priority)| priority as usize);
        favoured.chain(0..self.waiting.len()).find_map(|at| {
            let line = &mut self.waiting[at];
            let first = loop {
                let waiter = std::iter::from_fn(|| line.pop()).find(|waiter| !waiter.turn.is_closed())?;
                match self.holders.get_mut(&waiter.origin).and_then(|holder| holder.passed_over.as_mut()) {
                    Some(passed_over) => passed_over.push((at, waiter)),
                    None => break waiter,
                }
            };
            let (namespace, origin) = (first.namespace.clone(), first.origin);
            let rest = std::iter::from_fn(|| line.pop_out_of_turn(&namespace, |next| next.origin == origin));
            Some((origin, std::iter::once(first).chain(rest).take(BATCH).collect()))
        })
    }
}

impl Admission {
    /// Awaits a write, and tells the throttle how the server coped.
    pub(super) async fn write<T>(self, reply: impl Future<Output = T>, is_refused_for_load: fn(&T) -> bool) -> T {
        let (sent, mut reply) = (Instant::now(), pin!(reply));
        let prompt = timeout(STALLED, &mut reply).await.ok();
        self.report(sent, prompt.as_ref().is_some_and(is_refused_for_load));
        match prompt {
            Some(reply) => reply,
            None => reply.await,
        }
    }

    /// Awaits a read. How long it takes depends on its size, and says nothing of the server.
    pub(super) async fn read<T>(self, reply: impl Future<Output = T>) -> T {
        let mut reply = pin!(reply);
        let prompt = timeout(STALLED, &mut reply).await;
        drop(self);
        match prompt {
            Ok(reply) => reply,
            Err(_) => reply.await,
        }
    }

    fn report(self, sent: Instant, refused_for_load: bool) {
        let (now, mut state) = (Instant::now(), self.0.0.lock());
        // A reply may have lain unread while its reconcile was parked.
        if !refused_for_load && state.holders.get(&self.1).is_some_and(|holder| holder.resumed > Some(sent)) {
            return;
        }
        executor::note_write(now - sent);
        if refused_for_load || now - sent > SLOW {
            // Requests that left before the last cut say nothing of its effect.
            if sent >= state.last_cut {
                state.limit *= if refused_for_load { 0.5 } else { 0.8 };
                state.last_cut = now;
            }
        } else if !state.waiting.iter().all(FairQueue::is_empty) {
            state.limit += 1.0 / state.limit;
        }
        state.limit = state.limit.clamp(LEAST_IN_FLIGHT, MOST_IN_FLIGHT);
        metrics::REQUEST_LIMIT.set(state.limit as i64);
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        let Self(throttle, origin) = self;
        let mut state = throttle.0.lock();
        let Some(holder) = state.holders.get_mut(origin) else { return };
        holder.admissions -= 1;
        if holder.passed_over.is_none() {
            if holder.admissions == 0 {
                state.holders.remove(origin);
            }
            state.in_flight -= 1;
            throttle.fill(state);
        }
    }
}

impl Drop for Parked {
    fn drop(&mut self) {
        let Self(throttle, origin) = self;
        let mut state = throttle.0.lock();
        let Some(Holder { admissions, passed_over, .. }) = state.holders.remove(origin) else { return };
        if admissions > 0 {
            state.holders.insert(*origin, Holder { admissions, passed_over: None, resumed: Some(Instant::now()) });
            state.in_flight += admissions;
        }
        for (line, waiter) in passed_over.into_iter().flatten() {
            state.waiting[line].push(waiter.namespace.clone(), waiter);
        }
        throttle.fill(state);
    }
}

/// A token bucket, kept as the time at which it will be full again.
struct Pacer {
    interval: Duration,
    capacity: Duration,
    full_at: Instant,
}

impl Pacer {
    /// As in stock, a rate that is not positive is no limit.
    fn new(RateLimit { qps, burst }: RateLimit) -> Option<Self> {
        let interval = Duration::try_from_secs_f64(1.0 / qps).ok()?.min(Duration::from_secs(3600));
        Some(Self { interval, capacity: interval.saturating_mul(burst.max(1)), full_at: Instant::now() })
    }

    fn reserve(&mut self, now: Instant) -> Instant {
        self.full_at = self.full_at.max(now) + self.interval;
        now + (self.full_at - now).saturating_sub(self.capacity)
    }
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, StreamExt, stream::FuturesUnordered};

    use super::*;

    async fn saturate(throttle: &Arc<Throttle>) -> Vec<Admission> {
        let mut admissions = Vec::new();
        while let Some(admission) = throttle.admit(Priority::Normal, &Text::default(), Origin(0)).now_or_never() {
            admissions.extend(admission);
        }
        admissions
    }

    #[tokio::test(start_paused = true)]
    async fn urgent_requests_go_first_but_starve_no_others() {
        use Priority::*;
        let (throttle, namespace) = (Arc::new(Throttle::new(None)), Text::default());
        let mut in_flight = saturate(&throttle).await;
        let mut waiting: FuturesUnordered<_> = [Idle, Event, Status, Normal, Urgent, Urgent, Urgent, Urgent, Urgent]
            .into_iter()
            .enumerate()
            .map(|(at, priority)| throttle.admit(priority, &namespace, Origin(at)).map(move |_| priority))
            .collect();
        assert!(waiting.next().now_or_never().is_none());
        in_flight.pop();
        assert_eq!(
            waiting.collect::<Vec<_>>().await,
            [Urgent, Urgent, Normal, Status, Urgent, Urgent, Urgent, Event, Idle]
        );
    }

    #[tokio::test(start_paused = true)]
    async fn an_event_gets_its_turn_in_a_flood() {
        let (throttle, namespace) = (Arc::new(Throttle::new(None)), Text::default());
        let mut in_flight = saturate(&throttle).await;
        let mut waiting: FuturesUnordered<_> = std::iter::repeat_n(Priority::Urgent, 100)
            .chain([Priority::Event])
            .enumerate()
            .map(|(at, priority)| throttle.admit(priority, &namespace, Origin(at)).map(move |_| priority))
            .collect();
        assert!(waiting.next().now_or_never().is_none());
        in_flight.pop();
        assert_eq!(waiting.collect::<Vec<_>>().await[EVENT_TURN as usize - 1], Priority::Event);
    }

    #[tokio::test(start_paused = true)]
    async fn a_batch_leaves_together_but_a_long_one_gives_way() {
        let (throttle, [loud, quiet]) = (Arc::new(Throttle::new(None)), ["loud", "quiet"].map(Text::new));
        let mut in_flight = saturate(&throttle).await;
        let requests = std::iter::repeat_n((&loud, 1), BATCH + 1).chain([(&quiet, 2)]);
        let mut waiting: FuturesUnordered<_> = requests
            .map(|(namespace, origin)| throttle.admit(Priority::Normal, namespace, Origin(origin)).map(move |_| origin))
            .collect();
        assert!(waiting.next().now_or_never().is_none() && throttle.is_backlogged());
        in_flight.pop();
        assert_eq!(waiting.collect::<Vec<_>>().await, [[1; BATCH].as_slice(), &[2, 1]].concat());
        assert!(!throttle.is_backlogged());
    }

    #[tokio::test(start_paused = true)]
    async fn requests_that_hang_give_up_their_places() {
        let (throttle, start) = (Arc::new(Throttle::new(None)), Instant::now());
        for admission in saturate(&throttle).await {
            tokio::spawn(admission.write(std::future::pending::<()>(), |()| false));
        }
        throttle.admit(Priority::Normal, &Text::default(), Origin(0)).await;
        assert_eq!(start.elapsed(), STALLED);
    }

    #[tokio::test(start_paused = true)]
    async fn a_parked_reconcile_takes_up_no_room_and_loses_no_request() {
        let (throttle, namespace) = (Arc::new(Throttle::new(None)), Text::default());
        let held = saturate(&throttle).await;
        let [mut own, mut other] = [0, 1].map(|it| throttle.admit(Priority::Normal, &namespace, Origin(it)).boxed());
        assert!((&mut own).now_or_never().is_none() && (&mut other).now_or_never().is_none());

        let parked = throttle.park(Origin(0));
        let other = other.now_or_never().expect("there is room");
        assert_eq!(throttle.0.lock().in_flight, 1);
        drop(parked);
        assert_eq!(throttle.0.lock().in_flight, held.len() + 1);
        assert!((&mut own).now_or_never().is_none());
        drop((held, other));
        assert!(own.now_or_never().is_some());
        let state = throttle.0.lock();
        assert!(state.in_flight == 0 && state.holders.is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn the_time_that_a_reconcile_is_parked_says_nothing_of_the_server() {
        let throttle = Arc::new(Throttle::new(None));
        let (in_flight, sent) = (saturate(&throttle).await, Instant::now());
        let (room, parked) = (in_flight.len(), throttle.park(Origin(0)));
        tokio::time::advance(2 * SLOW).await;
        drop(parked);
        in_flight.into_iter().for_each(|admission| admission.report(sent, false));
        assert_eq!(saturate(&throttle).await.len(), room);
    }

    #[tokio::test(start_paused = true)]
    async fn a_round_of_429s_halves_the_limit_once_and_quick_answers_raise_it() {
        let throttle = Arc::new(Throttle::new(None));
        throttle.0.lock().limit = 40.0;
        let (in_flight, sent) = (saturate(&throttle).await, Instant::now());
        tokio::time::advance(Duration::from_millis(5)).await;
        in_flight.into_iter().for_each(|admission| admission.report(sent, true));
        assert_eq!(saturate(&throttle).await.len(), 20);

        for _ in 0..25 {
            saturate(&throttle).await.remove(0).report(Instant::now(), false);
        }
        assert_eq!(saturate(&throttle).await.len(), 21);
    }

    #[tokio::test(start_paused = true)]
    async fn a_fixed_rate_allows_its_burst_and_then_paces() {
        let (throttle, start) = (Arc::new(Throttle::new(Some(RateLimit { qps: 10.0, burst: 3 }))), Instant::now());
        let mut departures = Vec::new();
        for _ in 0..5 {
            throttle.admit(Priority::Normal, &Text::default(), Origin(0)).await;
            departures.push(start.elapsed().as_millis());
        }
        assert_eq!(departures, [0, 0, 0, 100, 200]);
    }
}
