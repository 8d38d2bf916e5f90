//! Takes out of StorageVersions the entries of API servers that have gone, and deletes one that has none left.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use shoal_runtime::{
    Cache, Change, Context, Controller, Deletion, Meta, Object, ObjectKey, Opaque, Registration, Resource, Result,
    Role, Scope, Text, Truth, api_struct,
    kinds::{Lease, StandardCondition},
};

const AGREEMENT: &str = "AllEncodingVersionsEqual";

pub(crate) fn register() -> Registration {
    Registration::new(|setup| {
        let versions = setup.watch_primary::<StorageVersion>();
        let leases = setup.watch_with(&versions, |versions, change: Change<&SystemLease>, keys| {
            if change.before().is_some_and(SystemLease::is_server)
                && !change.after().is_some_and(SystemLease::is_server)
            {
                keys.add_all(versions.all().iter().map(|version| version.metadata.key()));
            }
        });
        Collector { versions, leases }
    })
}

struct Collector {
    versions: Cache<StorageVersion>,
    leases: Cache<SystemLease>,
}

impl Controller for Collector {
    const NAME: &'static str = "storageversion-garbage-collector";
    const ACCOUNT: Option<&'static str> = Some("storage-version-garbage-collector");
    const SCOPE: Scope = Scope::Role(Role::Housekeeping);

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let Some(version) = self.versions.get(key) else { return Ok(()) };
        let mut living = Vec::new();
        for entry in &version.status.storage_versions {
            if self.lives(&entry.server, cx).await? {
                living.push(entry.clone());
            }
        }
        let (api, meta) = (cx.api::<StorageVersion>(), &version.metadata);
        if living.len() == version.status.storage_versions.len() || (living.is_empty() && meta.is_terminating()) {
            Ok(())
        } else if living.is_empty() {
            api.delete(meta, Deletion { only_if_unchanged: true, ..Deletion::default() }).await
        } else {
            api.update_status(meta, &version.status.of(living, meta.generation, cx.now())).await.map(drop)
        }
    }
}

impl Collector {
    /// A server that has just started may have its entries in the cache before its Lease.
    async fn lives(&self, server: &Text, cx: &Context) -> Result<bool> {
        let key = ObjectKey::new("kube-system", server.clone());
        Ok(self.leases.get(&key).is_some_and(|lease| lease.is_server())
            || cx.api::<SystemLease>().get(&key).await?.is_some_and(|lease| lease.is_server()))
    }
}

#[api_struct(derive(Object, Resource))]
#[resource(cluster_scoped("internal.apiserver.k8s.io", "v1alpha1", "StorageVersion", "storageversions"), optional)]
struct StorageVersion {
    metadata: Meta,
    status: Status,
}

#[api_struct(derive(Serialize))]
struct Status {
    storage_versions: Vec<Opaque<Entry>>,
    common_encoding_version: Option<Text>,
    conditions: Vec<StandardCondition>,
}

#[api_struct(derive(Clone))]
struct Entry {
    #[serde(rename = "apiServerID")]
    server: Text,
    encoding_version: Text,
}

impl Status {
    /// What this becomes when only `entries` are left.
    fn of(&self, entries: Vec<Opaque<Entry>>, observed_generation: i64, now: Timestamp) -> Self {
        let first = entries.first().map(|entry| entry.encoding_version.clone());
        let common = first.filter(|first| entries.iter().all(|entry| entry.encoding_version == *first));
        let (reason, message) = match common {
            Some(_) => ("CommonEncodingVersionSet", "Common encoding version set"),
            None => ("CommonEncodingVersionUnset", "Common encoding version unset"),
        };
        let (old, mut conditions): (Vec<_>, Vec<_>) =
            self.conditions.iter().cloned().partition(|it| it.name == AGREEMENT);
        let status = Truth::from(common.is_some());
        let unchanged = old.first().filter(|old| old.status == status && common == self.common_encoding_version);
        conditions.push(StandardCondition {
            name: AGREEMENT.into(),
            status,
            reason: reason.into(),
            message: message.into(),
            observed_generation,
            last_transition_time: unchanged.map_or(Some(now), |old| old.last_transition_time),
        });
        Self { storage_versions: entries, common_encoding_version: common, conditions }
    }
}

#[derive(Deserialize, Object, Resource)]
#[resource(kind = Lease::KIND, field_selector = "metadata.namespace=kube-system")]
struct SystemLease {
    metadata: Meta,
}

impl SystemLease {
    fn is_server(&self) -> bool {
        self.metadata.labels.get("apiserver.kubernetes.io/identity") == Some("kube-apiserver")
    }
}
