//! Copies the Endpoints that users write, for Services with no selector, into EndpointSlices.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use shoal_runtime::{
    Cache, Change, Context, Controller, EventType, ObjectKey, OwnerReference, Registration, Resource, Result, Scope,
    Text,
    kinds::{
        endpoint_slice::{Conditions, Endpoint, EndpointSlice, Manager},
        endpoints::{Address, Endpoints},
        service::Service,
    },
    metrics::{Histogram, doubling, histogram},
};
use shoal_seams::Instant;

use super::{
    TRIGGER_TIME_ANNOTATION, ip,
    slices::{Groups, Packing, ServiceStats, Slices, Writes, per_sync},
    subsets,
};
use crate::Settings;

const SKIP_LABEL: &str = "endpointslice.kubernetes.io/skip-mirror";
const UNMIRRORED_ANNOTATIONS: [&str; 2] = [TRIGGER_TIME_ANNOTATION, "kubectl.kubernetes.io/last-applied-configuration"];

static UPDATED: LazyLock<Histogram> = LazyLock::new(|| {
    per_sync("endpoint_slice_mirroring_controller_endpoints_updated_per_sync", "Endpoints that a reconcile alters.")
});
static SKIPPED: LazyLock<Histogram> = LazyLock::new(|| {
    per_sync("endpoint_slice_mirroring_controller_addresses_skipped_per_sync", "Addresses that a reconcile leaves out.")
});
static SECONDS: LazyLock<Histogram> = LazyLock::new(|| {
    let name = "endpoint_slice_mirroring_controller_endpoints_sync_duration";
    histogram(name, "The seconds that a reconcile takes.", &doubling(0.001, 15))
});

struct Mirroring {
    services: Cache<Service>,
    endpoints: Cache<Endpoints>,
    slices: Slices,
    /// The most addresses to mirror from one subset, and so the most in one slice.
    capacity: usize,
}

pub(crate) fn register(settings: &Settings) -> Registration {
    let capacity = settings.network.mirroring_max_endpoints_per_subset;
    let batch_period = settings.network.mirroring_endpointslice_updates_batch_period;
    Registration::new(move |setup| {
        let services = setup.watch_primary_if(|change: Change<&Service>| {
            change.before().is_some_and(is_manual) != change.after().is_some_and(is_manual)
        });
        let endpoints = setup.watch_with(&services, |services, change: Change<&Endpoints>, keys| {
            let key = change.latest().meta.key();
            if services.get(&key).is_some_and(|service| is_manual(&service)) {
                keys.add(key);
            }
        });
        Mirroring { services, endpoints, slices: Slices::watch(setup, Manager::Mirroring, batch_period), capacity }
    })
}

fn is_manual(service: &Service) -> bool {
    service.spec.selector.is_none()
}

impl Mirroring {
    /// The Endpoints to mirror for a Service, if any.
    fn source(&self, key: &ObjectKey) -> Option<Arc<Endpoints>> {
        self.services.get(key).filter(|service| is_manual(service))?;
        self.endpoints.get(key).filter(|it| it.meta.labels.get(SKIP_LABEL) != Some("true") && !it.is_election_lock())
    }

    async fn publish(&self, key: &ObjectKey, source: &Endpoints, cx: &Context) -> Result {
        let existing = self.slices.of(key);
        let (writes, skipped) = mirror(source, existing.clone(), self.capacity);
        self.slices.stats.keep(cx, &source.meta, ServiceStats { size: writes.size, distribution: Text::default() });
        if !writes.is_empty() {
            for (reason, message) in skipped.warnings(self.capacity) {
                cx.event(Endpoints::KIND, &source.meta, EventType::Warning, reason, message);
            }
            self.slices.write(key, &existing, &writes, cx).await?;
        }
        self.slices.metrics.count_sync(writes.churn);
        UPDATED.observe(writes.churn.updated as f64);
        SKIPPED.observe((skipped.invalid + skipped.excess) as f64);
        Ok(())
    }

    async fn withdraw(&self, key: &ObjectKey, cx: &Context) -> Result {
        self.slices.stats.forget(key);
        let existing = self.slices.of(key);
        if existing.is_empty() {
            return Ok(());
        }
        self.slices.write(key, &existing, &Writes::deleting(existing.clone()), cx).await
    }
}

