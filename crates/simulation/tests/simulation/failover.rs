//! How long a deleted pod waits for its replacement while one worker fails, on the paused clock.
//!
//! Work costs no time here, and every message takes a few milliseconds. So this is what the protocol's timers and round
//! trips allow, on a machine with cores to spare.

use std::{cell::Cell, ops::Range, rc::Rc, sync::Arc, time::Duration};

use futures::future::join_all;
use http::Method;
use serde_json::Value;
use shoal_api::v1::WorkerName;
use shoal_apiserver::Object;
use shoal_coordinator::Fencing;
use shoal_seams::{Instant, Rng};
use tokio::{sync::watch, time::sleep};

use crate::{
    cluster::Cluster,
    fleet::Fleet,
    manifests,
    network::{
        Impairment::Stall,
        Route::{Controllers, Grpc, Membership},
    },
    objects::{collection, path, slot, stored_plan},
    runner,
    scenario::{Scenario, millis},
};

const NAMESPACES: usize = 24;

const POLL: Duration = Duration::from_millis(100);

/// In milliseconds. A pod that is deleted in its first second is replaced only after a back-off.
const LIFE: Range<u64> = 1000..1500;

/// Longer than any failover.
const LONGEST: Duration = Duration::from_secs(30);

/// What befalls one worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Stopped,
    Added,
    Drained,
    Killed,
    Frozen,
    CutOffFromApi,
    /// It falls silent along with the leading coordinator.
    HostDied,
}

impl Event {
    fn is_planned(self) -> bool {
        matches!(self, Self::Stopped | Self::Added | Self::Drained)
    }
}

/// The longest that a pod has waited.
#[derive(Clone, Copy, Debug, Default)]
pub struct Waits {
    /// Of the workloads that changed their owner.
    moved: Duration,
    others: Duration,
}

#[test]
#[ignore = "it takes a run for each event, in each mode"]
fn a_failover_takes_no_longer_than_its_timers_and_holds_up_no_other_namespace() {
    let seeds = runner::chosen_seeds().unwrap_or_else(|| vec![0]);
    let promised_ms = [
        (Event::Stopped, 300),
        (Event::Added, 300),
        (Event::Drained, 300),
        (Event::Killed, 2000),
        (Event::Frozen, 5000),
        (Event::CutOffFromApi, 5000),
        (Event::HostDied, 7000),
    ];
    let mut misses = Vec::new();
    for ((event, moved_ms), by_object) in promised_ms.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let scenarios = seeds.iter().map(|&seed| scenario(seed, event, by_object));
        let runs = runner::run_all(&Vec::from_iter(scenarios), |trace| trace.waits);
        let longest = |of: fn(&Waits) -> Duration| runs.iter().map(of).max().unwrap_or_default().as_millis();
        let (moved, others) = (longest(|waits| waits.moved), longest(|waits| waits.others));
        let figures = format!("{event:?}, by object {by_object}: {moved} ms, and {others} ms for other workloads");
        println!("{figures}");
        if !(1..=moved_ms).contains(&moved) || !(1..=150).contains(&others) {
            misses.push(figures);
        }
    }
    assert!(misses.is_empty(), "{misses:#?}");
}

fn scenario(seed: u64, event: Event, shard_by_object: bool) -> Scenario {
    Scenario {
        coordinators: 2,
        workers: 4,
        fencing: Fencing::Admission { margin: Duration::from_millis(1250) },
        shard_by_object,
        split_above: None,
        label_objects: true,
        slow_lists: false,
        slow_writes: false,
        cache_lag: Duration::ZERO,
        faults: Vec::new(),
        timed_event: Some(event),
        ..Scenario::from_seed(seed)
    }
}

