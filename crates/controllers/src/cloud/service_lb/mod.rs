//! Has the provider keep a load balancer for each Service that wants one, and publishes its address.

mod sweeper;

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use prost::Message;
use serde_json::json;
use shoal_cloud::{CallError, Provider, v1};
use shoal_runtime::{
    Cache, Change, Context, Controller, Error, EventType, Memory, Meta, ObjectKey, Patch, Registration, Resource,
    Result, Scope,
    kinds::{
        Namespace,
        service::{Ingress, Service},
    },
};
use shoal_seams::Instant;
use xxhash_rust::xxh3::xxh3_64;

use super::cloud_node::CloudNode;
use crate::{Settings, settings::FlagError, startup::SYSTEM_NAMESPACE};

const FINALIZER: &str = "service.kubernetes.io/load-balancer-cleanup";
const EXCLUDE_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
const SCALE_DOWN_TAINT: &str = "ToBeDeletedByClusterAutoscaler";

/// A load balancer is ensured again this often, in case the provider has lost it.
const RESYNC: Duration = Duration::from_secs(300);
/// The bounds of the wait after a failure. Stock waits from 5 s to 5 minutes.
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);
const ORPHAN_RETRY: Duration = Duration::from_secs(5);
/// Every load balancer is sent every node, so the nodes' changes of this long share one call.
const BATCH_PERIOD: Duration = Duration::from_millis(500);

pub(crate) fn register(settings: &Settings) -> Result<Option<Registration>, FlagError> {
    let cluster = settings.cloud.cluster_name.clone();
    Ok(super::provider(&settings.cloud)?.map(|provider| {
        let sweeper = sweeper::register(provider.clone(), &settings.cloud);
        let balancers = Registration::new(move |setup| {
            let orphans: Arc<Mutex<Vec<Meta>>> = Arc::default();
            let services = setup.watch_with(&orphans, |orphans, change: Change<&Service>, keys| {
                if let Change::Deleted(service) = change
                    && service.wants_load_balancer()
                {
                    orphans.lock().push(service.meta.clone());
                }
                if change.versions().any(|service| service.wants_load_balancer() || needs_clean_up(service)) {
                    keys.add(change.latest().meta.key());
                }
            });
            let nodes = setup.watch_with(&services, |services, change: Change<&CloudNode>, keys| {
                if !matches!(change, Change::Existing(_))
                    && change.before().and_then(backend) != change.after().and_then(backend)
                {
                    let balanced = services.indexed(Service::load_balanced());
                    balanced.iter().for_each(|service| keys.add_after(service.meta.key(), BATCH_PERIOD));
                }
            });
            let namespaces = setup.cache();
            LoadBalancers { services, nodes, namespaces, provider, cluster, orphans, notes: Memory::default() }
        });
        balancers.and(sweeper)
    }))
}

struct LoadBalancers {
    services: Cache<Service>,
    nodes: Cache<CloudNode>,
    namespaces: Cache<Namespace>,
    provider: Provider,
    cluster: String,
    /// Services that were seen to go. One whose finalizer was forced off has left its load balancer behind, which no
    /// sweep finds if the provider cannot list. This says only where to look: a restore of etcd may bring one back.
    orphans: Arc<Mutex<Vec<Meta>>>,
    notes: Memory<LastSync>,
}

/// What the provider was last asked for a Service. It only spares calls and Events.
#[derive(Clone, Copy)]
struct LastSync {
    /// Hashes of the request, without its nodes and with them.
    asked: [u64; 2],
    failures: u32,
    due: Instant,
}

impl Controller for LoadBalancers {
    const NAME: &'static str = "service-lb";
    const ACCOUNT: Option<&'static str> = Some("service-controller");
    const SCOPE: Scope = Scope::Home;
    const LONGEST_RETRY: Duration = Duration::from_secs(300);

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let orphans: Vec<_> = self.orphans.lock().iter().filter(|orphan| orphan.key() == *key).cloned().collect();
        for orphan in orphans {
            match self.delete_orphan(&orphan, cx).await {
                Ok(()) => self.orphans.lock().retain(|other| other.uid != orphan.uid),
                // A new Service of the same name must not wait for this clean-up.
                Err(error) => {
                    tracing::warn!(%error, "cannot delete the load balancer of a Service that is gone");
                    cx.wake_after(ORPHAN_RETRY);
                }
            }
        }
        match self.services.get(key) {
            Some(service) if needs_clean_up(&service) => self.clean_up(&service, cx).await,
            Some(service) if service.wants_load_balancer() && !service.meta.is_terminating() => {
                self.ensure(service, cx).await
            }
            _ => {
                self.notes.forget(key);
                Ok(())
            }
        }
    }
}