impl Controller for Mirroring {
    const NAME: &'static str = "endpointslice-mirroring";
    const ACCOUNT: Option<&'static str> = Some("endpointslicemirroring-controller");
    const COMPONENT: &'static str = "endpoint-slice-mirroring-controller";
    const SCOPE: Scope = Scope::Home;
    const LONGEST_RETRY: Duration = Duration::from_secs(100);

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let started = Instant::now();
        let result = match self.source(key) {
            Some(source) => self.publish(key, &source, cx).await,
            None => self.withdraw(key, cx).await,
        };
        SECONDS.observe(started.elapsed().as_secs_f64());
        result
    }
}

/// How many addresses are left out.
#[derive(Debug, Default, PartialEq)]
struct Skipped {
    invalid: usize,
    excess: usize,
}

impl Skipped {
    fn warnings(&self, capacity: usize) -> impl Iterator<Item = (&'static str, String)> {
        let invalid = format!("Skipped {} invalid IP addresses when mirroring to EndpointSlices", self.invalid);
        let excess = format!(
            "A max of {capacity} addresses can be mirrored to EndpointSlices per Endpoints subset. \
             {} addresses were skipped",
            self.excess + self.invalid
        );
        let invalid = (self.invalid > 0).then_some(("InvalidIPAddress", invalid));
        invalid.into_iter().chain((self.excess > 0).then_some(("TooManyAddressesToMirror", excess)))
    }
}

fn mirror(source: &Endpoints, existing: Vec<Arc<EndpointSlice>>, capacity: usize) -> (Writes, Skipped) {
    let (groups, skipped) = wanted_endpoints(source, capacity);
    let labels = Manager::Mirroring.claim(source.meta.labels.clone(), &source.meta.name);
    let mut annotations = source.meta.annotations.clone();
    annotations.extract(|key| UNMIRRORED_ANNOTATIONS.contains(&key));

    let writes = Writes::new(Packing::new(groups, existing, capacity), &source.meta, |meta| {
        meta.labels.clone_from(&labels);
        meta.annotations.clone_from(&annotations);
        // Endpoints that were made anew take over the slices of the old ones. Those on their way out adopt nothing.
        if !meta.is_controlled_by(&source.meta.uid) && !source.meta.is_terminating() {
            meta.owner_references = vec![OwnerReference::controlling(Endpoints::KIND, &source.meta)];
        }
    });
    (writes, skipped)
}

fn wanted_endpoints(source: &Endpoints, capacity: usize) -> (Groups, Skipped) {
    let (mut groups, mut skipped) = (Groups::new(), Skipped::default());
    for subset in subsets::repack(&source.subsets) {
        let mut room = capacity;
        for (address, ready) in subset.members() {
            match ip::canonical(&address.ip) {
                _ if room == 0 => skipped.excess += 1,
                None => skipped.invalid += 1,
                Some((family, ip)) => {
                    room -= 1;
                    let Address { hostname, node_name, target_ref, .. } = address.clone();
                    let conditions = Conditions { ready: Some(ready), ..Conditions::default() };
                    let endpoint = Endpoint {
                        addresses: vec![ip],
                        conditions,
                        hostname,
                        node_name,
                        target_ref,
                        ..Endpoint::default()
                    };
                    groups.entry((family, subset.ports.clone())).or_default().push(endpoint);
                }
            }
        }
    }
    (groups, skipped)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn ready_addresses_come_first_and_the_rest_are_counted() {
        let addresses = |net: u8| (0..600).map(|host| json!({"ip": format!("fd0{net}::{host}")})).collect::<Vec<_>>();
        let subsets = [
            json!({"addresses": addresses(2), "notReadyAddresses": addresses(1)}),
            json!({"addresses": [{"ip": "nonsense"}]}),
        ];
        let source = serde_json::from_value(json!({"metadata": {}, "subsets": subsets})).unwrap();
        let (groups, skipped) = wanted_endpoints(&source, 1000);
        assert_eq!(skipped, Skipped { invalid: 1, excess: 200 });
        assert_eq!(groups.values().flatten().filter(|endpoint| endpoint.is_ready()).count(), 600);
    }
}
