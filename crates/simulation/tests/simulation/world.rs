//! One run: the fleet starts, faults strike while a user works, and all must settle. A last move must then write nothing.

use std::{rc::Rc, sync::Arc, time::Duration};

use futures::future::join_all;
use shoal_seams::{Instant, Rng};
use tokio::time::sleep;

use crate::{
    cluster::Cluster, failover, faults::Injector, fleet::Fleet, kubelet, scenario::Scenario, stock, trace::Trace,
    user::User,
};

/// Time for the fleet to give up the manager Lease and take it back, and for back-offs of a minute.
const LONGEST_RECOVERY: Duration = Duration::from_secs(300);

const POLL: Duration = Duration::from_secs(1);

/// Longer than any cache lags or any list is held up. A fleet that has written nothing for this long has caught up.
const QUIET: Duration = Duration::from_secs(3);

pub async fn run(scenario: &Scenario) -> Result<Trace, String> {
    tracing::info!(?scenario);
    let cluster = Cluster::new(scenario);
    tokio::select! {
        biased;
        violation = cluster.violation() => Err(violation),
        result = play(scenario, &cluster) => result.map(|()| std::mem::take(&mut *cluster.trace.lock())),
    }
}

async fn play(scenario: &Scenario, cluster: &Arc<Cluster>) -> Result<(), String> {
    // Apart from the seams' own, so that a change to the product leaves these choices as they were.
    let mut rng = Rng::with_seed(!scenario.seed);
    kubelet::start(cluster);
    if let Some(event) = scenario.timed_event {
        return failover::play(event, cluster).await;
    }
    let user = User::new(cluster, rng.fork());
    user.populate(scenario.size);
    let leftover = scenario.has_leftovers.then(|| user.force_a_namespace_away().expect("nothing is in its way"));
    let fleet = Rc::new(Fleet::new(cluster, scenario));
    until(&fleet, Duration::ZERO, || fleet.check_serving()).await?;

    let faults = scenario.faults.iter().map(|&(start, fault)| {
        let mut injector = Injector { cluster, fleet: &fleet, user: &user, rng: rng.fork() };
        async move {
            sleep(start).await;
            injector.inject(fault).await;
        }
    });
    tokio::select! {
        _ = async { tokio::join!(join_all(faults), sleep(QUIET)) } => {}
        never = user.work() => match never {},
    }

    // Whoever serves its slot by now must know of the pod, to collect it.
    leftover.inspect(|owner| user.delete("secrets", owner, "propagationPolicy=Background"));

    until(&fleet, QUIET, || {
        // A restore may have brought the order back, or the plan was missing when it was to end.
        stock::end_handback(cluster);
        fleet.check_serving()?;
        cluster.checker.lock().check_convergence(scenario.label_objects)?;
        if cluster.quiet_for() < POLL { Err("the fleet still writes".into()) } else { Ok(()) }
    })
    .await?;
    cluster.settled();
    // A coordinator may have crashed since the last look, which no worker shows.
    fleet.start_all();
    fleet.terminate(&fleet.busiest_worker()).await;
    while let Err(cause) = fleet.check_serving() {
        if cluster.quiet_for() > LONGEST_RECOVERY {
            return Err(format!("the last move does not end: {cause}"));
        }
        sleep(POLL).await;
    }
    sleep(QUIET).await;
    Ok(())
}

/// Waits until `condition` has held for some `time`, and meanwhile starts any process that is not running.
async fn until(fleet: &Rc<Fleet>, time: Duration, condition: impl Fn() -> Result<(), String>) -> Result<(), String> {
    let (began, mut holds_since) = (Instant::now(), None);
    loop {
        fleet.start_all();
        sleep(POLL).await;
        match condition() {
            Ok(()) if holds_since.get_or_insert_with(Instant::now).elapsed() >= time => return Ok(()),
            Ok(()) => {}
            Err(cause) if began.elapsed() > LONGEST_RECOVERY => return Err(format!("no convergence: {cause}")),
            Err(_) => holds_since = None,
        }
    }
}
