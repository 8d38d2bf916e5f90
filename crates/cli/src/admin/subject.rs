//! The object that `shoal locate` or `shoal explain` is about, named in any way that kubectl accepts.

use anyhow::{Result, anyhow};
use clap::Args;
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};
use shoal_api::{ClusterError, Directory, root_cause};
use shoal_daemon::{FleetFlags, USUAL_NAMESPACE};

use super::{Remote, cluster::GET_TIMEOUT, remote::bounded};

pub(super) const NAMESPACE: &str = "Namespace";

const DEFAULT: &str = "default";
const USAGE: &str = "use KIND/NAME or KIND NAME, such as namespace/shop or deployment web";

#[derive(Args)]
pub struct Subject {
    /// The object, such as deployment/web, or only its kind
    #[arg(value_name = "KIND[/NAME]")]
    kind: String,
    /// The object's name, if the first word lacks it
    name: Option<String>,
    /// The object's namespace, where --namespace must name the fleet's [default: default]
    #[arg(long = "in", value_name = "NAMESPACE", value_parser = shoal_daemon::namespace)]
    within: Option<String>,
}

/// A [`Subject`] whose kind the server knows.
pub(super) struct Object {
    pub resource: ApiResource,
    /// Empty if the kind has none.
    pub namespace: String,
    pub name: String,
}

impl Subject {
    /// The kind, in lower case, and the name.
    pub fn words(&self) -> Result<(String, &str), &'static str> {
        let (kind, name) = match (self.kind.split_once('/'), &self.name) {
            (Some(both), None) => both,
            (None, Some(name)) => (self.kind.as_str(), name.as_str()),
            _ => return Err(USAGE),
        };
        // The name may become part of a URL.
        let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-._:".contains(c));
        let is_valid = is_plain && !kind.is_empty() && !name.trim_matches('.').is_empty();
        is_valid.then(|| (kind.to_lowercase(), name)).ok_or(USAGE)
    }

    /// Finds the fleet and the object.
    ///
    /// To every other command `--namespace` is the fleet's, and to kubectl it is the object's. What is there decides.
    pub(super) async fn find(&self, fleet: &FleetFlags) -> Result<(Remote, Object)> {
        let mut remote = Remote::new(fleet).await?;
        let given = fleet.namespace().filter(|_| self.within.is_none());
        let usual = fleet.directory_in(USUAL_NAMESPACE, &remote.client, GET_TIMEOUT);
        bounded(async move {
            let mut object = self.resolve(&remote, self.within.as_deref().unwrap_or(DEFAULT)).await?;
            let Some(given) = given else { return Ok((remote, object)) };
            let there = object.moved_to(given);
            if !has_fleet(&remote.directory).await? && has_fleet(&usual).await? {
                (remote.directory, object) = (usual, there);
            } else if !object.exists(&remote).await && there.exists(&remote).await {
                object = there;
            }
            Ok((remote, object))
        })
        .await
    }

    async fn resolve(&self, remote: &Remote, namespace: &str) -> Result<Object> {
        let (kind, name) = self.words().map_err(|usage| anyhow!(usage))?;
        let (resource, is_namespaced) = match kind.as_str() {
            "namespace" | "namespaces" | "ns" => {
                shoal_daemon::namespace(name).map_err(|cure| anyhow!("{name:?} is no namespace's name: {cure}"))?;
                (ApiResource::from_gvk(&GroupVersionKind::gvk("", "v1", NAMESPACE)), false)
            }
            _ => resolve(&remote.client.kube(), &kind).await?,
        };
        Ok(Object { resource, namespace: if is_namespaced { namespace } else { "" }.into(), name: name.into() })
    }
}

impl Object {
    pub fn api(&self, remote: &Remote) -> Api<DynamicObject> {
        match self.namespace.as_str() {
            "" => Api::all_with(remote.client.kube(), &self.resource),
            namespace => Api::namespaced_with(remote.client.kube(), namespace, &self.resource),
        }
    }

    /// As `KIND/NAME`.
    pub fn title(&self) -> String {
        format!("{}/{}", self.resource.kind.to_lowercase(), self.name)
    }

    /// Its namesake in `namespace`, or itself if its kind has none.
    fn moved_to(&self, namespace: &str) -> Self {
        let namespace = if self.namespace.is_empty() { "" } else { namespace };
        Self { resource: self.resource.clone(), namespace: namespace.into(), name: self.name.clone() }
    }

    /// As far as the user may know.
    async fn exists(&self, remote: &Remote) -> bool {
        self.api(remote).get_metadata(&self.name).await.is_ok()
    }
}

/// Whether the user can see a fleet there, with a leader or without.
async fn has_fleet(directory: &Directory) -> Result<bool, ClusterError> {
    match directory.coordinator_lease().read().await {
        Err(ClusterError::Refused(..)) => Ok(false),
        lease => Ok(lease?.is_some()),
    }
}

/// The resource that `wanted` names, which is `NAME` or `NAME.GROUP`, and whether it is namespaced.
pub(super) async fn resolve(client: &kube::Client, wanted: &str) -> Result<(ApiResource, bool)> {
    let (core, others) =
        tokio::try_join!(client.list_core_api_versions_aggregated(), client.list_api_groups_aggregated())
            .map_err(|error| ClusterError::Unavailable("the list of kinds".into(), root_cause(&error)))?;
    let (name, wanted_group) = wanted.split_once('.').map_or((wanted, None), |(name, group)| (name, Some(group)));
    for api in core.items.into_iter().chain(others.items) {
        let group = api.metadata.and_then(|metadata| metadata.name).unwrap_or_default();
        for version in api.versions.into_iter().filter(|_| wanted_group.is_none_or(|wanted| wanted == group)) {
            for resource in version.resources {
                let kind = resource.response_kind.and_then(|kind| kind.kind).unwrap_or_default();
                let plural = resource.resource.unwrap_or_default();
                if [&plural, &kind.to_lowercase()].into_iter().chain(&resource.short_names).any(|known| known == name) {
                    let namespaced = resource.scope.as_deref() == Some("Namespaced");
                    let gvk = GroupVersionKind::gvk(&group, version.version.as_deref().unwrap_or_default(), &kind);
                    return Ok((ApiResource::from_gvk_with_plural(&gvk, &plural), namespaced));
                }
            }
        }
    }
    Err(anyhow!("the cluster has no kind called {wanted:?}: see `kubectl api-resources`"))
}

#[test]
fn an_object_is_one_word_or_two() {
    let words = |kind: &str, name: Option<&str>| {
        let subject = Subject { kind: kind.into(), name: name.map(Into::into), within: None };
        subject.words().map(|(kind, name)| format!("{kind} {name}")).ok()
    };
    assert_eq!(words("Deploy/web", None).as_deref(), Some("deploy web"));
    assert_eq!(words("deploy", Some("web")).as_deref(), Some("deploy web"));
    for (kind, name) in [("deploy", None), ("deploy/a", Some("b")), ("/a", None), ("a/..", None), ("a", Some("b/c"))] {
        assert_eq!(words(kind, name), None, "{kind} {name:?}");
    }
}
