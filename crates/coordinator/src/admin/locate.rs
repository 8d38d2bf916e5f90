//! Which slot an object belongs to, and why.

use shoal_api::v1;
use shoal_sharding::{Class, Identity, OwnerIdentity};
use tonic::Status;

use super::View;
use crate::term::State;

pub(super) fn locate(state: &State, request: &v1::LocateRequest) -> Result<v1::Location, Status> {
    let v1::LocateRequest { object, namespace, owners } = request;
    let object = object.as_ref().filter(|_| !namespace.is_empty());
    let object = object.ok_or_else(|| Status::invalid_argument("an object and its namespace are needed"))?;
    let class = |object: &v1::ObjectName| Class::of(&object.group, &object.kind);
    let owners = owners.iter().filter_map(|owner| {
        let object = owner.object.as_ref()?;
        Some(OwnerIdentity { class: class(object), name: &object.name, controller: owner.controller })
    });
    let (layout, identity) =
        (state.leader.plan().layout(), Identity { class: class(object), namespace, name: &object.name, owners });
    let (split, reason) = (layout.is_split(namespace), layout.explain(&identity));
    let slot = layout.locate(identity).slot;
    Ok(v1::Location { slot: slot.0.into(), split, status: Some(View::of(state).shard(slot.into())), reason })
}
