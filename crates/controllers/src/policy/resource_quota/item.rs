//! What the names in a quota's `hard` stand for.

use shoal_runtime::{Kind, kinds::devices::DeviceClass};

use crate::{
    policy::pod_resources::ResourceField,
    settings::{Features, Gate},
};

/// Something that a quota can limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Item<'a> {
    Pods(PodItem<'a>),
    Services(ServiceItem),
    VolumeClaims(VolumeItem<'a>),
    /// The devices of one class that resource claims ask for.
    Devices {
        class: &'a str,
    },
    /// The number of objects of any other kind.
    Objects {
        group: &'a str,
        resource: &'a str,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PodItem<'a> {
    /// Their number, finished ones included.
    Stored,
    /// The number that hold resources.
    Live,
    Compute(ResourceField, &'a str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ServiceItem {
    Count,
    NodePorts,
    LoadBalancers,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct VolumeItem<'a> {
    /// Narrows it to one storage class.
    pub class: Option<&'a str>,
    /// Whether it is their size, and not their number.
    pub storage: bool,
}

impl<'a> Item<'a> {
    /// `None` for a name that stock does not track.
    pub(super) fn named(name: &'a str, features: Features) -> Option<Self> {
        let volumes = |class, storage| Self::VolumeClaims(VolumeItem { class, storage });
        Some(match name {
            "pods" => Self::Pods(PodItem::Live),
            "count/pods" => Self::Pods(PodItem::Stored),
            "services" | "count/services" => Self::Services(ServiceItem::Count),
            "services.nodeports" => Self::Services(ServiceItem::NodePorts),
            "services.loadbalancers" => Self::Services(ServiceItem::LoadBalancers),
            "persistentvolumeclaims" | "count/persistentvolumeclaims" => volumes(None, false),
            "requests.storage" => volumes(None, true),
            "configmaps" | "replicationcontrollers" | "resourcequotas" | "secrets" => {
                Self::Objects { group: "", resource: name }
            }
            "count/events" | "count/events.events.k8s.io" => return None,
            _ => {
                if let Some(kind) = name.strip_prefix("count/") {
                    let (resource, group) = kind.split_once('.').unwrap_or((kind, ""));
                    Self::Objects { group, resource }
                } else if let Some(class) = name.strip_suffix(".deviceclass.resource.k8s.io/devices") {
                    return features.has(Gate::DynamicResourceAllocation).then_some(Self::Devices { class });
                } else if let Some((class, what @ ("persistentvolumeclaims" | "requests.storage"))) =
                    name.split_once(".storageclass.storage.k8s.io/")
                {
                    volumes(Some(class), what == "requests.storage")
                } else {
                    Self::Pods(compute(name, features)?)
                }
            }
        })
    }

    /// The extended resource whose requests it limits. Claims may add to that, as well as pods.
    pub(super) fn extended_resource(self) -> Option<&'a str> {
        match self {
            Self::Pods(PodItem::Compute(ResourceField::Request, resource)) if resource.contains('/') => Some(resource),
            _ => None,
        }
    }

    /// Whether objects of `kind` add to it.
    pub(super) fn concerns(self, kind: &Kind) -> bool {
        match self {
            Self::Pods(_) if kind.is("resource.k8s.io", "resourceclaims") => self.extended_resource().is_some(),
            Self::Pods(_) => kind.is("", "pods"),
            Self::Services(_) => kind.is("", "services"),
            Self::VolumeClaims(_) => kind.is("", "persistentvolumeclaims"),
            Self::Devices { .. } => kind.is("resource.k8s.io", "resourceclaims"),
            Self::Objects { group, resource } => kind.is(group, resource),
        }
    }
}

/// Huge pages and extended resources cannot be overcommitted, so only their requests are tracked.
fn compute(name: &str, features: Features) -> Option<PodItem<'_>> {
    let is_basic = |resource: &str| matches!(resource, "cpu" | "memory" | "ephemeral-storage");
    if let Some(resource) = name.strip_prefix("limits.") {
        return is_basic(resource).then_some(PodItem::Compute(ResourceField::Limit, resource));
    }
    let resource = name.strip_prefix("requests.").unwrap_or(name);
    let is_foreign = resource.contains('/') && !resource.contains("kubernetes.io/");
    let is_device_class = features.since(35) && resource.starts_with(DeviceClass::RESOURCE_PREFIX);
    let is_extended = resource != name && (is_foreign || is_device_class);
    (is_basic(resource) || resource.starts_with("hugepages-") || is_extended)
        .then_some(PodItem::Compute(ResourceField::Request, resource))
}

#[cfg(test)]
mod tests {
    use shoal_sharding::KubeVersion;

    use super::*;

    #[test]
    fn requests_for_a_device_class_are_tracked_from_1_35() {
        let resource = |name, minor| Item::named(name, Features::of(KubeVersion::v1(minor)))?.extended_resource();
        let name = "requests.deviceclass.resource.kubernetes.io/gpu";
        assert_eq!([resource(name, 34), resource(name, 35)], [None, name.strip_prefix("requests.")]);
        assert_eq!(resource("deviceclass.resource.kubernetes.io/gpu", 35), None);
    }

    #[test]
    fn names_are_read_as_stock_reads_them() {
        let request = |resource| Some(Item::Pods(PodItem::Compute(ResourceField::Request, resource)));
        let gold = VolumeItem { class: Some("gold"), storage: true };
        for (name, item) in [
            ("cpu", request("cpu")),
            ("requests.hugepages-2Mi", request("hugepages-2Mi")),
            ("requests.example.com/gpu", request("example.com/gpu")),
            ("count/cats.pets.example.com", Some(Item::Objects { group: "pets.example.com", resource: "cats" })),
            ("gold.storageclass.storage.k8s.io/requests.storage", Some(Item::VolumeClaims(gold))),
            ("example.com/gpu", None),
            ("limits.example.com/gpu", None),
            ("requests.kubernetes.io/own", None),
            ("gold.storageclass.storage.k8s.io/other", None),
        ] {
            assert_eq!(Item::named(name, Features::default()), item, "{name}");
        }
    }
}