impl LoadBalancers {
    async fn ensure(&self, mut service: Arc<Service>, cx: &Context) -> Result {
        // The finalizer comes first, or the Service could be deleted unnoticed and leak its load balancer.
        if !service.meta.has_finalizer(FINALIZER) {
            service = add_finalizer(&service, cx).await?;
        }
        let (request, known) = (self.request(&service), self.notes.recall(&service.meta));
        let asked = fingerprint(&request);
        if let Some(note) = known.as_ref().filter(|note| note.asked == asked && note.due > Instant::now()) {
            cx.wake_after(note.due - Instant::now());
            return Ok(());
        }

        let event = |reason, message| cx.event(Service::KIND, &service.meta, EventType::Normal, reason, message);
        let is_new = known.as_ref().is_none_or(|note| note.asked[0] != asked[0] || note.failures > 0);
        if is_new {
            event("EnsuringLoadBalancer", "Ensuring load balancer");
        }
        if request.nodes.is_empty() {
            let message = "There are no available nodes for LoadBalancer";
            cx.event(Service::KIND, &service.meta, EventType::Warning, "UnAvailableLoadBalancer", message);
        }
        let call = self.provider.call(async |mut cloud| cloud.ensure_load_balancer(request).await);
        let status = match cx.act("EnsureLoadBalancer", call).await? {
            Ok(status) => status,
            Err(CallError::Unimplemented) => return Ok(()),
            Err(error) => return Err(self.fail(&service, asked, "ensure", &error, cx)),
        };
        let ingress: Vec<_> = status.ingress.iter().map(published).collect();
        if ingress != service.status.load_balancer.ingress {
            let patch = Patch::Merge(json!({"status": {"loadBalancer": {"ingress": ingress}}}));
            match cx.api::<Service>().patch_status(&service.meta, patch).await {
                Err(error) if error.is_failure() => return Err(self.fail(&service, asked, "publish", &error, cx)),
                patched => drop(patched?),
            }
        }

        if is_new {
            event("EnsuredLoadBalancer", "Ensured load balancer");
        } else if known.is_some_and(|note| note.asked != asked) {
            event("UpdatedLoadBalancer", "Updated load balancer with new hosts");
        }
        self.notes.keep(cx, &service.meta, LastSync { asked, failures: 0, due: Instant::now() + RESYNC });
        cx.wake_after(RESYNC);
        Ok(())
    }

    async fn clean_up(&self, service: &Service, cx: &Context) -> Result {
        let event = |reason, message| cx.event(Service::KIND, &service.meta, EventType::Normal, reason, message);
        event("DeletingLoadBalancer", "Deleting load balancer");
        match delete(&self.provider, self.id(&service.meta), cx).await {
            Err(error) if error.is_failure() => return Err(self.fail(service, [0; 2], "delete", &error, cx)),
            deleted => deleted?,
        }
        self.notes.forget(&service.meta.key());
        let finalizers: Vec<_> = service.meta.finalizers.iter().filter(|it| *it != FINALIZER).collect();
        let patch = json!({"metadata": {"finalizers": finalizers}, "status": {"loadBalancer": {"ingress": null}}});
        cx.api::<Service>().patch_status(&service.meta, Patch::Merge(patch)).await?;
        event("DeletedLoadBalancer", "Deleted load balancer");
        Ok(())
    }

    async fn delete_orphan(&self, orphan: &Meta, cx: &Context) -> Result {
        match cx.api::<Service>().get(&orphan.key()).await? {
            Some(service) if service.meta.uid == orphan.uid => Ok(()),
            _ => delete(&self.provider, self.id(orphan), cx).await,
        }
    }

    /// Tells the user, and sets the time of the next attempt.
    fn fail(
        &self,
        service: &Service,
        asked: [u64; 2],
        verb: &str,
        cause: &dyn std::fmt::Display,
        cx: &Context,
    ) -> Error {
        let failures = self.notes.recall(&service.meta).map_or(0, |note| note.failures);
        let wait = FIRST_RETRY.saturating_mul(2u32.saturating_pow(failures)).min(LONGEST_RETRY);
        self.notes.keep(
            cx,
            &service.meta,
            LastSync { asked, failures: failures.saturating_add(1), due: Instant::now() + wait },
        );
        cx.forgo_back_off();
        cx.wake_after(wait);
        let message = format!("Error syncing load balancer: failed to {verb} load balancer: {cause}");
        cx.event(Service::KIND, &service.meta, EventType::Warning, "SyncLoadBalancerFailed", &message);
        Error::failed(message)
    }

