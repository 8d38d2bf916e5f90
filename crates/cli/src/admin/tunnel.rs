//! Reaches the leader through the API server's port-forward, for a user outside the cluster's network.
//!
//! Mutual TLS runs inside the tunnel, so a wrong pod can learn nothing and answer nothing.

use std::{io, net::SocketAddr};

use anyhow::{Context, Result, anyhow};
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use serde_json::Value;
use shoal_api::{Credentials, LeaderAddress, root_cause};
use shoal_runtime::ClientOptions;
use tonic::transport::Channel;

use super::cluster::{Cluster, Filter, Resource, items, text, words};

/// The name of the pod in `namespace` that runs the leader: its namesake, or else a coordinator at its address.
pub async fn find_pod(cluster: &Cluster, namespace: &str, leader: &LeaderAddress) -> Result<Option<String>> {
    let name = |pod: Value| text(&pod["metadata"]["name"]).to_owned();
    if shoal_daemon::object_name(&leader.name).is_ok()
        && let Some(pod) = cluster.get(&format!("{}/{}", Resource::PODS.path(Some(namespace)), leader.name)).await?
    {
        return Ok(Some(name(pod)));
    }
    let Ok(address) = leader.address.parse::<SocketAddr>() else { return Ok(None) };
    // On a host's network, many pods have one address.
    let coordinates = |pod: &Value| {
        items(&pod["spec"]["containers"])
            .iter()
            .flat_map(words)
            .any(|word| matches!(word, "coordinator" | "standalone") || word.ends_with(shoal_daemon::alias::NAME))
    };
    let fields = format!("status.phase=Running,status.podIP={}", address.ip());
    let filter = Filter { namespace: Some(namespace), fields: &fields, ..Filter::default() };
    Ok(cluster.list(Resource::PODS, filter, |pod| coordinates(&pod).then(|| name(pod))).await?.pop())
}

/// Connects to the leader's port in `pod`. The channel does not reconnect.
pub async fn connect(
    options: &ClientOptions,
    (namespace, pod): (&str, &str),
    leader: &LeaderAddress,
    credentials: &Credentials,
) -> Result<Channel> {
    let port = leader.address.rsplit(':').next().and_then(|port| port.parse::<u16>().ok());
    let port = port.context("the leader's address has no port")?;
    // The usual client speaks HTTP/2, which has no upgrades. Like it, this one uses no proxy.
    let mut config = options.kube_config().await?;
    (config.proxy_url, config.default_retry) = (None, false);
    let pods = Api::<Pod>::namespaced(kube::Client::try_from(config)?, namespace);
    let mut forwarder = pods.portforward(pod, &[port]).await.map_err(|error| match error {
        kube::Error::Api(refusal) => anyhow!(refusal.message),
        error => anyhow!(root_cause(&error)),
    })?;
    let kubelet_error = forwarder.take_error(port).context("the port is not forwarded")?;

    let mut stream = forwarder.take_stream(port).map(TokioIo::new);
    let connector = tower::service_fn(move |_: http::Uri| {
        std::future::ready(stream.take().ok_or_else(|| io::Error::other("the port-forward has ended")))
    });
    let endpoint = leader.endpoint(credentials)?;
    tokio::select! {
        // The kubelet knows better than TLS why nothing came.
        biased;
        Some(error) = kubelet_error => Err(anyhow!(error)),
        channel = endpoint.connect_with_connector(connector) => channel.map_err(|error| anyhow!(root_cause(&error))),
    }
}