/// The event comes within two seconds of the fleet's first pods.
pub async fn play(event: Event, cluster: &Arc<Cluster>) -> Result<(), String> {
    let (rng, fleet) = (&mut Rng::with_seed(!cluster.scenario.seed), Rc::new(Fleet::new(cluster, &cluster.scenario)));
    let probes = Vec::from_iter((0..NAMESPACES).map(|index| Probe::new(cluster, &format!("probe-{index}"))));
    fleet.start_all();
    until(|| fleet.check_serving()).await?;
    join_all(probes.iter().map(|probe| probe.pod_after(None))).await;
    sleep(millis(rng, LIFE) + millis(rng, 0..500)).await;

    let owners = || Vec::from_iter(probes.iter().map(|probe| probe.owner(cluster)));
    let victim = &probes[0].owner(cluster).ok_or("a probe has no owner")?;
    if event == Event::Added {
        // A worker that comes back mostly gets the shards that it had.
        fleet.terminate(victim).await;
        until(|| fleet.check_serving()).await?;
    }
    let (before, is_over) = (owners(), &Cell::new(false));
    let has_moved = || match owners() {
        now if now != before && now.iter().all(Option::is_some) => Ok(()),
        now => Err(format!("the probes' owners are {now:?}")),
    };
    let failover = async {
        tokio::select! {
            () = cause(event, cluster, &fleet, victim) => {}
            moved = until(has_moved) => moved?,
        }
        sleep(Duration::from_secs(1)).await;
        is_over.set(true);
        Ok::<_, String>(())
    };
    let probing = async {
        // A planned move is over so soon that the first deletions must aim for it.
        while event.is_planned() && stored_plan(&cluster.server).is_none_or(|plan| plan.moving().is_empty()) {
            sleep(Duration::from_millis(1)).await;
        }
        Ok(join_all(probes.iter().map(|probe| probe.longest_wait(cluster, rng.fork(), is_over))).await)
    };
    let ((), waits) = tokio::try_join!(failover, probing)?;

    let longest = &mut cluster.trace.lock().waits;
    for ((wait, before), after) in waits.into_iter().zip(&before).zip(owners()) {
        let longest = if *before == after { &mut longest.others } else { &mut longest.moved };
        *longest = wait.max(*longest);
    }
    Ok(())
}

/// Never returns. What is impaired stays so when this is dropped.
async fn cause(event: Event, cluster: &Cluster, fleet: &Rc<Fleet>, victim: &str) {
    let (network, silence) = (&cluster.network, &[Controllers, Membership, Grpc].map(Stall));
    match event {
        Event::Stopped => fleet.terminate(victim).await,
        Event::Added => fleet.start(victim),
        Event::Drained => fleet.administer(async |mut it| it.drain(WorkerName { name: victim.into() }).await).await,
        Event::Killed => fleet.kill(victim),
        Event::Frozen => network.impair(Some(victim), silence, LONGEST).await,
        Event::CutOffFromApi => network.impair(Some(victim), &silence[..2], LONGEST).await,
        Event::HostDied => {
            let hosts = [victim.to_owned(), fleet.leader().expect("a fleet that serves has a leader")];
            join_all(hosts.iter().map(|host| network.impair(Some(host), silence, LONGEST))).await;
        }
    }
    std::future::pending().await
}

async fn until(condition: impl Fn() -> Result<(), String>) -> Result<(), String> {
    let give_up = Instant::now() + LONGEST;
    while condition().is_err() && Instant::now() < give_up {
        sleep(POLL).await;
    }
    condition()
}

/// A Deployment of one pod, in a namespace of its own.
struct Probe {
    deployment: Arc<Object>,
    newest_pod: watch::Receiver<Option<Arc<Object>>>,
}

impl Probe {
    fn new(cluster: &Arc<Cluster>, namespace: &str) -> Self {
        let ((created, newest_pod), own) = (watch::channel(None), namespace.to_owned());
        cluster.observe(move |_, commit| {
            if let ("pods", None, Some(pod)) = (commit.resource, &commit.before, &commit.after)
                && pod.namespace() == own
            {
                created.send_replace(Some(pod.clone()));
            }
        });
        cluster.write(Method::POST, "/api/v1/namespaces", manifests::object("v1", "Namespace", namespace));
        let deployment =
            cluster.write(Method::POST, &collection("deployments", namespace), manifests::deployment("probe", 1));
        Self { deployment: deployment.expect("nothing is in its way"), newest_pod }
    }

    fn owner(&self, cluster: &Cluster) -> Option<String> {
        let plan = stored_plan(&cluster.server)?;
        let epoch = plan.placement(slot(&self.deployment, plan.layout()).into()).owner()?;
        Some(plan.members().get(&epoch)?.name.clone())
    }

    async fn pod_after(&self, old: Option<&str>) -> Arc<Object> {
        let mut newest = self.newest_pod.clone();
        let pod = newest.wait_for(|pod| pod.as_ref().is_some_and(|pod| Some(pod.uid()) != old)).await;
        pod.ok().and_then(|pod| pod.clone()).expect("the cluster outlives its probes")
    }

    /// Deletes the pod again and again, and first as the event comes.
    async fn longest_wait(&self, cluster: &Cluster, mut rng: Rng, is_over: &Cell<bool>) -> Duration {
        let mut longest = Duration::ZERO;
        sleep(millis(&mut rng, 0..30)).await;
        while !is_over.get() {
            let (pod, deleted) = (self.pod_after(None).await, Instant::now());
            cluster.write(Method::DELETE, &format!("{}?gracePeriodSeconds=0", path("pods", &pod)), Value::Null);
            self.pod_after(Some(pod.uid())).await;
            longest = longest.max(deleted.elapsed());
            sleep(millis(&mut rng, LIFE)).await;
        }
        longest
    }
}
