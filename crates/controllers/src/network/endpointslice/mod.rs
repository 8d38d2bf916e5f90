//! Keeps the EndpointSlices of each Service that has a selector. The garbage collector deletes them with it.

mod hints;
mod metrics;
mod zones;

use std::sync::Arc;

use parking_lot::Mutex;
use shoal_runtime::{
    Cache, Change, Context, Controller, EventType, Keys, ObjectKey, OwnerReference, Registration, Resource, Result,
    Scope, Text,
    kinds::{
        Node, Pod,
        endpoint_slice::{Conditions, Endpoint, EndpointSlice, Manager},
        endpoints::Address,
        service::Service,
    },
};
use shoal_seams::{HashMap, HashSet};

use self::{hints::HintsEvent, zones::Capacity};
use super::{
    Urgency,
    backends::{
        Backends, {self},
    },
    slices::{Fallback, Groups, Packing, ServiceStats, Slices, Writes},
    slot_labels,
};
use crate::Settings;

struct EndpointSliceController {
    services: Cache<Service>,
    pods: Cache<Pod>,
    nodes: Cache<Node>,
    slices: Slices,
    slice_size: usize,
    /// The Services that have just asked for topology-aware hints, or stopped asking. Only Events depend on it.
    toggled: Arc<Mutex<HashSet<ObjectKey>>>,
}

pub(crate) fn register(settings: &Settings) -> Registration {
    let slice_size = settings.network.max_endpoints_per_slice;
    let batch_period = settings.network.endpointslice_updates_batch_period;
    Registration::new(move |setup| {
        let toggled: Arc<Mutex<HashSet<ObjectKey>>> = Arc::default();
        let services = setup.watch_with(&toggled, |toggled, change: Change<&Service>, keys| {
            let key = change.latest().meta.key();
            match change {
                Change::Deleted(_) | Change::Vanished(_) => drop(toggled.lock().remove(&key)),
                Change::Updated { old, new } if old.wants_topology_hints() != new.wants_topology_hints() => {
                    toggled.lock().insert(key.clone());
                    keys.add(key);
                }
                _ => keys.add_all(backends::service_matters(change).then_some(key)),
            }
        });
        let pods = backends::watch_pods(setup, batch_period);
        let nodes = setup.watch({
            let (services, pods) = (services.clone(), pods.clone());
            move |change, keys| on_node_change(change, &services, &pods, keys)
        });
        let slices = Slices::watch(setup, Manager::Selector, batch_period);
        EndpointSliceController { services, pods, nodes, slices, slice_size, toggled }
    })
    .and(slot_labels::register::<EndpointSlice>())
    .and(slot_labels::register::<Service>())
}

fn on_node_change(change: Change<&Node>, services: &Cache<Service>, pods: &Cache<Pod>, keys: &Keys) {
    if matches!(change, Change::Existing(_)) {
        return;
    }
    let (before, after) = (change.before(), change.after());
    if before.map(zones::zone_of) != after.map(zones::zone_of) {
        let pods = pods.indexed(Pod::on_node(&change.latest().meta.name));
        keys.add_all(pods.iter().flat_map(|pod| backends::services_of(services, pod)));
    }
    if before.and_then(zones::contribution) != after.and_then(zones::contribution) {
        keys.add_all(services.indexed(Service::topology_aware()).iter().map(|service| service.meta.key()));
    }
}

impl Controller for EndpointSliceController {
    const NAME: &'static str = "endpointslice";
    const ACCOUNT: Option<&'static str> = Some("endpointslice-controller");
    const COMPONENT: &'static str = "endpoint-slice-controller";
    const SCOPE: Scope = Scope::Home;

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let result = self.publish(key, cx).await;
        metrics::reconciled(&result);
        result
    }
}

impl EndpointSliceController {
    async fn publish(&self, key: &ObjectKey, cx: &Context) -> Result {
        let toggled = self.toggled.lock().remove(key);
        let Some(backends) = self.services.get(key).and_then(|service| Backends::of(service, &self.pods)) else {
            self.slices.stats.forget(key);
            return Ok(());
        };
        let service = &backends.service;
        let existing = self.slices.of(key);
        let capacity = service.wants_topology_hints().then(|| Capacity::of(&self.nodes.all()));
        let node = |name: &Text| self.nodes.get(&ObjectKey::cluster_scoped(name.clone()));
        let Plan { mut writes, hints_events, stranded } =
            Plan::new(&backends, &existing, self.slice_size, node, capacity.as_ref(), toggled);
        let service_stats = ServiceStats { size: writes.size, distribution: metrics::distribution(service) };
        self.slices.stats.keep(cx, &service.meta, service_stats);

        let warn = |cause: &dyn std::fmt::Display| {
            let message = format!("Error updating Endpoint Slices for Service {key}: {cause}");
            cx.event(Service::KIND, &service.meta, EventType::Warning, "FailedToUpdateEndpointSlices", message);
        };
        if !writes.is_empty() {
            // A pod that is ready but unpublished is of no use to a proxy yet.
            let is_up = existing.iter().any(|slice| slice.has_a_ready_endpoint());
            let is_spared = is_up && backends.need_no_fallback();
            let withdraws = writes.withdraw(if is_spared { Fallback::RuledOut } else { Fallback::Possible });
            let more_to_come = backends.are_starting(existing.is_empty()) || (is_spared && backends.are_draining());
            let urgency = Urgency::of(withdraws, more_to_come && !toggled)
                .ending_an_outage(!is_up && backends.have_a_ready_pod());
            if urgency.defers(cx) {
                return Ok(());
            }
            date(&mut writes, &backends, &existing);
            let written = self.slices.write(key, &existing, &writes, cx).await;
            written.inspect_err(|error| {
                if error.is_failure() {
                    warn(error);
                }
            })?;
        }
        self.slices.metrics.count_sync(writes.churn);
        metrics::changed(service, writes.len());
        // Saying these again while nothing changes would be the only writes of a settled cluster.
        if toggled || !writes.is_empty() {
            for hints_event in hints_events {
                cx.event(Service::KIND, &service.meta, hints_event.event_type, hints_event.reason, hints_event.message);
            }
        }
        // Unlike stock we need no retry, as the Node's arrival queues the Service.
        if let Some(Pod { meta, node_name, .. }) = stranded {
            warn(&format!("skipping Pod {} for Service {key}: Node {node_name} Not Found", meta.name));
        }
        Ok(())
    }
}

