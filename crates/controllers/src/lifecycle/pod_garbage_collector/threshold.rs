//! Keeps the number of finished pods in the whole cluster down to a limit.
//!
//! Every pod passes through that state, so a watch of them brings one worker all of the cluster's churn. The role opens
//! it only once some have piled up.

use std::{sync::Arc, time::Duration};

use shoal_runtime::{
    Cache, Change, Context, Controller, Decode, DecodeError, Meta, Object, ObjectKey, Payload, Query, Registration,
    Resource, Result, Role, Scope, Wire,
    kinds::{Phase, Pod},
};

use super::{ACCOUNT, AT_ONCE, awaits_only_finalizers};
use crate::lifecycle::try_all;

/// The watch opens at this fraction of the limit, by default 500 pods.
const WATCHED_FROM_ONE_IN: usize = 25;

/// Stock's period. Fewer pods than that are counted this often.
const PERIOD: Duration = Duration::from_secs(20);

pub(super) fn register(limit: usize) -> Registration {
    Registration::new(move |setup| {
        let key = ObjectKey::cluster_scoped("finished-pods");
        setup.start_with(key.clone());
        let pods = setup.watch_on_demand(move |change: Change<&FinishedPod>, keys| {
            if !matches!(change, Change::Updated { .. }) {
                keys.add(key.clone());
            }
        });
        Threshold { limit, pods }
    })
}

struct Threshold {
    limit: usize,
    pods: Cache<FinishedPod>,
}

impl Controller for Threshold {
    const NAME: &'static str = "pod-garbage-collector-threshold";
    const ACCOUNT: Option<&'static str> = Some(ACCOUNT);
    const SCOPE: Scope = Scope::Role(Role::PodGarbageCollector);
    const LONGEST_RETRY: Duration = PERIOD;

    async fn reconcile(&self, _: &ObjectKey, cx: &Context) -> Result {
        // One count serves all the pods that finish at about the same time.
        if cx.defer() {
            return Ok(());
        }
        cx.wake_after(PERIOD);
        let (api, many) = (cx.api::<FinishedPod>(), self.limit.div_ceil(WATCHED_FROM_ONE_IN));
        let finished = Query { fields: FinishedPod::FIELD_SELECTOR.map(String::from), ..Query::default() };
        if self.pods.count() < many && api.count(&finished).await? < many {
            self.pods.release();
            return Ok(());
        }
        self.pods.require()?;
        let surplus = surplus(self.pods.all(), self.limit);
        let undeleted = surplus.iter().filter(|pod| !awaits_only_finalizers(&pod.meta));
        try_all(undeleted.map(|pod| api.delete(&pod.meta, AT_ONCE)).collect()).await.map(drop)
    }
}

/// The pods to delete: evicted ones first, then the oldest.
fn surplus(mut pods: Vec<Arc<FinishedPod>>, limit: usize) -> Vec<Arc<FinishedPod>> {
    let count = pods.len().saturating_sub(limit);
    if (1..pods.len()).contains(&count) {
        pods.select_nth_unstable_by(count, |a, b| a.rank().cmp(&b.rank()));
    }
    pods.truncate(count);
    pods
}

#[derive(Object, Resource)]
#[resource(kind = Pod::KIND)]
#[resource(field_selector = "status.phase!=Pending,status.phase!=Running,status.phase!=Unknown,status.phase!=")]
struct FinishedPod {
    meta: Meta,
    evicted: bool,
}

impl FinishedPod {
    fn rank(&self) -> impl Ord {
        (!self.evicted, self.meta.creation_timestamp, &self.meta.name, &self.meta.namespace)
    }
}

impl Decode for FinishedPod {
    const WIRE: Wire = Pod::WIRE;

    fn decode(payload: &Payload) -> Result<Self, DecodeError> {
        let Pod { meta, evicted, phase, .. } = Pod::decode(payload)?;
        let meta = Meta { labels: Default::default(), annotations: Default::default(), ..meta };
        Ok(Self { meta, evicted: evicted && phase == Phase::Failed })
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;

    #[test]
    fn evicted_pods_go_first_and_then_the_oldest() {
        let pods = [("new", 3, false), ("b", 1, false), ("a", 1, false), ("evicted", 9, true)].map(
            |(name, second, evicted)| {
                let creation_timestamp = Timestamp::from_second(second).ok();
                Arc::new(FinishedPod {
                    meta: Meta { name: name.into(), creation_timestamp, ..Meta::default() },
                    evicted,
                })
            },
        );
        let doomed = |limit| {
            let mut names: Vec<_> = surplus(pods.to_vec(), limit).iter().map(|pod| pod.meta.name.to_string()).collect();
            names.sort();
            names.join(" ")
        };
        assert_eq!([5, 4, 3, 2, 1].map(doomed), ["", "", "evicted", "a evicted", "a b evicted"]);
    }
}
