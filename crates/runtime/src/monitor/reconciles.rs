//! Finds the reconciles that have stalled.
//!
//! Time is counted in checks, so a process that was frozen as a whole finds none when it wakes.
//!
//! Each reconcile is judged by its own waits. One that waits for another's lock must say so, with
//! [`Context::while_served`](crate::Context::while_served). If the holder is stuck, that one is found, and alone is named.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::poll_fn,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use shoal_client::Waits;
use shoal_sharding::{Shard, handoff::Stall};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use crate::Text;

/// Enough to tell one bad namespace from a bad worker. Each stall goes out with every heartbeat.
const MOST_STALLS: usize = 16;

/// The reconciles that are under way.
#[derive(Default)]
pub struct Reconciles {
    running: Mutex<BTreeMap<u64, Reconcile>>,
    started: AtomicU64,
    /// The one that has the thread now, or zero.
    polled: AtomicU64,
}

struct Reconcile {
    controller: &'static str,
    shard: Shard,
    namespace: Text,
    grant_ended: CancellationToken,
    waits: Arc<Waits>,
    /// How many waits it had begun at the last check, and for how many checks it has stood still.
    seen: usize,
    idle_checks: u32,
    /// Is dropped once it has stalled.
    healthy: Option<oneshot::Sender<()>>,
}

impl Reconcile {
    fn stall(&self, blocks_thread: bool) -> Stall {
        let namespace = if matches!(self.shard, Shard::Slot(_)) { self.namespace.to_string() } else { String::new() };
        Stall { controller: self.controller.into(), shard: Some(self.shard), namespace, blocks_thread }
    }
}

impl Reconciles {
    /// Runs a reconcile. One that has stalled is dropped when its grant ends, which frees its key and any lock.
    pub(crate) async fn watch<T>(
        &self,
        (controller, shard, namespace): (&'static str, Shard, Text),
        grant_ended: &CancellationToken,
        reconcile: Pin<&mut impl Future<Output = T>>,
    ) -> Option<T> {
        let (id, waits) = (self.started.fetch_add(1, Relaxed) + 1, Arc::<Waits>::default());
        let (healthy, stalled) = oneshot::channel();
        let entry = Reconcile {
            controller,
            shard,
            namespace,
            grant_ended: grant_ended.clone(),
            waits: waits.clone(),
            seen: 0,
            idle_checks: 0,
            healthy: Some(healthy),
        };
        self.running.lock().insert(id, entry);
        let _entry = Entry(self, id);
        let mut reconcile = std::pin::pin!(waits.count(reconcile));
        let poll = poll_fn(|cx| {
            self.polled.store(id, Relaxed);
            let poll = reconcile.as_mut().poll(cx);
            self.polled.store(0, Relaxed);
            poll
        });
        let abandoned = async {
            stalled.await.ok();
            grant_ended.cancelled().await;
        };
        tokio::select! {
            biased;
            result = poll => Some(result),
            () = abandoned => None,
        }
    }

    /// Call it at even intervals while the thread runs. A reconcile has stalled once it has stood still for `limit`.
    pub fn check(&self, limit: u32) {
        for reconcile in self.running.lock().values_mut() {
            let begun = reconcile.waits.begun();
            if std::mem::replace(&mut reconcile.seen, begun) != begun || reconcile.waits.is_waiting() {
                reconcile.idle_checks = 0;
            } else {
                reconcile.idle_checks = reconcile.idle_checks.saturating_add(1);
            }
            reconcile.healthy.take_if(|_| reconcile.idle_checks > limit);
        }
    }

    /// One for each controller and namespace in which a reconcile has stalled.
    pub fn stalls(&self) -> Vec<Stall> {
        let (running, mut seen) = (self.running.lock(), BTreeSet::new());
        let stalled = running.values().filter(|it| it.healthy.is_none() && it.idle_checks > 0);
        let stalled =
            stalled.filter(|it| !it.grant_ended.is_cancelled() && seen.insert((it.controller, &it.namespace)));
        stalled.take(MOST_STALLS).map(|reconcile| reconcile.stall(false)).collect()
    }

    /// What to report of a thread that is stuck.
    pub fn blocking(&self) -> Stall {
        let stall = self.running.lock().get(&self.polled.load(Relaxed)).map(|reconcile| reconcile.stall(true));
        stall.unwrap_or(Stall { blocks_thread: true, ..Stall::default() })
    }
}

struct Entry<'a>(&'a Reconciles, u64);

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        self.0.running.lock().remove(&self.1);
    }
}

#[cfg(test)]
mod tests {
    use std::{future::pending, pin::pin};

    use futures::{FutureExt, future::BoxFuture};
    use shoal_client::ExternalWait;
    use shoal_sharding::Slot;

    use super::*;

    /// A reconcile that never ends, and has been polled once.
    fn start<'a>(
        all: &'a Reconciles,
        controller: &'static str,
        grant: &'a CancellationToken,
        waits: bool,
    ) -> BoxFuture<'a, Option<()>> {
        let reconcile = async move {
            let _wait = waits.then(ExternalWait::begin);
            pending().await
        };
        let mut watched =
            async move { all.watch((controller, Slot(1).into(), "shop".into()), grant, pin!(reconcile)).await }.boxed();
        assert_eq!((&mut watched).now_or_never(), None);
        watched
    }

    fn stalled_after(all: &Reconciles, checks: usize) -> Vec<String> {
        (0..checks).for_each(|_| all.check(3));
        all.stalls().into_iter().map(|stall| stall.controller).collect()
    }

    #[test]
    fn a_wait_for_the_server_is_no_stall_and_hides_none() {
        let (all, grant) = Default::default();
        let _running =
            [("job", true), ("job", false), ("cronjob", true)].map(|(name, waits)| start(&all, name, &grant, waits));
        assert_eq!(stalled_after(&all, 3), [""; 0]);
        assert_eq!(stalled_after(&all, 1), ["job"]);
        assert_eq!(stalled_after(&all, 100), ["job"]);
    }

    #[test]
    fn only_a_stalled_reconcile_is_dropped_with_its_grant() {
        let (all, grant): (_, CancellationToken) = Default::default();
        let [mut slow, mut stuck] =
            [("job", true), ("cronjob", false)].map(|(name, waits)| start(&all, name, &grant, waits));
        stalled_after(&all, 4);
        assert_eq!((&mut stuck).now_or_never(), None);
        grant.cancel();
        assert_eq!(all.stalls(), []);
        assert_eq!([(&mut slow).now_or_never(), stuck.now_or_never()], [None, Some(None)]);
    }

    #[test]
    fn the_reconcile_that_has_the_thread_is_named() {
        let (all, grant): (Reconciles, _) = Default::default();
        let inside = pin!(async { all.blocking() });
        let stall = all.watch(("job", Slot(1).into(), "shop".into()), &grant, inside).now_or_never().flatten().unwrap();
        assert_eq!([stall.controller, stall.namespace, all.blocking().controller], ["job", "shop", ""]);
    }
}