struct Plan<'a> {
    writes: Writes,
    hints_events: Vec<HintsEvent>,
    /// One of the pods that are left out because their Node does not exist.
    stranded: Option<&'a Pod>,
}

impl<'a> Plan<'a> {
    /// `capacity` is given for a Service that wants topology-aware hints.
    fn new(
        backends: &'a Backends,
        existing: &[Arc<EndpointSlice>],
        slice_size: usize,
        node: impl Fn(&Text) -> Option<Arc<Node>>,
        capacity: Option<&Capacity>,
        toggled: bool,
    ) -> Self {
        let service = &backends.service;
        let (groups, stranded) = wanted_endpoints(backends, node);
        let (owned, foreign): (Vec<_>, Vec<_>) = existing
            .iter()
            .cloned()
            .partition(|slice| slice.meta.owner_references.iter().any(|owner| owner.uid == service.meta.uid));

        let mut packing = Packing::new(groups, owned, slice_size);
        let mut hints_events = Vec::new();
        for &family in backends.families() {
            packing.add_placeholder(family);
            let drafts = packing.drafts.iter_mut().filter(|draft| draft.address_type == family).collect();
            hints_events.extend(hints::assign(service, family, drafts, capacity, toggled));
        }
        // These are left from an earlier Service of this name, unless this one is just now orphaning its own.
        if !service.meta.is_terminating() {
            packing.surplus.extend(foreign);
        }

        let labels = Manager::Selector.claim(backends.labels(), &service.meta.name);
        let writes = Writes::new(packing, &service.meta, |meta| {
            meta.labels.clone_from(&labels);
            if meta.owner_references.is_empty() {
                meta.owner_references.push(OwnerReference::controlling(Service::KIND, &service.meta));
            }
        });
        Self { writes, hints_events, stranded }
    }
}

fn wanted_endpoints(backends: &Backends, node: impl Fn(&Text) -> Option<Arc<Node>>) -> (Groups, Option<&Pod>) {
    let spec = &backends.service.spec;
    let mut nodes = HashMap::default();
    let (mut groups, mut stranded) = (Groups::new(), Vec::new());
    for (ports, pods) in backends.by_ports(backends.addressable()) {
        for &family in backends.families() {
            let endpoints = groups.entry((family, ports.clone())).or_default();
            endpoints.reserve(pods.len());
            for &pod in &pods {
                let node = nodes.entry(&pod.node_name).or_insert_with(|| node(&pod.node_name));
                if node.is_none() && !spec.publish_not_ready_addresses {
                    stranded.push(pod);
                } else if let Some(Address { ip, hostname, node_name, target_ref }) = backends.address(pod, family) {
                    let conditions = Conditions {
                        ready: Some(backends.is_ready(pod)),
                        serving: Some(pod.is_ready()),
                        terminating: Some(pod.meta.is_terminating()),
                    };
                    let (addresses, zone) = (vec![ip], node.as_deref().and_then(zones::zone_of).map(Text::from));
                    endpoints.push(Endpoint {
                        addresses,
                        conditions,
                        hostname,
                        target_ref,
                        node_name,
                        zone,
                        hints: None,
                    });
                }
            }
        }
    }
    (groups, stranded.into_iter().min_by_key(|pod| &pod.meta.name))
}

/// Gives the slices that are about to be written their trigger time.
fn date(writes: &mut Writes, backends: &Backends, existing: &[Arc<EndpointSlice>]) {
    // Only the slices being written can hold the change, so a large Service's other slices are not read.
    let drafts = || writes.puts.iter().map(|(_, draft)| draft);
    let written: HashSet<_> = drafts().flat_map(|draft| &draft.endpoints).map(|it| it.identity().uid).collect();
    let published = (!existing.is_empty()).then(|| {
        let endpoints = drafts().flat_map(|draft| &draft.base).flat_map(|base| &base.endpoints);
        endpoints.map(|endpoint| (endpoint.identity().uid, endpoint.is_serving())).collect()
    });
    let pods = backends.addressable().filter(|pod| written.contains(pod.meta.uid.as_str()));
    let time = backends.trigger_time(pods, published, Pod::is_ready);
    writes.puts.iter_mut().for_each(|(meta, _)| backends::set_trigger_time(&mut meta.annotations, time));
}