    fn id(&self, Meta { namespace, name, uid, .. }: &Meta) -> v1::ServiceId {
        let [namespace, name, uid] = [namespace, name, &uid.0].map(ToString::to_string);
        let cluster_uid = cluster_uid(&self.namespaces).unwrap_or_default();
        v1::ServiceId { cluster: self.cluster.clone(), namespace, name, uid, cluster_uid }
    }

    fn request(&self, Service { meta, spec, status }: &Service) -> v1::LoadBalancer {
        let mut nodes: Vec<_> = self.nodes.all().iter().filter_map(|node| backend(node)).collect();
        nodes.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        let ports = spec.ports.iter().map(|port| v1::Port {
            name: port.name.to_string(),
            protocol: port.protocol.to_string(),
            port: port.port.into(),
            node_port: port.node_port.unsigned_abs(),
        });
        let ingress = status.load_balancer.ingress.iter().map(|it| v1::Ingress {
            ip: it.ip.to_string(),
            hostname: it.hostname.to_string(),
            is_proxy: it.ip_mode == "Proxy",
        });
        v1::LoadBalancer {
            service: Some(self.id(meta)),
            annotations: meta.annotations.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect(),
            ports: ports.collect(),
            ip_families: spec.ip_families.iter().map(|family| format!("{family:?}")).collect(),
            requested_address: spec.load_balancer_ip.to_string(),
            source_ranges: spec.load_balancer_source_ranges.iter().map(ToString::to_string).collect(),
            is_local: spec.external_traffic_policy == "Local",
            health_check_node_port: spec.health_check_node_port.into(),
            has_client_affinity: spec.session_affinity == "ClientIP",
            nodes,
            status: Some(v1::LoadBalancerStatus { ingress: ingress.collect() }),
        }
    }
}

fn cluster_uid(namespaces: &Cache<Namespace>) -> Option<String> {
    namespaces.get(&ObjectKey::cluster_scoped(SYSTEM_NAMESPACE)).map(|system| system.meta.uid.as_str().to_owned())
}

async fn add_finalizer(service: &Service, cx: &Context) -> Result<Arc<Service>> {
    let finalizers: Vec<_> = service.meta.finalizers.iter().map(|it| it.as_str()).chain([FINALIZER]).collect();
    cx.api().patch_status(&service.meta, Patch::Merge(json!({"metadata": {"finalizers": finalizers}}))).await
}

async fn delete(provider: &Provider, id: v1::ServiceId, cx: &Context) -> Result {
    match cx.act("DeleteLoadBalancer", provider.call(async |mut cloud| cloud.delete_load_balancer(id).await)).await? {
        Ok(_) | Err(CallError::Unimplemented) => Ok(()),
        Err(error) => Err(Error::failed(error)),
    }
}

/// A Service of another class is another controller's, though that may use the same finalizer.
fn needs_clean_up(service: &Service) -> bool {
    let is_over = service.meta.is_terminating() || !service.wants_load_balancer();
    is_over && service.meta.has_finalizer(FINALIZER) && service.spec.load_balancer_class.is_none()
}

/// A Node as a backend, unless it is to get no traffic.
fn backend(node: &CloudNode) -> Option<v1::Node> {
    let is_excluded =
        node.meta.labels.get(EXCLUDE_LABEL).is_some_and(|value| !["0", "f", "false"].contains(&&*value.to_lowercase()));
    let is_leaving = node.meta.is_terminating() || node.spec.taints.iter().any(|taint| taint.key == SCALE_DOWN_TAINT);
    (!is_excluded && !is_leaving).then(|| node.describe())
}

/// As the API server would store it.
fn published(ingress: &v1::Ingress) -> Ingress {
    let mode = if ingress.is_proxy { "Proxy" } else { "VIP" };
    let ip_mode = if ingress.ip.is_empty() { "" } else { mode }.into();
    Ingress { ip: ingress.ip.as_str().into(), hostname: ingress.hostname.as_str().into(), ip_mode }
}

/// The status is left out, or another controller that writes it too would be fought at full speed.
fn fingerprint(request: &v1::LoadBalancer) -> [u64; 2] {
    let mut request = v1::LoadBalancer { status: None, ..request.clone() };
    let with_nodes = xxh3_64(&request.encode_to_vec());
    request.nodes.clear();
    [xxh3_64(&request.encode_to_vec()), with_nodes]
}
