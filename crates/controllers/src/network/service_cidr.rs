//! Marks each ServiceCIDR as ready, and keeps a deleted one until no Service's address depends on it.

use std::{net::IpAddr, sync::Arc, time::Duration};

use ipnet::IpNet;
use jiff::{SignedDuration, Timestamp};
use serde_json::json;
use shoal_runtime::{
    Cache, Change, Context, Controller, Error, EventType, Keys, Meta, ObjectKey, Patch, Query, Registration, Resource,
    Result, Role, Scope, Truth,
    kinds::service_cidr::{IpAddress, ServiceCidr},
};

use super::ip::parse_range;

const FINALIZER: &str = "networking.k8s.io/service-cidr-finalizer";

/// Stock's time for every API server to learn of a deletion, and stop allocating from the range.
const DELETION_GRACE: SignedDuration = SignedDuration::from_secs(10);

const READY: Readiness = Readiness { status: Truth::True, reason: "", message: "Kubernetes Service CIDR is ready" };
const IN_USE: Readiness = Readiness {
    status: Truth::False,
    reason: "Terminating",
    message: "There are still IPAddresses referencing the ServiceCIDR, please remove them or create a new ServiceCIDR",
};

struct Readiness {
    status: Truth,
    reason: &'static str,
    message: &'static str,
}

pub(crate) fn register() -> Registration {
    Registration::new(|setup| {
        let this = ServiceCidrs { cidrs: setup.watch_primary(), addresses: setup.cache() };
        setup.watch_with(&this, |this, _: Change<&ServiceCidr>, keys| this.reconsider_deletions(keys));
        setup.watch_with(&this, |this, _: Change<&IpAddress>, keys| this.reconsider_deletions(keys));
        this
    })
}

#[derive(Clone)]
struct ServiceCidrs {
    cidrs: Cache<ServiceCidr>,
    addresses: Cache<IpAddress>,
}

/// Whether the allocator could take `address` from `range`, which rules out its first and IPv4's last.
fn offers(range: &IpNet, address: IpAddr) -> bool {
    range.contains(&address) && address != range.network() && (address.is_ipv6() || address != range.broadcast())
}

/// Whether one of `addresses` lies in `cidr` and in none of the others.
fn is_needed<'a>(cidr: &ServiceCidr, all: &[Arc<ServiceCidr>], addresses: impl Iterator<Item = &'a IpAddress>) -> bool {
    let ranges = |cidr: &ServiceCidr| cidr.spec.cidrs.iter().filter_map(|it| parse_range(it)).collect::<Vec<_>>();
    let own = ranges(cidr);
    let others: Vec<_> =
        all.iter().filter(|other| other.meta.name != cidr.meta.name).flat_map(|it| ranges(it)).collect();
    let covered = |ranges: &[IpNet], address| ranges.iter().any(|range| offers(range, address));
    addresses.filter_map(IpAddress::of_service).any(|address| covered(&own, address) && !covered(&others, address))
}

impl ServiceCidrs {
    fn reconsider_deletions(&self, keys: &Keys) {
        keys.add_all(self.cidrs.all().iter().map(|cidr| &cidr.meta).filter(|it| it.is_terminating()).map(Meta::key));
    }

    async fn release(&self, cidr: &ServiceCidr, deleted: Timestamp, cx: &Context) -> Result {
        let all = self.cidrs.all();
        if is_needed(cidr, &all, self.addresses.all().iter().map(Arc::as_ref)) {
            return report(cidr, IN_USE, cx).await;
        }
        let due = deleted.checked_add(DELETION_GRACE).unwrap_or(deleted);
        if cx.now() < due {
            cx.wake_at(due);
        } else if cidr.meta.has_finalizer(FINALIZER) {
            if is_needed(cidr, &all, cx.api::<IpAddress>().list(&Query::default()).await?.iter()) {
                return Err(Error::stale("an address has been taken from the range"));
            }
            cx.api::<ServiceCidr>().remove_finalizer(&cidr.meta, FINALIZER).await?;
        }
        Ok(())
    }
}

async fn report(cidr: &ServiceCidr, Readiness { status, reason, message }: Readiness, cx: &Context) -> Result {
    let mut conditions = cidr.status.conditions.iter();
    if conditions.any(|it| it.name == "Ready" && it.status == status && it.reason == reason && it.message == message) {
        return Ok(());
    }
    let ready = json!({
        "type": "Ready", "status": status, "reason": reason, "message": message, "lastTransitionTime": shoal_seams::now(),
    });
    let patch = Patch::Apply { manager: ServiceCidrs::COMPONENT, fields: json!({"status": {"conditions": [ready]}}) };
    cx.api::<ServiceCidr>().patch_status(&cidr.meta, patch).await.map(drop)
}

impl Controller for ServiceCidrs {
    const NAME: &'static str = "service-cidr";
    const ACCOUNT: Option<&'static str> = Some("service-cidrs-controller");
    const COMPONENT: &'static str = "service-cidr-controller";
    const SCOPE: Scope = Scope::Role(Role::Housekeeping);
    /// Stock's last wait, before it gives a key up.
    const LONGEST_RETRY: Duration = Duration::from_secs(82);
    /// Two deleted ranges must not each go because the other covers their addresses.
    const CONCURRENCY: usize = 1;

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let Some(mut cidr) = self.cidrs.get(key) else { return Ok(()) };
        if let Some(deleted) = cidr.meta.deletion_timestamp {
            return self.release(&cidr, deleted, cx).await;
        }
        if !cidr.meta.has_finalizer(FINALIZER) {
            let patch = Patch::Strategic(json!({"metadata": {"finalizers": [FINALIZER]}}));
            cidr = cx.api::<ServiceCidr>().patch(&cidr.meta, patch).await?;
        }
        report(&cidr, READY, cx).await.inspect_err(|error| {
            if error.is_failure() {
                let message = "The ServiceCIDR Status can not be set to Ready=True";
                cx.event(ServiceCidr::KIND, &cidr.meta, EventType::Warning, "KubernetesServiceCIDRError", message);
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn needs(ranges: &[&str], address: &str, manager: &str) -> bool {
        let cidr = |(at, range): (usize, &&str)| {
            let cidr = json!({"metadata": {"name": at.to_string()}, "spec": {"cidrs": [range]}});
            serde_json::from_value(cidr).unwrap()
        };
        let all: Vec<Arc<ServiceCidr>> = ranges.iter().enumerate().map(cidr).collect();
        let labels = [("ipaddress.kubernetes.io/managed-by", manager)].into();
        let address = IpAddress { meta: Meta { name: address.into(), labels, ..Meta::default() } };
        is_needed(&all[0], &all, [&address].into_iter())
    }

    #[test]
    fn a_range_is_needed_for_an_address_that_no_other_offers() {
        for (ranges, address, expected) in [
            (&["10.0.0.0/24"][..], "10.0.0.9", true),
            (&["10.0.0.0/24"], "10.0.1.9", false),
            (&["10.0.0.0/24", "10.0.0.0/24"], "10.0.0.9", false),
            (&["10.0.0.0/24", "10.0.0.0/28"], "10.0.0.9", false),
            (&["10.0.0.0/24", "10.0.0.0/28"], "10.0.0.15", true),
            (&["10.0.0.0/24", "10.0.0.16/28"], "10.0.0.16", true),
            (&["fd00::/64", "fd00::/124"], "fd00::f", false),
        ] {
            assert_eq!(needs(ranges, address, "ipallocator.k8s.io"), expected, "{address} in {ranges:?}");
        }
        assert!(!needs(&["10.0.0.0/24"], "10.0.0.9", "example.com"));
    }
}
