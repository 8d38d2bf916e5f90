//! Coordinators over an API server in memory, whose requests for one kind can be slow or fail.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use shoal_api::{Directory, LeaderAddress, MANAGER_NAMESPACE};
use shoal_apiserver::ApiServer;
use shoal_runtime::{Client, Health};
use shoal_sharding::{FleetName, Timers};
use tower::{BoxError, ServiceExt};

use crate::{Coordinator, Fencing};

/// How long a call to the API server may take.
pub(crate) const CALL_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Fault {
    Fail,
    Delay(Duration),
}

#[derive(Clone, Default)]
pub(crate) struct Cluster {
    pub server: ApiServer,
    fault: Arc<Mutex<Option<(&'static str, Fault)>>>,
}

impl Cluster {
    /// From now on, `fault` strikes the requests whose path has `part`, and no others.
    pub fn inject(&self, part: &'static str, fault: Fault) {
        *self.fault.lock() = Some((part, fault));
    }

    pub fn heal(&self) {
        *self.fault.lock() = None;
    }

    pub fn coordinator(&self, name: &str) -> Coordinator {
        let cluster = self.clone();
        let client = Client::from_service(tower::service_fn(move |request| cluster.clone().serve(request)));
        Coordinator {
            directory: Directory::new(client.kube(), MANAGER_NAMESPACE.into(), FleetName::default(), CALL_TIMEOUT),
            client,
            identity: LeaderAddress { name: name.into(), address: "127.0.0.1:1".into() },
            timers: Timers::new(Duration::from_secs(15), Duration::from_secs(10), Duration::from_secs(2)).unwrap(),
            certificate_lifetime: Duration::from_secs(90 * 24 * 60 * 60),
            fencing: Fencing::Timer,
            standby: false,
            shard_by_object: false,
            split_above: None,
            health: Health::default(),
        }
    }

    async fn serve(
        self,
        request: http::Request<kube::client::Body>,
    ) -> Result<http::Response<shoal_apiserver::Body>, BoxError> {
        let fault = self.fault.lock().filter(|(part, _)| request.uri().path().contains(part));
        match fault {
            Some((_, Fault::Fail)) => return Err("the test has broken it".into()),
            Some((_, Fault::Delay(delay))) => tokio::time::sleep(delay).await,
            None => {}
        }
        Ok(self.server.oneshot(request).await?)
    }
}
