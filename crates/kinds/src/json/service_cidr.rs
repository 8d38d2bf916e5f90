//! The ranges from which Services get their addresses, and the addresses that are taken.

use std::net::IpAddr;

use super::StandardCondition;
use crate::{Meta, Object, Resource, Text, api_struct};

#[api_struct(derive(Debug, Object, Resource))]
#[resource(cluster_scoped("networking.k8s.io", "v1", "ServiceCIDR", "servicecidrs"))]
pub struct ServiceCidr {
    pub meta: Meta,
    pub spec: ServiceCidrSpec,
    pub status: ServiceCidrStatus,
}

#[api_struct(derive(Debug))]
pub struct ServiceCidrSpec {
    pub cidrs: Vec<Text>,
}

#[api_struct(derive(Debug))]
pub struct ServiceCidrStatus {
    pub conditions: Vec<StandardCondition>,
}

/// Its name is the address.
#[api_struct(derive(Debug, Object, Resource))]
#[resource(cluster_scoped("networking.k8s.io", "v1", "IPAddress", "ipaddresses"))]
pub struct IpAddress {
    pub meta: Meta,
}

impl IpAddress {
    /// The address, if the API server gave it to a Service.
    pub fn of_service(&self) -> Option<IpAddr> {
        let manager = self.meta.labels.get("ipaddress.kubernetes.io/managed-by");
        self.meta.name.parse().ok().filter(|_| manager == Some("ipallocator.k8s.io"))
    }
}
