//! Gives each Node a range of pod addresses from each pool. The Nodes themselves are the record of what is taken.
//!
//! A write with no answer may still land, even after the role has moved. So Nodes are served one at a time, oldest
//! first, and none while an earlier one is in doubt. A Node's ranges cannot change: once it has any, no late write can
//! land on it, and only then can what was meant for it go to another.

mod metrics;
mod pool;

use std::{sync::Arc, time::Duration};

use metrics::Occupancy;
use pool::Pool;
use serde_json::json;
use shoal_runtime::{
    Cache, Change, Context, Controller, ObjectKey, Patch, Registration, Result, Role, Scope, Tenure, Uid, kinds::Node,
};
use shoal_seams::{HashMap, Instant};

use super::{ACCOUNT, all_nodes, announce_status};
use crate::{Settings, network::ip::parse_range, settings::FlagError};

/// A Node runs no pod without a range, so a failure must not back off for long.
const MAX_WAIT: Duration = Duration::from_secs(10);

/// The API server gives up on a request after this long.
const MAX_DOUBT: Duration = Duration::from_secs(60);

/// How often a Node that finds no range is told so. Events expire after an hour.
const REMINDER: Duration = Duration::from_secs(600);

pub(crate) fn register(settings: &Settings) -> Result<Option<Registration>, FlagError> {
    if !settings.nodes.allocate_node_cidrs {
        return Ok(None);
    }
    let pools = pool::pools(&settings.nodes)?;
    Ok(Some(Registration::new(|setup| NodeIpam {
        occupancy: Occupancy::publish(pools.clone()),
        pools,
        nodes: setup.watch(|change: Change<&Node>, keys| {
            let is_routine = matches!(change, Change::Updated { old, new } if old.pod_cidrs == new.pod_cidrs);
            keys.add_all((!is_routine || needs_ranges(change.latest())).then(all_nodes));
        }),
        progress: Tenure::default(),
    })))
}

fn needs_ranges(node: &Node) -> bool {
    node.pod_cidrs.is_empty() && !node.meta.is_terminating()
}

struct NodeIpam {
    pools: Vec<Pool>,
    nodes: Cache<Node>,
    progress: Tenure<Progress>,
    occupancy: Arc<Occupancy>,
}

#[derive(Default)]
struct Progress {
    /// Where to go on in each pool. Going round lets the routes to a freed range expire before it is given again.
    cursors: [u128; 2],
    /// The Node of the last write. It stays first in line, even if one of the same age turns up.
    current: Uid,
    /// The Node of the last write that had no answer, and when that was.
    doubt: Option<(Uid, Instant)>,
    /// When each waiting Node was last told that the pools are empty.
    told: HashMap<Uid, Instant>,
}

impl Progress {
    /// Whether an earlier write may yet land on the current Node, so that a later one's refusal frees nothing.
    fn is_in_doubt(&self) -> bool {
        self.doubt.as_ref().is_some_and(|(node, since)| *node == self.current && since.elapsed() < MAX_DOUBT)
    }
}

impl Controller for NodeIpam {
    const NAME: &'static str = "node-ipam";
    const ACCOUNT: Option<&'static str> = ACCOUNT;
    const COMPONENT: &'static str = "cidrAllocator";
    const SCOPE: Scope = Scope::Role(Role::NodeIpam);

    async fn reconcile(&self, _: &ObjectKey, cx: &Context) -> Result {
        let mut progress = self.progress.enter(cx).await;
        let mut nodes = self.nodes.all();
        let mut taken: Vec<_> =
            nodes.iter().flat_map(|node| &node.pod_cidrs).filter_map(|it| parse_range(it)).collect();
        self.occupancy.update(cx, &taken);
        nodes.retain(|node| needs_ranges(node));
        nodes.sort_by_cached_key(|node| {
            (node.meta.uid != progress.current, node.meta.creation_timestamp, node.meta.name.clone())
        });
        if !nodes.is_empty() {
            cx.wake_after(MAX_WAIT);
        }

        let mut free: Vec<_> = self.pools.iter().zip(progress.cursors).map(|(it, at)| it.free(&taken, at)).collect();
        let (mut offer, mut outcome) = (None::<Vec<u128>>, Ok(()));
        progress.told.retain(|_, told| told.elapsed() < REMINDER);
        for node in nodes {
            offer = offer.or_else(|| free.iter_mut().map(Iterator::next).collect());
            let Some(blocks) = &offer else {
                progress.told.entry(node.meta.uid.clone()).or_insert_with(|| {
                    tracing::warn!(node = %node.meta.name, "--cluster-cidr has no range left");
                    announce_status(cx, &node, "CIDRNotAvailable");
                    Instant::now()
                });
                continue;
            };
            progress.current = node.meta.uid.clone();
            match self.assign(node, blocks, cx).await {
                Ok(()) => {
                    for ((pool, cursor), &block) in self.pools.iter().zip(&mut progress.cursors).zip(blocks) {
                        metrics::searched(pool, *cursor, block);
                        taken.push(pool.block(block));
                        *cursor = block + 1;
                    }
                    offer = None;
                }
                Err(error) if error.is_refusal() && !progress.is_in_doubt() => outcome = Err(error),
                Err(error) => {
                    if error.is_in_doubt() {
                        progress.doubt = Some((progress.current.clone(), Instant::now()));
                    }
                    return Err(error);
                }
            }
        }
        // A Node may be gone before the next reconcile.
        self.occupancy.update(cx, &taken);
        outcome
    }
}

impl NodeIpam {
    async fn assign(&self, node: Arc<Node>, blocks: &[u128], cx: &Context) -> Result {
        let ranges: Vec<_> = self.pools.iter().zip(blocks).map(|(pool, &at)| pool.block(at).to_string()).collect();
        let patch = Patch::Merge(json!({"spec": {"podCIDR": ranges.first(), "podCIDRs": ranges}}));
        // A new Node is tainted and labelled while it waits for its turn.
        let latest = self.nodes.get(&node.meta.key()).filter(|it| it.meta.uid == node.meta.uid && needs_ranges(it));
        let assigned = cx.api::<Node>().patch(&latest.as_ref().unwrap_or(&node).meta, patch).await;
        if assigned.as_ref().is_err_and(|error| error.is_failure()) {
            announce_status(cx, &node, "CIDRAssignmentFailed");
        }
        assigned.map(drop)
    }
}

#[tokio::test(start_paused = true)]
async fn doubt_is_about_one_node_and_ends() {
    let doubting = |current: &str| Progress {
        current: current.into(),
        doubt: Some(("a".into(), Instant::now())),
        ..Progress::default()
    };
    let progress = doubting("a");
    assert!(progress.is_in_doubt() && !doubting("b").is_in_doubt());
    tokio::time::advance(MAX_DOUBT).await;
    assert!(!progress.is_in_doubt());
}
