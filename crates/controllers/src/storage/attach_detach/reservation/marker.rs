//! The record of a reservation while Events cannot be stored: a VolumeAttachment that no driver serves.
//!
//! Stock's account may create and delete that kind, but not update it. So a marker is never renewed, and the `storage`
//! role removes old ones. It names no real Node or volume, so nothing counts it as an attachment.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::json;
use shoal_runtime::{
    Cache, Change, Context, Controller, Deletion, Meta, ObjectKey, Priority, Registration, Result, Role, Scope, Text,
    kinds::VolumeAttachment,
};

use super::{LIFETIME, record_name, time_left};
use crate::{requests::WithSpec, storage::attach_detach::ACCOUNT};

/// For how long its holder may begin an attach. That leaves time to wait out an Event that cannot be read.
const USABLE: Duration = Duration::from_secs(180);

/// Until every cache shows the attachment, only the marker leads to it. The API server keeps an Event for as long.
const RETENTION: Duration = Duration::from_secs(60 * 60);

const ATTACHER: &str = "reservation.shoal.dev";
const LABEL: &str = "shoal.dev/reservation";
const NODE: &str = "shoal.dev/node";
const HOLDER: &str = "shoal.dev/holder";
const SINCE: &str = "shoal.dev/since";

pub(super) struct Marker {
    pub meta: Meta,
    pub node: Text,
    /// The key that made it, and that key's shard.
    pub holder: Text,
    since: Timestamp,
}

impl Marker {
    pub(super) fn key(disk: &str) -> ObjectKey {
        ObjectKey::cluster_scoped(record_name(disk))
    }

    /// One that is damaged has long expired.
    pub(super) fn new(meta: &Meta) -> Self {
        let note = |key| meta.annotations.get(key).unwrap_or_default();
        let since = note(SINCE).parse().unwrap_or_default();
        Self { meta: meta.clone(), node: note(NODE).into(), holder: note(HOLDER).into(), since }
    }

    /// A disk's marker, as the server has it now.
    pub(super) async fn read(disk: &str, cx: &Context) -> Result<Option<Self>> {
        Ok(cx.api::<VolumeAttachment>().get(&Self::key(disk)).await?.map(|stored| Self::new(&stored.meta)))
    }

    /// Marks a disk for a node, unless it has a marker.
    pub(super) async fn make(disk: &str, node: &str, holder: &str, cx: &Context) -> Result<Self> {
        let meta = describe(disk, node, holder, cx.now());
        let spec = json!({"attacher": ATTACHER, "nodeName": meta.name, "source": {"persistentVolumeName": meta.name}});
        let api = cx.api::<VolumeAttachment>().with_priority(Priority::Urgent);
        Ok(Self::new(&api.create(meta, &WithSpec { spec }).await?.meta))
    }

    pub(super) async fn remove(&self, cx: &Context) -> Result {
        cx.api::<VolumeAttachment>().delete(&self.meta, Deletion::default()).await
    }

    /// Whether `holder` may begin an attach to `node` under it.
    pub(super) fn admits(&self, holder: &str, node: &str, now: Timestamp) -> bool {
        self.holder == holder && self.node == node && time_left(USABLE, self.since, now).is_some()
    }

    /// Whether an attach under it may yet land.
    pub(super) fn is_in_force(&self, now: Timestamp) -> bool {
        time_left(USABLE + LIFETIME, self.since, now).is_some()
    }

    /// Whether `holder` has to wait. As with an Event, its own does not block it.
    pub(super) fn excludes(&self, holder: &str, now: Timestamp) -> bool {
        self.holder != holder && self.is_in_force(now)
    }
}

fn describe(disk: &str, node: &str, holder: &str, now: Timestamp) -> Meta {
    Meta {
        name: record_name(disk),
        labels: [(LABEL, "")].into_iter().collect(),
        annotations: [(NODE, node), (HOLDER, holder), (SINCE, &now.to_string())].into_iter().collect(),
        ..Meta::default()
    }
}

pub(in crate::storage::attach_detach) fn register_expiry() -> Registration {
    Registration::new(|setup| Expiry {
        attachments: setup.watch(|change: Change<&VolumeAttachment>, keys| {
            keys.add_all(change.after().filter(|it| it.spec.attacher == ATTACHER).map(|marker| marker.meta.key()));
        }),
    })
}

struct Expiry {
    attachments: Cache<VolumeAttachment>,
}

impl Controller for Expiry {
    const NAME: &'static str = "persistentvolume-attach-detach-markers";
    const ACCOUNT: Option<&'static str> = Some(ACCOUNT);
    const SCOPE: Scope = Scope::Role(Role::Storage);

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let Some(marker) = self.attachments.get(key).map(|stored| Marker::new(&stored.meta)) else { return Ok(()) };
        match time_left(RETENTION, marker.since, cx.now()) {
            Some(time_left) => cx.wake_after(time_left),
            None => marker.remove(cx).await?,
        }
        Ok(())
    }
}

#[test]
fn a_marker_excludes_others_until_the_last_attach_that_it_admits_has_landed() {
    let second = |second| Timestamp::from_second(second).unwrap();
    let marker = Marker::new(&describe("disk", "a", "7/shop", second(1000)));
    assert_eq!([1179, 1181].map(|now| marker.admits("7/shop", "a", second(now))), [true, false]);
    assert!(!marker.admits("7/shop", "b", second(1001)) && !marker.admits("9/blog", "a", second(1001)));
    assert_eq!([999, 1299, 1301, 0].map(|now| marker.excludes("9/blog", second(now))), [true, true, false, false]);
    assert!(!marker.excludes("7/shop", second(1001)) && !Marker::new(&Meta::default()).is_in_force(second(1001)));
}
