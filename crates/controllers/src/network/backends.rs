//! The pods behind a Service, as the endpoints and endpointslice controllers both see them.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use shoal_runtime::{
    Cache, Change, Meta, ObjectKey, Setup, Text, TextMap,
    kinds::{
        Pod,
        endpoint_slice::AddressType,
        endpoints::{Address, Port, Target},
        service::{Service, ServicePort, TargetPort},
    },
};
use shoal_seams::HashMap;
use smol_str::ToSmolStr;

use super::{TRIGGER_TIME_ANNOTATION, ip};

const HEADLESS_LABEL: &str = "service.kubernetes.io/headless";

/// How long the first pod of a batch of deletions waits for the rest. Withdrawn alone, it would keep them waiting for
/// longer: until its own write is answered. The wait saves about 7% of a roll's writes.
const BATCH_WAIT: Duration = Duration::from_millis(100);

/// The cache of pods. A change that could show in a Service's addresses queues that Service, after
/// `batch_period`.
pub(super) fn watch_pods(setup: &mut Setup, batch_period: Duration) -> Cache<Pod> {
    setup.widen_for(|service: &Service| service.pod_selector().is_some());
    let (services, pods) = (setup.cache::<Service>(), setup.cache::<Pod>());
    setup.watch(move |change: Change<&Pod>, keys| {
        let queue = |pod: &Pod| {
            let delay = if leads_a_batch(pod, &pods) { batch_period.max(BATCH_WAIT) } else { batch_period };
            services_of(&services, pod).for_each(|key| keys.add_after(key, delay));
        };
        match change {
            // After a handoff the Services are replayed too, and queue themselves.
            Change::Existing(_) => {}
            Change::Added(pod) if !is_addressable(pod) => {}
            Change::Updated { old, new } if !shows_differently(old, new) => {}
            Change::Updated { old, new } if old.meta.labels == new.meta.labels => queue(new),
            _ => change.versions().for_each(queue),
        }
    })
}

/// Whether a pod is terminating, and this worker has asked to delete a sibling that is not yet.
fn leads_a_batch(pod: &Pod, pods: &Cache<Pod>) -> bool {
    let follows = |other: &Arc<Pod>| !other.meta.is_terminating() && other.meta.controller() == pod.meta.controller();
    pod.meta.is_terminating() && pods.being_deleted(&pod.meta.namespace).iter().any(follows)
}

pub(super) fn services_of(services: &Cache<Service>, pod: &Pod) -> impl Iterator<Item = ObjectKey> {
    super::selection::services_selecting(services, &pod.meta).into_iter().map(|service| service.meta.key())
}

/// Whether a change to a Service calls for a look at what is published for it. A new status does not. A new annotation
/// does, as in stock, where that is how operators have Endpoints rewritten that were edited by hand.
pub(super) fn service_matters(change: Change<&Service>) -> bool {
    let Change::Updated { old, new } = change else { return true };
    old.spec != new.spec || old.meta.labels != new.meta.labels || old.meta.annotations != new.meta.annotations
}

/// Whether a pod has an address that is still its own.
pub(super) fn is_addressable(pod: &Pod) -> bool {
    !pod.ips.is_empty() && !pod.is_finished()
}

/// The rest of what is published of a pod cannot change once it has an address.
fn shows_differently(old: &Pod, new: &Pod) -> bool {
    let state = |pod: &Pod| (is_addressable(pod), pod.is_ready(), pod.meta.is_terminating());
    (is_addressable(old) || is_addressable(new))
        && (state(old) != state(new)
            || old.ips != new.ips
            || old.node_name != new.node_name
            || old.meta.labels != new.meta.labels)
}

/// A Service, and the pods that it selects.
pub(super) struct Backends {
    pub service: Arc<Service>,
    pub pods: Vec<Arc<Pod>>,
}

impl Backends {
    /// `None` if the Service's endpoints are for its user to manage.
    pub fn of(service: Arc<Service>, pods: &Cache<Pod>) -> Option<Self> {
        let selector = service.pod_selector()?;
        // Such a selector named only a slot label. Ignoring that must not expose the whole namespace.
        let pods = if selector.is_empty() { Vec::new() } else { pods.matching(&service.meta.namespace, selector) };
        Some(Self { service, pods })
    }

    pub fn addressable(&self) -> impl Iterator<Item = &Pod> {
        self.pods.iter().map(Arc::as_ref).filter(|pod| is_addressable(pod))
    }

    /// Whether new connections should go to a pod.
    pub fn is_ready(&self, pod: &Pod) -> bool {
        self.service.spec.publish_not_ready_addresses || (pod.is_ready() && !pod.meta.is_terminating())
    }

