//! A fleet's own objects in the API server: their names, and the reads and writes that every process shares.
//!
//! Every read is consistent, every write is conditional, and every call is bounded in time.

mod dial;
mod fence;
mod lease;
mod plan;

use std::{error::Error, fmt::Debug, sync::Arc, time::Duration};

use http::{Method, header::CONTENT_TYPE};
use k8s_openapi::NamespaceResourceScope;
use kube::{
    Api, Resource,
    api::{Patch, PatchParams},
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use shoal_sharding::FleetName;

pub use self::{
    dial::{Audience, Connector, Credentials, DialError, LeaderAddress, SERVER_NAME},
    fence::{FenceHandle, StoredFence},
    lease::{LeaseHandle, MANAGER_NAMESPACE, StoredLease, manager_lease_key, split_manager_lease_key},
    plan::{ORDERS_KEY, PLAN_KEY, StoredPlan},
};

/// No object has it, as it is the revision of an empty etcd. An apply that names it creates a missing object, and
/// conflicts with any that exists.
const NO_VERSION: &str = "1";

/// A call to the API server failed.
#[derive(Debug, thiserror::Error)]
pub enum ClusterError {
    /// Somebody else wrote first. Read again.
    #[error("{0} was changed by somebody else")]
    Conflict(String),
    /// The fleet's namespace is missing.
    #[error("namespace {0:?} does not exist: create it, or name another with --namespace")]
    NoNamespace(String),
    /// The credentials are wrong, or lack a right.
    #[error("the API server refused access to {0}: {1}; check --kubeconfig and its RBAC rights")]
    Refused(String, String),
    /// The server answered with another error, as when a webhook is down. A write may have been stored.
    #[error("the API server failed a request for {0}: {1}")]
    Failed(String, String),
    /// No answer came. A write may have been stored.
    #[error("cannot reach {0} in the API server: {1}")]
    Unavailable(String, String),
}

/// The innermost cause of an error, which is the only informative part of one from the network.
pub fn root_cause(mut error: &dyn Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}

/// How the fleet applies its own objects.
pub(crate) fn applying() -> PatchParams {
    PatchParams::apply("shoal")
}

/// A fleet's own objects in the API server.
#[derive(Clone)]
pub struct Directory {
    client: kube::Client,
    namespace: String,
    fleet: FleetName,
    timeout: Duration,
    is_shadow: bool,
    pub(crate) connector: Option<Connector>,
    spare_credentials: Arc<dial::SpareCredentials>,
}

impl Directory {
    /// The objects of `fleet` in `namespace`. A call that takes longer than `timeout` fails.
    pub fn new(client: kube::Client, namespace: String, fleet: FleetName, timeout: Duration) -> Self {
        Self { client, namespace, fleet, timeout, is_shadow: false, connector: None, spare_credentials: Arc::default() }
    }

    /// The same, reaching coordinators through `connector`.
    #[must_use]
    pub fn with_connector(self, connector: Connector) -> Self {
        Self { connector: Some(connector), ..self }
    }

    /// The same, for a fleet that writes nothing but these objects.
    #[must_use]
    pub fn into_shadow(self) -> Self {
        Self { is_shadow: true, ..self }
    }

    /// Whether the fleet writes nothing but these objects.
    pub fn is_shadow(&self) -> bool {
        self.is_shadow
    }

    /// The protocol that its workers and coordinators speak.
    pub fn protocol(&self) -> u32 {
        if self.is_shadow { crate::SHADOW_PROTOCOL } else { crate::PROTOCOL }
    }

    /// The fleet's name.
    pub fn fleet(&self) -> &FleetName {
        &self.fleet
    }

    /// The fleet's own namespace.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// The holder of a manager Lease that is the fleet's. It names the plan's Lease, so that workers which follow a plan
    /// elsewhere take the holder for another manager.
    pub fn identity(&self) -> String {
        format!("shoal:{}/{}", self.namespace, self.plan_name())
    }

    /// The holder under the release that kept the plan in a ConfigMap.
    pub fn former_identity(&self) -> String {
        format!("shoal:{}/{}", self.namespace, self.fleet)
    }

    /// What precedes the number in the epoch that a write carries. It keeps namesakes in other namespaces apart.
    pub fn epoch_prefix(&self) -> String {
        if self.namespace == MANAGER_NAMESPACE { String::new() } else { format!("{}/", self.namespace) }
    }

    /// The admission policy that bars former epochs.
    pub fn fence(&self) -> FenceHandle<'_> {
        FenceHandle::new(self)
    }

    /// Whether a Namespace exists.
    pub async fn has_namespace(&self, name: &str) -> Result<bool, ClusterError> {
        Ok(self.fetch(&format!("/api/v1/namespaces/{name}"), &format!("Namespace {name}")).await?.is_some())
    }

    /// The Lease that the leading coordinator holds.
    pub fn coordinator_lease(&self) -> LeaseHandle {
        LeaseHandle::new(self.clone(), self.fleet.object_name("coordinator"))
    }

    /// A small object that every process of the fleet may read, and that a server can only get from etcd.
    pub fn probe_path(&self) -> String {
        self.lease_path(&self.fleet.object_name("coordinator"))
    }

    /// The path of a Lease in the fleet's namespace.
    pub fn lease_path(&self, name: &str) -> String {
        format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases/{name}", self.namespace)
    }

    /// A Lease that keeps the fleet and stock apart.
    pub fn manager_lease(&self, key: &str) -> LeaseHandle {
        let (namespace, name) = split_manager_lease_key(key);
        LeaseHandle::new(Self { namespace: namespace.into(), ..self.clone() }, name.into())
    }

    /// The key of the manager Lease that the fleet holds when it takes part in no election.
    pub fn private_lease(&self) -> String {
        manager_lease_key(&self.namespace, &self.fleet.object_name("manager"))
    }

    /// The name of the plan's Lease.
    pub fn plan_name(&self) -> String {
        self.fleet.object_name("plan")
    }

    /// The names of the fleet's Secrets.
    pub fn secret_names(&self) -> impl Iterator<Item = String> {
        Audience::ALL
            .map(|audience| audience.secret_name(&self.fleet))
            .into_iter()
            .chain([self.fleet.object_name("ca")])
    }

    /// Reads an object of the fleet's namespace, if there is one.
    pub async fn read<K>(&self, name: &str) -> Result<Option<K>, ClusterError>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()> + Clone + Debug + DeserializeOwned,
    {
        self.bounded(&self.describe::<K>(name), self.api().get_opt(name)).await
    }

    /// Merges `content` into an object that is still at `version`, or creates one that is still missing. A merge leaves
    /// alone whatever others have added.
    pub async fn write<K>(&self, name: &str, version: Option<&str>, mut content: Value) -> Result<K, ClusterError>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()> + Clone + Debug + DeserializeOwned,
    {
        let what = self.describe::<K>(name);
        content["metadata"]["resourceVersion"] = json!(version.unwrap_or(NO_VERSION));
        let write = async {
            let written = match version {
                Some(_) => self.api().patch(name, &PatchParams::default(), &Patch::Merge(content)).await,
                None => self.apply(name, content, applying()).await,
            };
            match written {
                Err(kube::Error::Api(status)) if status.is_not_found() => Ok(None),
                other => other.map(Some),
            }
        };
        self.bounded(&what, write).await?.ok_or_else(|| match version {
            Some(_) => ClusterError::Conflict(what),
            None => ClusterError::NoNamespace(self.namespace.clone()),
        })
    }

    /// Whether an object of the fleet's namespace can be read and written, as far as a dry run tells.
    pub async fn try_out<K>(&self, name: &str) -> Result<(), ClusterError>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()> + Clone + Debug + DeserializeOwned,
    {
        // A field manager of its own, as an apply removes what its manager has set before.
        let dry_run = self.apply::<K>(name, json!({}), PatchParams::apply("shoal-dry-run").dry_run());
        self.bounded(&self.describe::<K>(name), dry_run).await.map(drop)
    }

    /// A server-side apply. Unlike a POST it has the name in its path, so RBAC can limit what it creates by name.
    pub(crate) async fn apply<K>(&self, name: &str, mut content: Value, how: PatchParams) -> kube::Result<K>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()> + Clone + Debug + DeserializeOwned,
    {
        (content["apiVersion"], content["kind"]) = (json!(K::api_version(&())), json!(K::kind(&())));
        content["metadata"]["name"] = json!(name);
        self.api().patch(name, &how, &Patch::Apply(content)).await
    }

    fn api<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    /// Reads whatever is at `path`, if anything.
    pub(crate) async fn fetch(&self, path: &str, what: &str) -> Result<Option<Value>, ClusterError> {
        let fetch = async {
            match self.send(Method::GET, path, None).await {
                Err(kube::Error::Api(status)) if status.is_not_found() => Ok(None),
                other => other.map(Some),
            }
        };
        self.bounded(what, fetch).await
    }

    pub(crate) async fn send(&self, method: Method, path: &str, body: Option<&Value>) -> kube::Result<Value> {
        let request = http::Request::builder().method(method).uri(path).header(CONTENT_TYPE, "application/json");
        let body = body.map(|body| body.to_string().into_bytes()).unwrap_or_default();
        self.client.request(request.body(body).map_err(kube::Error::HttpError)?).await
    }

    fn describe<K: Resource<DynamicType = ()>>(&self, name: &str) -> String {
        format!("{} {}/{name}", K::kind(&()), self.namespace)
    }

    pub(crate) async fn bounded<T>(
        &self,
        what: &str,
        call: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, ClusterError> {
        let Ok(result) = tokio::time::timeout(self.timeout, call).await else {
            return Err(ClusterError::Unavailable(what.into(), format!("no answer within {:?}", self.timeout)));
        };
        result.map_err(|error| match error {
            kube::Error::Api(status) => match status.code {
                409 => ClusterError::Conflict(what.into()),
                401 | 403 => ClusterError::Refused(what.into(), status.message),
                _ => ClusterError::Failed(what.into(), status.message),
            },
            other => ClusterError::Unavailable(what.into(), root_cause(&other)),
        })
    }
}
