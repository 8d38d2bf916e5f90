//! `shoal locate`: from a kind, spelled in any way that kubectl accepts, and a name, to a slot and its worker.
//!
//! The object need not exist. Only in a split namespace is it read, since its owners can then decide its slot.

use std::str::FromStr;

use anyhow::{Result, anyhow};
use clap::Args;
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};
use shoal_api::{ClusterError, root_cause, v1};

use super::{Format, Remote, remote::bounded, views::LocationView};
use crate::flags::{self, FleetFlags};

const NAMESPACE: &str = "Namespace";

/// The object that a command is about.
#[derive(Args)]
pub struct Subject {
    /// The object, such as namespace/shop or deployment/web
    #[arg(value_name = "KIND/NAME")]
    target: Target,
    /// The object's namespace
    #[arg(long = "in", value_name = "NAMESPACE", default_value = "default", value_parser = flags::namespace)]
    within: String,
}

/// A [`Subject`] whose kind the server knows.
pub(super) struct Object {
    pub resource: ApiResource,
    /// Empty if the kind has none.
    pub namespace: String,
    pub name: String,
}

#[derive(Clone)]
struct Target {
    kind: String,
    name: String,
}

impl FromStr for Target {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // The name may become part of a URL.
        let plain = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || "-._:".contains(c));
        match text.split_once('/') {
            Some((kind, name)) if !kind.is_empty() && !name.trim_matches('.').is_empty() && plain(name) => {
                Ok(Self { kind: kind.to_lowercase(), name: name.into() })
            }
            _ => Err("use KIND/NAME, such as namespace/shop or deployment/web"),
        }
    }
}

pub async fn locate(fleet: &FleetFlags, subject: &Subject, format: Format) -> Result<()> {
    let mut remote = Remote::new(fleet).await?;
    let location = bounded(async {
        let object = subject.resolve(&remote).await?;
        object.locate(&mut remote).await?.ok_or_else(|| {
            anyhow!("{} are in no namespace, so roles serve them: see `shoal workers`", object.resource.plural)
        })
    });
    format.print(&location.await?)
}

impl Subject {
    pub(super) async fn resolve(&self, remote: &Remote) -> Result<Object> {
        let Target { kind, name } = &self.target;
        let (resource, is_namespaced) = match kind.as_str() {
            "namespace" | "namespaces" | "ns" => {
                flags::namespace(name).map_err(|cure| anyhow!("{name:?} is no namespace's name: {cure}"))?;
                (ApiResource::from_gvk(&GroupVersionKind::gvk("", "v1", NAMESPACE)), false)
            }
            _ => resolve(&remote.client.kube(), kind).await?,
        };
        let namespace = if is_namespaced { self.within.clone() } else { String::new() };
        Ok(Object { resource, namespace, name: name.clone() })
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

    /// Its slot, unless it is neither a Namespace nor in one.
    pub async fn locate(&self, remote: &mut Remote) -> Result<Option<LocationView>> {
        let Self { resource: ApiResource { group, kind, .. }, name, .. } = self;
        let namespace = match self.namespace.as_str() {
            "" if group.is_empty() && kind == NAMESPACE => name.clone(),
            "" => return Ok(None),
            namespace => namespace.to_owned(),
        };
        let object = v1::ObjectName { group: group.clone(), kind: kind.clone(), name: name.clone() };
        let mut request = v1::LocateRequest { object: Some(object), namespace, owners: Vec::new() };
        let mut location = remote.ask(async |admin| admin.locate(request.clone()).await).await?;
        if location.split && !self.namespace.is_empty() {
            request.owners = owners(self.api(remote), name).await?;
            location = remote.ask(async |admin| admin.locate(request.clone()).await).await?;
        }
        let v1::Location { slot, split, status, reason } = location;
        let v1::ShardStatus { worker, state, .. } = status.unwrap_or_default();
        Ok(Some(LocationView {
            object: self.title(),
            namespace: request.namespace,
            slot,
            worker,
            state,
            split,
            reason,
        }))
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

async fn owners(api: Api<DynamicObject>, name: &str) -> Result<Vec<v1::Owner>> {
    let object = api.get_metadata_opt(name).await.map_err(|error| {
        anyhow!("cannot read {name:?}, whose owners decide its slot: {}; check your rights", root_cause(&error))
    })?;
    let references = object.and_then(|object| object.metadata.owner_references).unwrap_or_default();
    let owners = references.into_iter().map(|owner| {
        let group = owner.api_version.split_once('/').map_or("", |(group, _)| group).to_owned();
        let object = v1::ObjectName { group, kind: owner.kind, name: owner.name };
        v1::Owner { object: Some(object), controller: owner.controller == Some(true) }
    });
    Ok(owners.collect())
}
