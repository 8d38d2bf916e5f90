//! `shoal locate`: from an object to a slot and its worker.
//!
//! The object need not exist. Only in a split namespace is it read, since its owners can then decide its slot.

use anyhow::{Result, anyhow};
use kube::{
    Api,
    api::{ApiResource, DynamicObject},
};
use shoal_api::{root_cause, v1};
use shoal_daemon::FleetFlags;

use super::{
    Format, Remote,
    remote::bounded,
    subject::{NAMESPACE, Object, Subject},
    views::LocationView,
};

pub async fn locate(fleet: &FleetFlags, subject: &Subject, format: Format) -> Result<()> {
    let (mut remote, object) = subject.find(fleet).await?;
    let roles = || anyhow!("{} are in no namespace, so roles serve them: see `shoal workers`", object.resource.plural);
    format.print(&bounded(object.locate(&mut remote)).await?.ok_or_else(roles)?)
}

impl Object {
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