    /// Whether more addresses are likely to become ready: some pod is starting, or a new Service has yet to get any.
    pub fn are_starting(&self, is_new: bool) -> bool {
        let is_starting = |pod: &Arc<Pod>| pod.is_active() && !(is_addressable(pod) && self.is_ready(pod));
        (is_new && self.pods.is_empty()) || self.pods.iter().any(is_starting)
    }

    /// Whether no proxy has a use for a terminating pod. One falls back on those when it finds no pod that is ready.
    pub fn need_no_fallback(&self) -> bool {
        let spec = &self.service.spec;
        let is_local = [&spec.internal_traffic_policy, &spec.external_traffic_policy].contains(&&"Local".into());
        // With a named port or a second family, a ready pod may not offer all that a terminating one does. UDP flows
        // keep to a pod for as long as it is published.
        let is_plain = |it: &ServicePort| it.protocol == "TCP" && matches!(it.target_port, TargetPort::Number(_));
        let is_uniform = self.families().len() == 1 && spec.ports.iter().all(is_plain);
        !is_local && is_uniform && self.have_a_ready_pod()
    }

    pub fn have_a_ready_pod(&self) -> bool {
        self.addressable().any(|pod| self.is_ready(pod))
    }

    /// Whether more addresses are about to go.
    pub fn are_draining(&self) -> bool {
        self.addressable().any(|pod| pod.meta.is_terminating())
    }

    /// The Service's families, the primary first. One that was stored before dual stack comes by watch with none. It
    /// then has that of its cluster IP, or both if it is headless (stock's `getAddressTypesForService`).
    pub fn families(&self) -> &[AddressType] {
        match (self.service.spec.ip_families.as_slice(), ip::canonical(&self.service.spec.cluster_ip)) {
            ([], Some((AddressType::IPv6, _))) => &[AddressType::IPv6],
            ([], Some(_)) => &[AddressType::IPv4],
            ([], None) => &[AddressType::IPv4, AddressType::IPv6],
            (declared, _) => declared,
        }
    }

    /// A pod's address in the Service's primary family, or else in the pod's own.
    pub fn primary_address(&self, pod: &Pod) -> Option<Address> {
        let has_no_primary = self.service.spec.ip_families.is_empty() && self.service.is_headless();
        let family = if has_no_primary { ip::canonical(pod.ips.first()?)?.0 } else { *self.families().first()? };
        self.address(pod, family)
    }

    /// A pod's address in one family, if it has one.
    pub fn address(&self, pod: &Pod, family: AddressType) -> Option<Address> {
        let (_, ip) = pod.ips.iter().filter_map(ip::canonical).find(|(candidate, _)| *candidate == family)?;
        let present = |text: &Text| (!text.is_empty()).then(|| text.clone());
        let Meta { namespace, name, uid, .. } = &pod.meta;
        Some(Address {
            ip,
            hostname: present(&pod.hostname).filter(|_| pod.subdomain == self.service.meta.name),
            node_name: present(&pod.node_name),
            target_ref: Some(Target {
                kind: Text::new_static("Pod"),
                namespace: namespace.clone(),
                name: name.clone(),
                uid: uid.0.clone(),
                ..Target::default()
            }),
        })
    }

    /// Groups `pods` by the ports on which they take the Service's traffic. The ports are sorted.
    pub fn by_ports<'a>(&self, pods: impl Iterator<Item = &'a Pod>) -> Vec<(Vec<Port>, Vec<&'a Pod>)> {
        let wanted = &self.service.spec.ports;
        let mut groups: HashMap<Vec<Option<i32>>, Vec<&Pod>> = HashMap::default();
        let mut numbers = Vec::new();
        for pod in pods {
            numbers.clear();
            numbers.extend(wanted.iter().map(|port| port_number(port, pod)));
            match groups.get_mut(&numbers) {
                Some(group) => group.push(pod),
                None => drop(groups.insert(numbers.clone(), vec![pod])),
            }
        }
        let ports = |numbers: Vec<Option<i32>>| {
            let port = |(ServicePort { name, protocol, app_protocol, .. }, number): (&ServicePort, Option<i32>)| {
                Some(Port {
                    name: name.clone(),
                    port: number?,
                    protocol: protocol.clone(),
                    app_protocol: app_protocol.clone(),
                })
            };
            let mut ports: Vec<_> = wanted.iter().zip(numbers).filter_map(port).collect();
            ports.sort();
            ports
        };
        groups.into_iter().map(|(numbers, pods)| (ports(numbers), pods)).collect()
    }

    /// The labels that the Service hands down.
    pub fn labels(&self) -> TextMap {
        let mut labels = self.service.meta.labels.clone();
        labels.remove(HEADLESS_LABEL);
        if self.service.is_headless() {
            labels.insert(HEADLESS_LABEL, "");
        }
        labels
    }

    /// The earliest change that is still to be published: the Service's creation if nothing is published yet, or else
    /// a pod's change of readiness. `published` maps the UIDs of the pods that are out to their readiness there.
    pub fn trigger_time<'a>(
        &self,
        pods: impl Iterator<Item = &'a Pod>,
        published: Option<HashMap<&str, bool>>,
        shown_ready: impl Fn(&Pod) -> bool,
    ) -> Option<Timestamp> {
        let Some(published) = published else { return self.service.meta.creation_timestamp };
        pods.filter(|pod| published.get(pod.meta.uid.as_str()) != Some(&shown_ready(pod)))
            .filter_map(|pod| pod.condition("Ready")?.since)
            .min()
    }
}

