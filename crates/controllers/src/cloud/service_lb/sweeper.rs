//! Finds the load balancers that no Service wants.
//!
//! No fence stops a call to the provider, so an `EnsureLoadBalancer` may land after its Service was cleaned up. And a
//! Service can go with no clean-up: when its finalizer is forced off while no worker looks, or etcd is restored.

use std::time::Duration;

use shoal_cloud::{CallError, Provider, v1};
use shoal_runtime::{
    Cache, Context, Controller, Error, ObjectKey, Registration, Result, Role, Scope,
    kinds::{Namespace, service::Service},
};

use super::{add_finalizer, cluster_uid, delete, needs_clean_up};
use crate::{settings::CloudSettings, startup::wake_on_grant};

/// However short the flag's period, the provider is not asked more often.
const MIN_PERIOD: Duration = Duration::from_millis(500);

pub(super) fn register(provider: Provider, settings: &CloudSettings) -> Registration {
    let cluster = v1::Cluster { name: settings.cluster_name.clone() };
    let period = settings.route_reconciliation_period.max(MIN_PERIOD);
    Registration::new(move |setup| {
        let namespaces = wake_on_grant(setup, "load-balancers");
        Sweeper { services: setup.cache(), namespaces, provider, cluster, period }
    })
}

struct Sweeper {
    services: Cache<Service>,
    namespaces: Cache<Namespace>,
    provider: Provider,
    cluster: v1::Cluster,
    period: Duration,
}

impl Controller for Sweeper {
    const NAME: &'static str = "service-lb-sweeper";
    const ACCOUNT: Option<&'static str> = Some("service-controller");
    const SCOPE: Scope = Scope::Role(Role::Cloud);

    async fn reconcile(&self, _: &ObjectKey, cx: &Context) -> Result {
        cx.wake_after(self.period);
        cx.forgo_back_off();
        let Some(ours) = cluster_uid(&self.namespaces) else { return Ok(()) };
        let listed = match self.provider.call(async |mut it| it.list_load_balancers(self.cluster.clone()).await).await {
            Ok(listed) => listed.services,
            Err(CallError::Unimplemented) => return Ok(()),
            Err(error) => return Err(Error::failed(format!("cannot list the load balancers: {error}"))),
        };
        let mut outcome = Ok(());
        // Clusters that share a provider may all have the default name.
        for id in listed.into_iter().filter(|id| id.cluster_uid == ours) {
            outcome = outcome.and(self.sweep(id, cx).await);
        }
        outcome
    }
}

impl Sweeper {
    async fn sweep(&self, id: v1::ServiceId, cx: &Context) -> Result {
        let key = ObjectKey::new(id.namespace.as_str(), id.name.as_str());
        let is_named = !id.namespace.is_empty() && !id.name.is_empty();
        if !is_named || matches!(judge(&id.uid, self.services.get(&key).as_deref()), Decision::Keep) {
            return Ok(());
        }
        // The cache may not have a new Service yet.
        let live = cx.api::<Service>().get(&key).await?;
        match judge(&id.uid, live.as_ref()) {
            Decision::Keep => Ok(()),
            Decision::Delete => delete(&self.provider, id, cx).await,
            Decision::CleanUpAgain(service) => add_finalizer(service, cx).await.map(drop),
        }
    }
}

enum Decision<'a> {
    /// It is wanted, or its clean-up is still to come.
    Keep,
    Delete,
    /// The Service may want one again at any moment, so only its own worker can delete this without a race.
    CleanUpAgain(&'a Service),
}

/// What to do with the load balancer of `uid`, given the Service that now has its name.
fn judge<'a>(uid: &str, service: Option<&'a Service>) -> Decision<'a> {
    match service.filter(|service| service.meta.uid.as_str() == uid) {
        None => Decision::Delete,
        Some(service) if needs_clean_up(service) => Decision::Keep,
        // A terminating Service can get no new finalizer, and one with a class is another controller's.
        Some(service) if service.meta.is_terminating() || service.spec.load_balancer_class.is_some() => {
            Decision::Delete
        }
        Some(service) if service.wants_load_balancer() => Decision::Keep,
        Some(service) => Decision::CleanUpAgain(service),
    }
}
