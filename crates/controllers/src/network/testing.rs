//! Objects for the unit tests of this area.

use std::sync::Arc;

use jiff::Timestamp;
use serde_json::{Value, json};
use shoal_runtime::{
    Condition, Meta, Truth,
    kinds::{
        Pod,
        endpoint_slice::{AddressType, Conditions, Endpoint, EndpointSlice},
        endpoints::Port,
    },
};

use super::backends::Backends;

/// A pod whose UID, address and time of becoming ready or unready are all `number`.
pub fn pod(number: u32, ready: bool) -> Pod {
    let status = if ready { Truth::True } else { Truth::False };
    let since = Timestamp::from_second(number.into()).ok();
    Pod {
        meta: Meta { uid: number.to_string().as_str().into(), ..Meta::default() },
        conditions: vec![Condition { name: "Ready".into(), status, reason: "".into(), since }],
        ips: vec![std::net::Ipv4Addr::from_bits(number).to_string().into()],
        ..Pod::default()
    }
}

pub fn terminating(mut pod: Pod) -> Pod {
    pod.meta.deletion_timestamp = Some(Timestamp::UNIX_EPOCH);
    pod
}

/// An IPv4 Service with one port and these further fields in its spec, created at time zero.
pub fn backends(mut spec: Value, pods: impl IntoIterator<Item = Pod>) -> Backends {
    let ports = json!([{"protocol": "TCP", "targetPort": 80}]);
    for (field, default) in [("ipFamilies", json!(["IPv4"])), ("clusterIP", json!("10.0.0.1")), ("ports", ports)] {
        if spec[field].is_null() {
            spec[field] = default;
        }
    }
    let service = json!({"metadata": {"name": "web", "creationTimestamp": Timestamp::UNIX_EPOCH}, "spec": spec});
    Backends { service: serde_json::from_value(service).unwrap(), pods: pods.into_iter().map(Arc::new).collect() }
}

pub fn port(port: i32) -> Port {
    Port { port, ..Port::default() }
}

pub fn endpoint(number: usize) -> Endpoint {
    let conditions = Conditions { ready: Some(true), serving: Some(true), terminating: Some(false) };
    Endpoint { addresses: vec![format!("{number:05}").into()], conditions, ..Endpoint::default() }
}

pub fn slice(name: usize, ports: Vec<Port>, endpoints: Vec<Endpoint>) -> Arc<EndpointSlice> {
    let meta = Meta { name: format!("{name:05}").into(), ..Meta::default() };
    Arc::new(EndpointSlice { meta, address_type: AddressType::IPv4, endpoints, ports })
}