/// Records when the change happened that is being written, or that there is no telling.
pub(super) fn set_trigger_time(annotations: &mut TextMap, time: Option<Timestamp>) {
    match time {
        Some(time) => drop(annotations.insert(TRIGGER_TIME_ANNOTATION, time.to_smolstr())),
        None => drop(annotations.remove(TRIGGER_TIME_ANNOTATION)),
    }
}

fn port_number(wanted: &ServicePort, pod: &Pod) -> Option<i32> {
    match &wanted.target_port {
        TargetPort::Number(number) => Some(*number),
        TargetPort::Name(name) => {
            let mut ports = pod.containers.iter().chain(pod.sidecars()).flat_map(|container| &container.named_ports);
            ports.find(|port| port.name == *name && port.protocol == wanted.protocol).map(|port| port.port)
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use shoal_runtime::kinds::Phase;

    use super::{super::testing::*, *};

    #[test]
    fn only_what_is_published_counts_as_a_change() {
        let ready = pod(1, true);
        let mut annotated = ready.clone();
        annotated.meta.annotations.insert("note", "x");
        assert!(!shows_differently(&ready, &annotated));
        assert!(!shows_differently(&Pod::default(), &Pod { node_name: "a".into(), ..Pod::default() }));
        for changed in [pod(1, false), terminating(ready.clone()), Pod { phase: Phase::Failed, ..ready.clone() }] {
            assert!(shows_differently(&ready, &changed));
        }
    }

    #[test]
    fn the_set_is_complete_once_every_pod_that_stays_is_ready() {
        assert!(backends(json!({}), [pod(1, true), pod(2, false)]).are_starting(false));
        assert!(backends(json!({}), [pod(1, true), Pod::default()]).are_starting(false));
        assert!(!backends(json!({}), [pod(1, true), terminating(pod(2, false))]).are_starting(false));
        assert!(!backends(json!({"publishNotReadyAddresses": true}), [pod(1, false)]).are_starting(false));
        assert_eq!([true, false].map(|is_new| backends(json!({}), []).are_starting(is_new)), [true, false]);
    }

    #[test]
    fn a_terminating_pod_is_of_use_wherever_a_proxy_may_find_no_ready_one() {
        let spare = |spec, ready| backends(spec, [terminating(pod(1, true)), pod(2, ready)]).need_no_fallback();
        assert!(spare(json!({}), true));
        assert!(!spare(json!({}), false));
        assert!(!spare(json!({"ports": [{"protocol": "UDP", "targetPort": 53}]}), true));
        assert!(!spare(json!({"externalTrafficPolicy": "Local"}), true));
        assert!(!spare(json!({"internalTrafficPolicy": "Local"}), true));
        assert!(!spare(json!({"ports": [{"protocol": "TCP", "targetPort": "http"}]}), true));
    }

    #[test]
    fn a_service_with_no_families_takes_that_of_its_address_or_of_its_pods() {
        use AddressType::{IPv4, IPv6};
        let dual = Pod { ips: vec!["fd00::1".into(), "10.0.0.1".into()], ..pod(1, true) };
        for (cluster_ip, families, primary) in [
            ("10.96.0.9", &[IPv4][..], "10.0.0.1"),
            ("fd96::9", &[IPv6], "fd00::1"),
            ("None", &[IPv4, IPv6], "fd00::1"),
        ] {
            let backends = backends(json!({"ipFamilies": [], "clusterIP": cluster_ip}), []);
            assert_eq!(
                (backends.families(), backends.primary_address(&dual).unwrap().ip.as_str()),
                (families, primary)
            );
        }
    }

    #[test]
    fn the_trigger_time_is_that_of_the_earliest_unpublished_change() {
        let backends = backends(json!({}), [pod(1, true), pod(2, true), pod(3, true)]);
        let second = |published: Option<&[(&'static str, bool)]>| {
            let published = published.map(|published| published.iter().copied().collect());
            backends.trigger_time(backends.addressable(), published, Pod::is_ready).map(Timestamp::as_second)
        };
        assert_eq!(second(None), Some(0));
        assert_eq!(second(Some(&[("1", true), ("2", false)])), Some(2));
        assert_eq!(second(Some(&[("1", true), ("2", true), ("3", true)])), None);
    }
}
