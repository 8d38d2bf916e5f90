//! Runs a kube reconcile function as one of the engine's controllers.

use std::{fmt::Display, sync::Arc, time::Duration};

use futures::{FutureExt, TryFuture, TryFutureExt, future::BoxFuture};
use kube::runtime::controller::Action;
use shoal_runtime::{Cache, Change, Context, Error, Object, ObjectKey, Reach, Registration, Result, Scope};
use tokio::{runtime::Handle, time::timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Controller, Watchable,
    client::RELAY,
    objects::{Reconciled, Whole, kind_of},
};

/// When to look again if an [`Action`] cannot be read.
const UNREADABLE_REQUEUE: Duration = Duration::from_secs(30);

/// What to do next, and the error if there was one.
type Verdict = (Action, Option<String>);
type Attempt<K> = Box<dyn Fn(Arc<K>) -> BoxFuture<'static, Verdict> + Send + Sync>;

struct Reconciler<K> {
    objects: Cache<Whole<K, Reconciled>>,
    attempt: Attempt<K>,
    limit: Duration,
    /// The operator's own. The engine has another, so that a reconcile which blocks its thread stops no handoff.
    runtime: Handle,
}

pub(crate) fn register<K: Watchable, Data: Send + Sync + 'static, F>(
    Controller { watches, concurrency, .. }: Controller<K>,
    reconcile: impl Fn(Arc<K>, Arc<Data>) -> F + Send + Sync + 'static,
    error_policy: impl Fn(Arc<K>, &F::Error, Arc<Data>) -> Action + Send + Sync + 'static,
    data: Arc<Data>,
    (runtime, limit): (Handle, Duration),
) -> Registration
where
    F: TryFuture<Ok = Action, Error: Display> + Send + 'static,
{
    let functions = Arc::new((reconcile, error_policy));
    let attempt = move |object: Arc<K>| {
        let (functions, data) = (functions.clone(), data.clone());
        async move {
            match TryFutureExt::into_future(functions.0(object.clone(), data.clone())).await {
                Ok(action) => (action, None),
                Err(error) => (functions.1(object, &error, data), Some(error.to_string())),
            }
        }
        .boxed()
    };
    let registration = Registration::named(K::kind(&()).to_lowercase().leak(), move |setup| {
        watches.into_iter().for_each(|watch| watch(setup));
        let objects = setup.watch_kind(kind_of::<K>(), Reach::Share, |change: Change<&Whole<K, Reconciled>>, keys| {
            keys.add(change.latest().meta().key());
        });
        Reconciler { objects, attempt: Box::new(attempt), limit, runtime }
    });
    registration.with_concurrency(concurrency)
}

impl<K: Watchable> shoal_runtime::Controller for Reconciler<K> {
    const NAME: &'static str = "operator";
    const ACCOUNT: Option<&'static str> = None;
    const SCOPE: Scope = Scope::Home;
    /// Enough that a few reconciles which hang hold up no other.
    const CONCURRENCY: usize = 128;

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let Some(cached) = self.objects.get(key) else { return Ok(()) };
        let relay = Arc::new(cx.relay());
        let attempt = RELAY.scope((relay.clone(), Handle::current()), (self.attempt)(cached.object.clone()));
        let mut task = AbortOnDropHandle::new(self.runtime.spawn(tracing::Instrument::in_current_span(attempt)));
        let Ok(ended) = cx.while_served(timeout(self.limit, &mut task)).await? else {
            // One that blocks its thread does not notice, and must not get a twin. If that lasts, it is a stall.
            task.abort();
            task.await.ok();
            return Err(Error::failed(format!("the reconcile was dropped after {:?}", self.limit)));
        };
        let (action, error) = ended.map_err(|error| Error::failed(format!("the reconcile ended early: {error}")))?;
        if relay.has_held_back() {
            return Err(Error::stale("a write was held back"));
        }
        cx.forgo_back_off();
        requeue_after(&action).into_iter().for_each(|delay| cx.wake_after(delay));
        error.map_or(Ok(()), |error| Err(Error::failed(error)))
    }
}

/// An [`Action`] keeps its delay private, and shows it only when printed. What is read from that is checked.
fn requeue_after(action: &Action) -> Option<Duration> {
    if *action == Action::await_change() {
        return None;
    }
    let printed = format!("{action:?}");
    let delay = printed.split(['(', ')']).nth(1).and_then(|text| text.parse::<jiff::SignedDuration>().ok());
    let delay = delay.map(|delay| delay.unsigned_abs()).filter(|delay| Action::requeue(*delay) == *action);
    Some(delay.unwrap_or(UNREADABLE_REQUEUE))
}

#[test]
fn an_action_gives_its_delay() {
    assert_eq!(requeue_after(&Action::await_change()), None);
    for nanoseconds in [0, 7, 1_500, 2_000_001, 1_000_000_001, 86_400_000_000_000] {
        let delay = Duration::from_nanos(nanoseconds);
        assert_eq!(requeue_after(&Action::requeue(delay)), Some(delay));
    }
}
