//! Keeps the Endpoints of each Service that has a selector, and deletes those whose Service is gone.

use std::time::Duration;

use serde::Serialize;
use shoal_runtime::{
    Cache, Change, Context, Controller, Deletion, EventType, Meta, ObjectKey, Registration, Resource, Result, Scope,
    kinds::{
        Pod,
        endpoints::{Endpoints, Subset},
        service::Service,
    },
};
use shoal_seams::HashSet;

use super::{
    Urgency,
    backends::{
        Backends, {self},
    },
    slot_labels, subsets,
};
use crate::Settings;

/// Stock's limit on the addresses in one object. EndpointSlices hold them all.
const CAPACITY: usize = 1000;
const OVER_CAPACITY_ANNOTATION: &str = "endpoints.kubernetes.io/over-capacity";

struct EndpointsController {
    services: Cache<Service>,
    pods: Cache<Pod>,
    endpoints: Cache<Endpoints>,
}

pub(crate) fn register(settings: &Settings) -> Registration {
    let batch_period = settings.network.endpoint_updates_batch_period;
    Registration::new(move |setup| {
        let services = setup.watch_primary_if(backends::service_matters);
        // Users write Endpoints before their Service, and a key with no Service deletes them. So, as in stock, only
        // those that were there at the start count as leftovers.
        let endpoints = setup.watch_with(&services, |services, change: Change<&Endpoints>, keys| match change {
            Change::Existing(it) if !it.is_election_lock() => keys.add(it.meta.key()),
            Change::Deleted(it) | Change::Vanished(it) => {
                keys.add_all(services.get(&it.meta.key()).map(|_| it.meta.key()))
            }
            _ => {}
        });
        EndpointsController { services, endpoints, pods: backends::watch_pods(setup, batch_period) }
    })
    .and(slot_labels::register::<Endpoints>())
}

impl Controller for EndpointsController {
    const NAME: &'static str = "endpoints";
    const ACCOUNT: Option<&'static str> = Some("endpoint-controller");
    const SCOPE: Scope = Scope::Home;
    /// Stock's last wait, before it gives a key up.
    const LONGEST_RETRY: Duration = Duration::from_secs(82);

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let current = self.endpoints.get(key);
        let Some(service) = self.services.get(key) else {
            // A Service that our watch has yet to show must not lose its Endpoints.
            if let Some(leftover) = current
                && cx.api::<Service>().get(key).await?.is_none()
            {
                cx.api::<Endpoints>().delete(&leftover.meta, Deletion::default()).await?;
            }
            return Ok(());
        };
        if let Some(backends) = Backends::of(service, &self.pods)
            && let Some(revision) = DesiredEndpoints::of(&backends, current.as_deref())
            && !revision.urgency.defers(cx)
        {
            revision.write(&backends, current.as_deref(), cx).await?;
        }
        Ok(())
    }
}

/// Endpoints as they should be, where that is not how they are.
#[derive(Serialize)]
struct DesiredEndpoints {
    subsets: Vec<Subset>,
    #[serde(skip)]
    meta: Meta,
    #[serde(skip)]
    urgency: Urgency,
}

impl DesiredEndpoints {
    fn of(backends: &Backends, current: Option<&Endpoints>) -> Option<Self> {
        let mut subsets = subsets::repack(&subsets_of(backends));
        let truncated = subsets::truncate(&mut subsets, CAPACITY);

        let ObjectKey { namespace, name } = backends.service.meta.key();
        let mut meta = current.map_or_else(|| Meta { namespace, name, ..Meta::default() }, |it| it.meta.clone());
        let (label, manager) = Endpoints::MANAGED_BY;
        meta.labels = backends.labels();
        meta.labels.insert(label, manager);
        meta.annotations.remove(OVER_CAPACITY_ANNOTATION);
        if truncated {
            meta.annotations.insert(OVER_CAPACITY_ANNOTATION, "truncated");
        }

        // Stock orders subsets and ports by a hash of its own, and order means nothing.
        let means_the_same = |old: &[Subset]| old == subsets || subsets::repack(old) == subsets;
        if current.is_some_and(|current| current.meta == meta && means_the_same(&current.subsets)) {
            return None;
        }
        let withdraws = current.is_some_and(|current| subsets::withdraws(&current.subsets, &subsets));
        let is_up = current.is_some_and(|current| current.subsets.iter().any(|it| !it.addresses.is_empty()));
        let urgency = Urgency::of(withdraws, backends.are_starting(current.is_none()));
        Some(Self { urgency: urgency.ending_an_outage(!is_up && backends.have_a_ready_pod()), subsets, meta })
    }

