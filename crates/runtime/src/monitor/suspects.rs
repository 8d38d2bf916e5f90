//! Runs the [`Turnstile`]: holds back the keys that must wait their turn, and wakes them.

use std::{future::poll_fn, pin::Pin, task::ready};

use futures::FutureExt;
use parking_lot::Mutex;
use shoal_seams::{HashMap, Instant};
use shoal_sharding::{
    Shard, Slot,
    handoff::{Admission, Probation, Turnstile, Working},
};
use tokio::{
    sync::{Notify, oneshot, watch},
    time::sleep_until,
};

use crate::{Text, executor};

/// A namespace is named each time that a list has brought this many more of its bytes. Less fills no worker's memory.
const FLOOD: usize = 4 << 20;

/// The namespaces that are on probation.
#[derive(Default)]
pub struct Suspects {
    state: Mutex<State>,
    changed: Notify,
    working: watch::Sender<Working>,
}

#[derive(Default)]
struct State {
    turnstile: Turnstile,
    /// Dropping a sender wakes a key.
    waiters: HashMap<Text, Vec<oneshot::Sender<()>>>,
}

/// Keeps a namespace named to the leader.
pub(crate) struct Pass<'a>(&'a Suspects, Text);

/// Counts what one list, or the start of a watch, brings of each namespace on probation.
pub(crate) struct Intake<'a> {
    suspects: &'a Suspects,
    probation: Probation,
    namespaces: HashMap<Text, (usize, Option<Pass<'a>>)>,
}

impl Suspects {
    /// Has these taken up by turns.
    pub fn set_probation(&self, probation: Probation) {
        self.state.lock().turnstile.follow(probation);
        self.changed.notify_one();
    }

    /// Follows what the leader must be told.
    pub fn working(&self) -> watch::Receiver<Working> {
        self.working.subscribe()
    }

    /// The leader has heard what had this serial.
    pub fn noted(&self, serial: u64) {
        self.state.lock().turnstile.noted(serial);
        self.changed.notify_one();
    }

    /// Asks to run a key. The error fires when it is worth asking again.
    pub(crate) fn enter(
        &self,
        controller: &'static str,
        shard: Shard,
        namespace: &Text,
    ) -> Result<Option<Pass<'_>>, oneshot::Receiver<()>> {
        let (Shard::Slot(slot), false) = (shard, namespace.is_empty()) else { return Ok(None) };
        let mut state = self.state.lock();
        match state.turnstile.enter(controller, slot, namespace, Instant::now()) {
            Admission::Free => Ok(None),
            Admission::Counted => Ok(Some(Pass(self, namespace.clone()))),
            Admission::Wait => Err(self.wait(&mut state, namespace)),
        }
    }

    fn wait(&self, state: &mut State, namespace: &Text) -> oneshot::Receiver<()> {
        let (waiter, turn) = oneshot::channel();
        state.waiters.entry(namespace.clone()).or_default().push(waiter);
        self.changed.notify_one();
        turn
    }

    pub(crate) fn intake(&self) -> Intake<'_> {
        let probation = self.state.lock().turnstile.probation().clone();
        Intake { suspects: self, probation, namespaces: HashMap::default() }
    }

    /// Runs for ever, on the controllers' thread. So no turn begins while a reconcile keeps that busy.
    pub(crate) async fn run(&self) {
        loop {
            let now = Instant::now();
            let next = {
                let State { turnstile, waiters } = &mut *self.state.lock();
                let (woken, next) = turnstile.step(now);
                woken.iter().for_each(|namespace| drop(waiters.remove(namespace.as_str())));
                self.publish(turnstile);
                next
            };
            match next {
                Some(next) if next <= now => tokio::task::yield_now().await,
                Some(next) => {
                    executor::stay_awake();
                    tokio::select! {
                        () = self.changed.notified() => {}
                        () = sleep_until(next) => {}
                    }
                }
                None => self.changed.notified().await,
            }
        }
    }

    fn publish(&self, turnstile: &Turnstile) {
        let working = turnstile.working();
        self.working.send_if_modified(|known| std::mem::replace(known, working).serial != known.serial);
    }
}

impl Intake<'_> {
    pub(crate) fn add(&mut self, namespace: &Text, bytes: usize) {
        if self.probation.is_empty() || namespace.is_empty() || !self.probation.covers(Slot::home(namespace), namespace)
        {
            return;
        }
        let (unnamed, pass) = self.namespaces.entry(namespace.clone()).or_default();
        *unnamed += bytes;
        if *unnamed >= FLOOD {
            {
                let turnstile = &mut self.suspects.state.lock().turnstile;
                turnstile.barge(namespace);
                self.suspects.publish(turnstile);
            }
            self.suspects.changed.notify_one();
            (*unnamed, *pass) = (0, Some(Pass(self.suspects, namespace.clone())));
        }
    }
}

impl Pass<'_> {
    /// Runs a reconcile. With a `pass`, it goes on only while its namespace is the one that the leader heard of last.
    /// Meanwhile, what `park` returns is held.
    pub(crate) async fn run<T, Guard>(
        pass: Option<Self>,
        park: impl Fn() -> Guard,
        mut reconcile: Pin<&mut impl Future<Output = T>>,
    ) -> T {
        let Some(Self(suspects, namespace)) = &pass else { return reconcile.await };
        let (mut turn, mut parked) = (None::<oneshot::Receiver<()>>, None);
        let poll = poll_fn(|cx| {
            loop {
                if let Some(turn) = &mut turn {
                    ready!(turn.poll_unpin(cx)).ok();
                }
                turn = {
                    let mut state = suspects.state.lock();
                    (!state.turnstile.resume(namespace)).then(|| suspects.wait(&mut state, namespace))
                };
                if turn.is_none() {
                    parked = None;
                    return reconcile.as_mut().poll(cx);
                }
                parked.get_or_insert_with(&park);
            }
        });
        poll.await
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        self.0.state.lock().turnstile.leave(&self.1);
        self.0.changed.notify_one();
    }
}

#[tokio::test(start_paused = true)]
async fn a_suspect_is_named_while_a_list_floods_the_worker_with_it() {
    let (suspects, [shop, blog]) = (Suspects::default(), ["shop", "blog"].map(Text::from));
    suspects.set_probation(Probation { slots: [Slot::home(&shop)].into_iter().collect(), ..Probation::default() });
    let (mut intake, named) = (suspects.intake(), || suspects.working().borrow().namespaces.clone());
    intake.add(&blog, FLOOD);
    intake.add(&shop, FLOOD - 1);
    assert!(named().is_empty());
    [1, FLOOD].into_iter().for_each(|bytes| intake.add(&shop, bytes));
    assert_eq!(named(), ["shop"]);
    drop(intake);
    tokio::time::timeout(std::time::Duration::from_secs(2), suspects.run()).await.ok();
    assert!(named().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_reconcile_is_parked_for_as_long_as_it_waits_for_its_turn() {
    let (suspects, parked) = (Suspects::default(), Mutex::new(()));
    suspects.set_probation(Probation { slots: [Slot(1)].into_iter().collect(), ..Probation::default() });
    ["shop", "blog"].into_iter().for_each(|namespace| suspects.state.lock().turnstile.barge(namespace));
    let reconcile = std::pin::pin!(async { parked.is_locked() });
    let mut run = std::pin::pin!(Pass::run(Some(Pass(&suspects, "shop".into())), || parked.lock(), reconcile));
    assert!((&mut run).now_or_never().is_none() && parked.is_locked());
    tokio::select! {
        ran_while_parked = run => assert!(!ran_while_parked),
        () = suspects.run() => {}
    }
}
