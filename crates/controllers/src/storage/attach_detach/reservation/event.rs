//! The usual record of a reservation: an Event, which the server expires, so that nothing is left behind.

use std::time::Duration;

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use shoal_runtime::{Context, Meta, Object, ObjectKey, Priority, Resource, Result, Text, api_struct};
use smol_str::format_smolstr;

use super::{LIFETIME, record_name, time_left};
use crate::storage::attach_detach::ACCOUNT;

const NAMESPACE: &str = "kube-system";
const RESERVE: &str = "Reserve";
const RELEASE: &str = "Release";

#[derive(Debug, Default, Deserialize, Object, Resource)]
#[serde(default, rename_all = "camelCase")]
#[resource(namespaced("", "v1", "Event", "events"))]
pub(in crate::storage::attach_detach) struct Reservation {
    #[serde(rename = "metadata")]
    meta: Meta,
    involved_object: NodeReference,
    /// The key that made it, and that key's shard.
    #[serde(rename = "reportingInstance")]
    holder: Text,
    event_time: Option<Timestamp>,
    action: Text,
    message: Text,
}

#[api_struct(derive(Debug))]
struct NodeReference {
    name: Text,
}

fn key_of(disk: &str) -> ObjectKey {
    ObjectKey::new(NAMESPACE, record_name(disk))
}

impl Reservation {
    /// The last reservation of a disk, as the server has it now.
    pub(super) async fn read(disk: &str, cx: &Context) -> Result<Option<Self>> {
        cx.api::<Self>().get(&key_of(disk)).await
    }

    /// Reserves a disk for a node, unless someone else has since `last` was read.
    pub(super) async fn make(disk: &str, node: &Text, holder: Text, last: Option<Self>, cx: &Context) -> Result<Self> {
        let mut reservation = Self {
            meta: Meta::default(),
            involved_object: NodeReference { name: node.clone() },
            holder,
            event_time: Some(cx.now()),
            action: RESERVE.into(),
            // The server takes 1 kB, and a character has up to four bytes.
            message: format_smolstr!("Volume {disk:.200} goes to this node"),
        };
        let (api, fields) = (cx.api::<Self>().with_priority(Priority::Urgent), reservation.fields());
        let ObjectKey { namespace, name } = key_of(disk);
        let stored = match last {
            Some(last) => api.update(&last.meta, &fields).await?,
            None => api.create(Meta { namespace, name, ..Meta::default() }, &fields).await?,
        };
        reservation.meta = stored.meta.clone();
        Ok(reservation)
    }

    /// Returns it while its holder has to remember it. One that is not needed any more is released, to spare the disk's
    /// next user the rest of its lifetime. Most expire while their pod runs, which saves that write.
    pub(super) async fn keep_if(self, is_needed: bool, cx: &Context) -> Option<Self> {
        let time_left = self.time_left(cx.now())?;
        if is_needed {
            cx.wake_after(time_left);
            return Some(self);
        }
        let released = Self { action: RELEASE.into(), ..self };
        if let Err(error) = cx.api::<Self>().update(&released.meta, &released.fields()).await {
            tracing::debug!(%error, "a disk's reservation was not released, and will expire");
        }
        None
    }

    pub(super) fn node(&self) -> &Text {
        &self.involved_object.name
    }

    /// For how much longer its holder's attach may land. `None` once it cannot.
    fn time_left(&self, now: Timestamp) -> Option<Duration> {
        time_left(LIFETIME, self.event_time?, now).filter(|_| self.action == RESERVE)
    }

    /// Whether `holder` has to wait. Its own reservation does not block it: it knows the outcome of its own writes, and
    /// the fence rejects those of its shard's previous owner.
    pub(super) fn excludes(&self, holder: &str, now: Timestamp) -> bool {
        self.holder != holder && self.time_left(now).is_some()
    }

    fn fields(&self) -> Value {
        json!({
            "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": self.node()},
            "type": "Normal",
            "reason": "VolumeReserved",
            "message": self.message,
            "action": self.action,
            "eventTime": self.event_time.map(|time| format!("{time:.6}")),
            "reportingComponent": ACCOUNT,
            "reportingInstance": self.holder,
        })
    }
}

#[test]
fn a_reservation_excludes_others_until_it_is_released_or_expires() {
    let second = |second| Timestamp::from_second(second).unwrap();
    let excludes = |action: &str, holder, now| {
        let (holder_of_it, event_time) = ("7/shop".into(), Some(second(1000)));
        let made = Reservation { holder: holder_of_it, action: action.into(), event_time, ..Reservation::default() };
        serde_json::from_value::<Reservation>(made.fields()).unwrap().excludes(holder, second(now))
    };
    assert_eq!([999, 1119, 1121, 0].map(|now| excludes(RESERVE, "9/blog", now)), [true, true, false, false]);
    assert!(!excludes(RESERVE, "7/shop", 1001) && !excludes(RELEASE, "9/blog", 1001));
}
