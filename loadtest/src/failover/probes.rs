//! One pod in each namespace that is deleted again and again, to time its replacement.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use serde::Deserialize;
use serde_json::json;
use shoal_testbed::fixtures::{self, Json};
use shoal_testbed::{BEHAVIOR_ANNOTATION, Change, Cluster, follow};
use tokio::sync::watch;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::workload::for_each;

/// Of the ReplicaSet.
const NAME: &str = "probe";
/// How often a pod is deleted in each of two groups of namespaces, and so how much of a pause may be missed.
const PERIOD: Duration = Duration::from_millis(100);
/// So that deletions are under way when the event comes.
const LEAD_IN: Duration = Duration::from_millis(300);
/// Several times the longest failover of either manager.
const PATIENCE: Duration = Duration::from_secs(120);

/// The name of the newest probe pod of each namespace.
type Newest = BTreeMap<String, watch::Sender<Option<String>>>;

pub struct Probes {
    cluster: Cluster,
    newest: Arc<Newest>,
    _watch: AbortOnDropHandle<Infallible>,
}

/// From just before one delete was sent until a watch showed the replacement.
pub struct Wait {
    pub namespace: String,
    pub time: Duration,
}

#[derive(Clone, Deserialize)]
struct Pod {
    metadata: Metadata,
}

#[derive(Clone, Deserialize)]
struct Metadata {
    namespace: String,
    name: String,
}

impl Probes {
    pub async fn start(cluster: &Cluster, namespaces: BTreeSet<String>) -> Result<Self> {
        // A pod with no node goes at once, and costs no writes but the manager's.
        let unscheduled = json!({"metadata": {"annotations": {BEHAVIOR_ANNOTATION: "unscheduled"}}});
        let set = &fixtures::replica_set(NAME, 1).with(json!({"spec": {"template": unscheduled}}));
        for_each(
            &namespaces,
            |namespace| async move { cluster.objects(namespace).create(set.clone()).await.map(drop) },
        )
        .await?;

        let newest: Arc<Newest> = Arc::new(namespaces.into_iter().map(|key| (key, watch::Sender::new(None))).collect());
        let shared = newest.clone();
        let see = move |Pod { metadata }: Pod| {
            if let Some(newest) = shared.get(&metadata.namespace).filter(|_| metadata.name.starts_with(NAME)) {
                newest.send_replace(Some(metadata.name));
            }
        };
        let task = tokio::spawn(follow(cluster.client(), "/api/v1/pods", move |change: Change<Pod>| match change {
            Change::Listed(pods) => pods.into_iter().for_each(&see),
            Change::Applied(pod) => see(pod),
            Change::Deleted(_) => {}
        }));
        let probes = Self { cluster: cluster.clone(), newest, _watch: AbortOnDropHandle::new(task) };
        for namespace in probes.namespaces() {
            probes.pod_after(namespace, None).await?;
        }
        Ok(probes)
    }

    pub fn namespaces(&self) -> impl Iterator<Item = &str> {
        self.newest.keys().map(String::as_str)
    }

    /// Waits until the manager has replaced a pod in every namespace, and so has finished starting.
    pub async fn warm_up(&self) -> Result<()> {
        for_each(self.namespaces(), |namespace| async move { self.replace(namespace).await.map(drop) }).await
    }

    /// Probes until `event` is over and every pod is back. The `suspects` get half of the probes, however few they are.
    pub async fn during(
        &self,
        suspects: impl Fn(&str) -> bool,
        event: impl Future<Output = Result<()>>,
    ) -> Result<Vec<Wait>> {
        let over = CancellationToken::new();
        let event = async {
            let _guard = over.drop_guard_ref();
            sleep(LEAD_IN).await;
            event.await
        };
        let (suspects, rest) = self.namespaces().partition(|namespace| suspects(namespace));
        let ((), mut waits, more) = tokio::try_join!(event, self.cycle(suspects, &over), self.cycle(rest, &over))?;
        waits.extend(more);
        Ok(waits)
    }

    /// Deletes one pod now, whose wait counts only from the `start`. From then, it probes until `end`.
    pub async fn from(
        &self,
        start: impl Future<Output = Result<Instant>>,
        end: impl Future<Output = Result<()>>,
    ) -> Result<Vec<Wait>> {
        let (mut rest, over) = (VecDeque::from_iter(self.namespaces()), CancellationToken::new());
        let first = rest.pop_front().context("there is no namespace")?;
        let left_over = async { self.replace(first).await.map(|_| Instant::now()) };
        let later = async {
            let start = start.await?;
            let end = async {
                let _guard = over.drop_guard_ref();
                end.await
            };
            tokio::try_join!(end, self.cycle(rest, &over)).map(|((), waits)| (start, waits))
        };
        let (replaced, (start, mut waits)) = tokio::try_join!(left_over, later)?;
        waits.push(Wait { namespace: first.to_owned(), time: replaced.saturating_duration_since(start) });
        Ok(waits)
    }

    /// A namespace that still waits is passed over, since a later delete there could only wait less.
    async fn cycle(&self, mut idle: VecDeque<&str>, over: &CancellationToken) -> Result<Vec<Wait>> {
        let (mut waiting, mut waits) = (FuturesUnordered::new(), Vec::new());
        let mut ticks = interval(PERIOD);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        while !(over.is_cancelled() && waiting.is_empty()) {
            tokio::select! {
                _ = ticks.tick() => if !over.is_cancelled() && let Some(namespace) = idle.pop_front() {
                    waiting.push(async move { (namespace, self.replace(namespace).await) });
                },
                Some((namespace, time)) = waiting.next() => {
                    waits.push(Wait { namespace: namespace.to_owned(), time: time? });
                    idle.push_back(namespace);
                }
            }
        }
        Ok(waits)
    }

    async fn replace(&self, namespace: &str) -> Result<Duration> {
        let pod = self.pod_after(namespace, None).await?;
        let start = Instant::now();
        let objects = self.cluster.objects(namespace);
        let replaced = async { self.pod_after(namespace, Some(&pod)).await.map(|_| start.elapsed()) };
        Ok(tokio::try_join!(objects.delete("pod", &pod), replaced)?.1)
    }

    async fn pod_after(&self, namespace: &str, old: Option<&str>) -> Result<String> {
        let mut newest = self.newest.get(namespace).context("the namespace has no probe")?.subscribe();
        let found = timeout(PATIENCE, newest.wait_for(|pod| pod.is_some() && pod.as_deref() != old)).await;
        let pod = found.with_context(|| format!("{namespace} got no new pod in {PATIENCE:?}"))??;
        Ok(pod.clone().unwrap_or_default())
    }
}
