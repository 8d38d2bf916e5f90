//! Reads and conditional writes of a Lease, in the form that client-go's leader election gives it.

use std::time::Duration;

use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime};
use serde_json::{Value, json};
use shoal_sharding::{LeaseRecord, LeaseUpdate, ManagerLeaseRecord, OutageHistory};

use super::{ClusterError, Directory};

/// Where stock keeps its Lease.
pub const MANAGER_NAMESPACE: &str = "kube-system";

/// Where the fleet keeps its [`OutageHistory`]. Stock leaves annotations as they are.
const HISTORY_ANNOTATION: &str = "shoal.dev/custody";

/// How often the fleet has written the Lease. A restore of etcd sets that back, which the resourceVersion need not show:
/// `--bump-revision` moves versions forward, and the first renewal hides the Lease's old one.
const WRITES_ANNOTATION: &str = "shoal.dev/writes";

/// The fingerprint of the CA that the leader serves, on the coordinator Lease.
const CA_ANNOTATION: &str = "shoal.dev/ca";

/// What a manager Lease is called within a fleet: `NAMESPACE/NAME`, or just `NAME` in stock's namespace.
pub fn manager_lease_key(namespace: &str, name: &str) -> String {
    if namespace == MANAGER_NAMESPACE { name.into() } else { format!("{namespace}/{name}") }
}

/// The namespace and the name in a [`manager_lease_key`].
pub fn split_manager_lease_key(key: &str) -> (&str, &str) {
    key.split_once('/').unwrap_or((MANAGER_NAMESPACE, key))
}

/// One Lease.
#[derive(Clone)]
pub struct LeaseHandle {
    directory: Directory,
    name: String,
}

/// A Lease as it was read or written.
#[derive(Clone, Debug)]
pub struct StoredLease {
    /// What it says.
    pub record: LeaseRecord,
    version: String,
    transitions: i32,
    history: OutageHistory,
    writes: Option<u64>,
    ca: Option<String>,
}

impl StoredLease {
    /// Its resourceVersion.
    pub fn version(&self) -> &str {
        &self.version
    }

    /// How often a fleet has written it, if one has.
    pub fn writes(&self) -> Option<u64> {
        self.writes
    }

    /// The fingerprint of the CA that a leader has last recorded here.
    pub fn ca(&self) -> Option<&str> {
        self.ca.as_deref()
    }

    /// All that decides what to do with a manager Lease.
    pub fn manager_record(&self) -> ManagerLeaseRecord {
        ManagerLeaseRecord { record: self.record.clone(), transitions: self.transitions, history: self.history }
    }
}

impl LeaseHandle {
    pub(crate) fn new(directory: Directory, name: String) -> Self {
        Self { directory, name }
    }

    /// Reads the Lease, if there is one.
    pub async fn read(&self) -> Result<Option<StoredLease>, ClusterError> {
        Ok(self.directory.read::<Lease>(&self.name).await?.map(StoredLease::from))
    }

    /// Takes or renews the Lease for `holder`, if it is still as it was `seen`.
    pub async fn hold(
        &self,
        seen: Option<&StoredLease>,
        holder: &str,
        duration: Duration,
    ) -> Result<StoredLease, ClusterError> {
        self.write(seen, holder, duration, json!({})).await
    }

    /// The same for a manager Lease, with a note for whoever leads next.
    pub async fn hold_noting(
        &self,
        seen: Option<&StoredLease>,
        hold: &LeaseUpdate,
    ) -> Result<StoredLease, ClusterError> {
        self.write(seen, &hold.holder, hold.duration, json!({HISTORY_ANNOTATION: json!(hold.history).to_string()}))
            .await
    }

    async fn write(
        &self,
        seen: Option<&StoredLease>,
        holder: &str,
        duration: Duration,
        mut annotations: Value,
    ) -> Result<StoredLease, ClusterError> {
        let now = MicroTime(shoal_seams::now());
        let seconds = duration.as_millis().div_ceil(1000) as u64;
        let mut spec = json!({"holderIdentity": holder, "leaseDurationSeconds": seconds, "renewTime": now});
        if seen.is_none_or(|seen| seen.record.holder != holder) {
            spec["acquireTime"] = json!(now);
            spec["leaseTransitions"] = json!(seen.map_or(0, |seen| seen.transitions.saturating_add(1)));
        }
        let writes = seen.and_then(StoredLease::writes).unwrap_or(0).saturating_add(1);
        annotations[WRITES_ANNOTATION] = json!(writes.to_string());
        let version = seen.map(|seen| seen.version.as_str());
        self.directory
            .write::<Lease>(&self.name, version, json!({"metadata": {"annotations": annotations}, "spec": spec}))
            .await
            .map(StoredLease::from)
    }

    /// Records the fingerprint of a CA, if the Lease is still as it was `seen`.
    pub async fn record_ca(&self, seen: &StoredLease, fingerprint: &str) -> Result<(), ClusterError> {
        let content = json!({"metadata": {"annotations": {CA_ANNOTATION: fingerprint}}});
        self.directory.write::<Lease>(&self.name, Some(&seen.version), content).await.map(drop)
    }

    /// Gives up the Lease, if it is still as it was `seen`.
    pub async fn release(&self, seen: &StoredLease) -> Result<(), ClusterError> {
        let content = json!({"spec": {"holderIdentity": ""}});
        self.directory.write::<Lease>(&self.name, Some(&seen.version), content).await.map(drop)
    }
}

impl From<Lease> for StoredLease {
    fn from(lease: Lease) -> Self {
        let spec = lease.spec.unwrap_or_default();
        let seconds = spec.lease_duration_seconds.and_then(|seconds| seconds.try_into().ok()).unwrap_or(0);
        let annotations = lease.metadata.annotations.unwrap_or_default();
        Self {
            writes: annotations.get(WRITES_ANNOTATION).and_then(|writes| writes.parse().ok()),
            ca: annotations.get(CA_ANNOTATION).cloned(),
            history: annotations
                .get(HISTORY_ANNOTATION)
                .and_then(|history| serde_json::from_str(history).ok())
                .unwrap_or_default(),
            record: LeaseRecord {
                holder: spec.holder_identity.unwrap_or_default(),
                renewal: spec.renew_time.map_or(0, |time| time.0.as_microsecond()),
                duration: Duration::from_secs(seconds),
            },
            version: lease.metadata.resource_version.unwrap_or_default(),
            transitions: spec.lease_transitions.unwrap_or(0),
        }
    }
}
