//! Has the provider route each Node's pod ranges to it, and says in the Node's status whether that is done.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use ipnet::IpNet;
use serde_json::json;
use shoal_cloud::{CallError, Provider, v1};
use shoal_runtime::{
    Cache, Change, Context, Controller, Error, EventType, ObjectKey, Patch, Registration, Resource, Result, Role,
    Scope, Truth,
};
use shoal_seams::{HashMap, HashSet};

use super::cloud_node::CloudNode;
use crate::{Settings, requests::try_all, settings::FlagError, startup::wake_on_grant};

const KEY: &str = "routes";

const UNAVAILABLE: &str = "NetworkUnavailable";

const CONCURRENT_CALLS: usize = 16;

/// Each pass lists every route, so the changes of this long share one.
const BATCH_PERIOD: Duration = Duration::from_millis(500);

pub(crate) fn register(settings: &Settings) -> Result<Option<Registration>, FlagError> {
    let (cloud, ranges) = (settings.cloud.clone(), settings.nodes.cluster_cidr.to_vec());
    let provider = super::provider(&cloud)?.filter(|_| cloud.configure_cloud_routes && !ranges.is_empty());
    Ok(provider.map(|provider| {
        Registration::new(move |setup| {
            let needs = |node: &CloudNode| (node.spec.pod_cidrs.clone(), node.describe().addresses);
            let nodes = setup.watch(move |change: Change<&CloudNode>, keys| {
                if change.before().map(needs) != change.after().map(needs) {
                    keys.add_after(ObjectKey::cluster_scoped(KEY), BATCH_PERIOD);
                }
            });
            // A route can outlast the last node.
            wake_on_grant(setup, KEY);
            let period = cloud.route_reconciliation_period.max(BATCH_PERIOD);
            Routes { nodes, provider, ranges, cluster: cloud.cluster_name, period }
        })
    }))
}

struct Routes {
    nodes: Cache<CloudNode>,
    provider: Provider,
    /// The cluster's. A route outside them is somebody else's.
    ranges: Vec<IpNet>,
    cluster: String,
    period: Duration,
}

impl Controller for Routes {
    const NAME: &'static str = "node-route";
    const ACCOUNT: Option<&'static str> = Some("route-controller");
    const COMPONENT: &'static str = "route_controller";
    const SCOPE: Scope = Scope::Role(Role::Cloud);

    async fn reconcile(&self, _: &ObjectKey, cx: &Context) -> Result {
        cx.wake_after(self.period);
        cx.forgo_back_off();
        let cluster = v1::Cluster { name: self.cluster.clone() };
        let listed = self.provider.call(async |mut cloud| cloud.list_routes(cluster).await).await;
        let mut nodes = self.nodes.all();
        nodes.retain(|node| !node.spec.pod_cidrs.is_empty());
        let routes = match listed {
            Ok(listed) => listed.routes,
            Err(CallError::Unimplemented) => return Ok(()),
            // The routes may well be there, so no condition changes.
            Err(error) => {
                let waiting = nodes.iter().filter(|node| !is_reported(node, true));
                waiting.for_each(|node| complain(node, &node.spec.pod_cidrs.join(" and "), &error, cx));
                return Err(Error::failed(format!("cannot list the routes: {error}")));
            }
        };

        let Difference { surplus, missing } = Difference::of(&nodes, &routes, &self.ranges);
        let deletions: Vec<_> = surplus.into_iter().map(|route| self.delete(route, cx)).collect();
        let deleted: Vec<_> = stream::iter(deletions).buffer_unordered(CONCURRENT_CALLS).collect().await;
        let creations: Vec<_> = missing.iter().map(|(node, range)| self.create(node, range, cx)).collect();
        let created: Vec<_> = stream::iter(creations).buffered(CONCURRENT_CALLS).collect().await;

        let failed = missing.iter().zip(&created).filter(|(_, outcome)| outcome.is_err());
        let unrouted: HashSet<_> = failed.map(|((node, _), _)| &node.meta.name).collect();
        let reports = nodes.iter().map(|node| report(node, !unrouted.contains(&node.meta.name), cx));
        let reported = try_all(reports.collect()).await.map(drop);
        deleted.into_iter().chain(created).chain([reported]).collect()
    }
}

impl Routes {
    fn request(&self, destination: &str, node: v1::Node) -> v1::RouteRequest {
        v1::RouteRequest { cluster: self.cluster.clone(), destination: destination.to_owned(), node: Some(node) }
    }

    async fn create(&self, node: &CloudNode, range: &str, cx: &Context) -> Result {
        let request = self.request(range, node.describe());
        let created =
            cx.act("CreateRoute", self.provider.call(async |mut cloud| cloud.create_route(request).await)).await?;
        created.inspect_err(|error| complain(node, range, error, cx)).map(drop).map_err(Error::failed)
    }

