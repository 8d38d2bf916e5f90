//! Keeps the API servers' oldest version of Kubernetes in the plan.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    convert::Infallible,
    net::SocketAddr,
};

use futures::future::join_all;
use shoal_runtime::Client;
use shoal_sharding::ServerVersions;
use tokio::time::{MissedTickBehavior, interval, timeout};

use crate::{
    config::Coordinator,
    metrics,
    term::{ObservedVersions, Term},
};

/// Ten seconds by default. A round costs two small reads, and one more for each server.
const PERIODS_PER_ROUND: u32 = 5;

pub(crate) async fn follow(coordinator: &Coordinator, term: &Term) -> Infallible {
    let Coordinator { client, directory, timers, .. } = coordinator;
    let mut versions = ServerVersions::new(term.state().leader.plan().kubernetes());
    let (mut servers, mut rounds) = (Servers::default(), interval(timers.period() * PERIODS_PER_ROUND));
    rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let ask = async |server: &Client| match timeout(timers.permit() / 2, server.version()).await {
        Ok(answer) => answer.map_err(|error| error.to_string()),
        Err(_) => Err("no answer in time".to_owned()),
    };
    loop {
        rounds.tick().await;
        // An outage is for the other tasks to report.
        let Ok(own) = ask(client).await else { continue };
        // While they cannot be listed, those that were listed last are asked.
        let mut blind_spot = match directory.api_servers().await {
            Ok(addresses) => servers.connect(client, &addresses).err(),
            Err(error) => Some(error.to_string()),
        };
        let mut listed = BTreeMap::new();
        for (&address, answer) in servers.0.keys().zip(join_all(servers.0.values().map(&ask)).await) {
            blind_spot = blind_spot.or(answer.as_ref().err().map(|error| format!("cannot ask {address}: {error}")));
            listed.insert(address, answer.ok());
        }
        let oldest = versions.round(own, &listed);

        let mut state = term.state();
        if let Some(cause) = blind_spot.as_ref().filter(|_| state.observed_versions.blind_spot.is_none()) {
            tracing::info!(?cause, "cannot tell every API server's version");
        }
        state.observed_versions =
            ObservedVersions { newest: listed.into_values().flatten().chain([own]).max(), blind_spot };
        state.leader.servers_are(oldest);
        if state.leader.plan().kubernetes() != Some(oldest) {
            term.news.notify_one();
        }
        metrics::publish_versions(&state, oldest);
    }
}

/// A connection to each API server.
#[derive(Default)]
struct Servers(BTreeMap<SocketAddr, Client>);

impl Servers {
    fn connect(&mut self, client: &Client, addresses: &BTreeSet<SocketAddr>) -> Result<(), String> {
        self.0.retain(|address, _| addresses.contains(address));
        for &address in addresses {
            if let Entry::Vacant(entry) = self.0.entry(address) {
                entry.insert(client.for_server(address).map_err(|error| error.cause().to_owned())?);
            }
        }
        Ok(())
    }
}