    async fn write(mut self, backends: &Backends, current: Option<&Endpoints>, cx: &Context) -> Result {
        let published = current.map(|current| {
            let members = current.subsets.iter().flat_map(Subset::members);
            members.map(|(address, ready)| (address.identity().uid, ready)).collect()
        });
        // A pod that truncation leaves out would count as unpublished for ever.
        let members = self.subsets.iter().flat_map(Subset::members);
        let shown: HashSet<_> = members.map(|(address, _)| address.identity().uid).collect();
        let pods = backends.addressable().filter(|pod| shown.contains(pod.meta.uid.as_str()));
        let time = backends.trigger_time(pods, published, |pod| backends.is_ready(pod));
        backends::set_trigger_time(&mut self.meta.annotations, time);

        let api = cx.api::<Endpoints>().with_priority(super::PRIORITY);
        let (result, reason, action) = match current {
            Some(_) => (api.update(&self.meta, &self).await, "FailedToUpdateEndpoint", "update endpoint"),
            None => {
                (api.create(self.meta.clone(), &self).await, "FailedToCreateEndpoint", "create endpoint for service")
            }
        };
        match result {
            Err(error) if error.is_namespace_terminating() => Ok(()),
            Err(error) if error.is_failure() => {
                let message = format!("Failed to {action} {}: {error}", self.meta.key());
                cx.event(Endpoints::KIND, &self.meta, EventType::Warning, reason, message);
                Err(error)
            }
            result => result.map(drop),
        }
    }
}

/// Endpoints hold only the Service's primary family, and cannot say that an address is terminating.
fn subsets_of(backends: &Backends) -> Vec<Subset> {
    let spec = &backends.service.spec;
    let pods = backends.addressable().filter(|pod| spec.publish_not_ready_addresses || !pod.meta.is_terminating());
    let subset = |(ports, pods): (_, Vec<&Pod>)| {
        let those = |ready| {
            let pods = pods.iter().filter(|pod| backends.is_ready(pod) == ready);
            pods.filter_map(|pod| backends.primary_address(pod)).collect()
        };
        Subset { addresses: those(true), not_ready_addresses: those(false), ports }
    };
    let offers_something = |(ports, _): &(Vec<_>, _)| !ports.is_empty() || spec.ports.is_empty();
    backends.by_ports(pods).into_iter().filter(offers_something).map(subset).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{super::testing::*, *};

    fn published(pods: impl IntoIterator<Item = Pod>) -> Endpoints {
        let DesiredEndpoints { meta, subsets, .. } = DesiredEndpoints::of(&backends(json!({}), pods), None).unwrap();
        Endpoints { meta, subsets }
    }

    #[test]
    fn only_an_addition_with_more_to_come_may_wait() {
        let current = published([pod(1, true)]);
        let urgency =
            |pods: Vec<Pod>| DesiredEndpoints::of(&backends(json!({}), pods), Some(&current)).map(|it| it.urgency);
        assert_eq!(urgency(vec![pod(1, true)]), None);
        let first = DesiredEndpoints::of(&backends(json!({}), [pod(1, true), pod(2, false)]), None);
        assert_eq!(first.map(|it| it.urgency), Some(Urgency::First));
        assert_eq!(urgency(vec![pod(1, true), pod(2, true), pod(3, false)]), Some(Urgency::Interim));
        assert_eq!(urgency(vec![pod(1, true), pod(2, true)]), Some(Urgency::Final));
        assert_eq!(urgency(vec![terminating(pod(1, true)), pod(2, false)]), Some(Urgency::Withdrawal));
    }

    #[test]
    fn another_order_is_no_change() {
        let mut current = published([pod(1, true), pod(2, true)]);
        current.subsets[0].addresses.reverse();
        assert!(DesiredEndpoints::of(&backends(json!({}), [pod(1, true), pod(2, true)]), Some(&current)).is_none());
    }

    #[test]
    fn truncated_endpoints_say_so_and_stay_put() {
        let pods = || (1..=5000).map(|number| pod(number, true));
        let current = published(pods());
        assert_eq!(current.subsets[0].addresses.len(), CAPACITY);
        assert_eq!(current.meta.annotations.get(OVER_CAPACITY_ANNOTATION), Some("truncated"));
        assert!(DesiredEndpoints::of(&backends(json!({}), pods().rev()), Some(&current)).is_none());

        let shrunk = DesiredEndpoints::of(&backends(json!({}), pods().take(CAPACITY)), Some(&current)).unwrap();
        assert!(!shrunk.meta.annotations.contains(OVER_CAPACITY_ANNOTATION));
    }
}