    async fn delete(&self, route: &v1::Route, cx: &Context) -> Result {
        let request = self.request(&route.destination, v1::Node { name: route.node.clone(), ..Default::default() });
        let deleted =
            cx.act("DeleteRoute", self.provider.call(async |mut cloud| cloud.delete_route(request).await)).await?;
        deleted
            .map(drop)
            .map_err(|error| Error::failed(format!("cannot delete the route to {}: {error}", route.destination)))
    }
}

struct Difference<'a> {
    surplus: Vec<&'a v1::Route>,
    missing: Vec<(&'a CloudNode, &'a str)>,
}

impl<'a> Difference<'a> {
    fn of(nodes: &'a [Arc<CloudNode>], routes: &'a [v1::Route], ranges: &[IpNet]) -> Self {
        let parse = |range: &str| range.parse::<IpNet>().ok();
        let own = |node: &'a Arc<CloudNode>| node.spec.pod_cidrs.iter().map(move |range| (&**node, range.as_str()));
        let wanted: HashMap<_, _> =
            nodes.iter().flat_map(own).map(|it| ((it.0.meta.name.as_str(), parse(it.1)), it)).collect();
        let present: HashMap<_, _> = routes.iter().map(|it| ((it.node.as_str(), parse(&it.destination)), it)).collect();

        let is_ours = |range: Option<IpNet>| range.is_some_and(|range| ranges.iter().any(|ours| ours.contains(&range)));
        let surplus = present.iter().filter(|(key, _)| is_ours(key.1) && !wanted.contains_key(key));
        let is_current = |route: &&v1::Route, node: &CloudNode| {
            route.node_addresses.is_empty() || route.node_addresses == node.describe().addresses
        };
        let missing = wanted.iter().filter(|(key, (node, _))| !present.get(key).is_some_and(|it| is_current(it, node)));
        Self { surplus: surplus.map(|(_, route)| *route).collect(), missing: missing.map(|(_, it)| *it).collect() }
    }
}

fn complain(node: &CloudNode, range: &str, error: &CallError, cx: &Context) {
    let message = format!("Could not create route {range} for node {}: {error}", node.meta.name);
    cx.event(CloudNode::KIND, &node.meta, EventType::Warning, "FailedToCreateRoute", message);
}

/// The condition's status, reason and message.
fn verdict(is_routed: bool) -> (Truth, &'static str, &'static str) {
    match is_routed {
        true => (Truth::False, "RouteCreated", "RouteController created a route"),
        false => (Truth::True, "NoRouteCreated", "RouteController failed to create a route"),
    }
}

fn is_reported(node: &CloudNode, is_routed: bool) -> bool {
    let (status, reason, _) = verdict(is_routed);
    node.condition(UNAVAILABLE).is_some_and(|condition| condition.status == status && condition.reason == reason)
}

async fn report(node: &CloudNode, is_routed: bool, cx: &Context) -> Result {
    if is_reported(node, is_routed) {
        return Ok(());
    }
    let ((status, reason, message), now) = (verdict(is_routed), format!("{:.0}", cx.now()));
    let condition = json!({
        "type": UNAVAILABLE, "status": status, "reason": reason, "message": message,
        "lastHeartbeatTime": now, "lastTransitionTime": now,
    });
    let patch = Patch::Strategic(json!({"status": {"conditions": [condition]}}));
    cx.api::<CloudNode>().patch_status(&node.meta, patch).await.map(drop)
}

#[test]
fn only_routes_within_the_clusters_ranges_are_surplus() {
    let node = |name: &str, range: &str| {
        let status = json!({"addresses": [{"type": "InternalIP", "address": "new"}]});
        let node = json!({"metadata": {"name": name}, "spec": {"podCIDRs": [range]}, "status": status});
        Arc::new(serde_json::from_value::<CloudNode>(node).unwrap())
    };
    let route = |(node, destination, address): (&str, &str, &str)| v1::Route {
        node: node.into(),
        destination: destination.into(),
        node_addresses: vec![address.into()],
    };
    let nodes = [node("routed", "10.0.1.0/24"), node("moved", "10.0.2.0/24")];
    let routes = [
        ("routed", "10.0.1.0/24", "new"),
        ("moved", "10.0.2.0/24", "old"),
        ("gone", "10.0.3.0/24", ""),
        ("gateway", "0.0.0.0/0", ""),
        ("odd", "?", ""),
    ];
    let routes = routes.map(route);
    let Difference { surplus, missing } = Difference::of(&nodes, &routes, &["10.0.0.0/16".parse().unwrap()]);
    assert_eq!(surplus, [&routes[2]]);
    assert_eq!(missing.iter().map(|(_, range)| *range).collect::<Vec<_>>(), ["10.0.2.0/24"]);
}
