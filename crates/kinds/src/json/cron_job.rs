//! The CronJob.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize, de::IgnoredAny};

use crate::{Meta, Object, Opaque, Resource, Text, Uid, api_struct};

#[derive(Clone, Debug, Default, Deserialize, Object, Resource)]
#[serde(from = "Stored")]
#[resource(namespaced("batch", "v1", "CronJob", "cronjobs"))]
pub struct CronJob {
    pub meta: Meta,
    pub spec: CronJobSpec,
    pub status: CronJobStatus,
    /// `None` if the schedule is the one that it was created with, or nothing tells.
    pub schedule_edit: Option<ScheduleEdit>,
}

/// When the schedule or its zone last changed, by the `managedFields`. Those have one time for each field manager: that
/// of its last change to any field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScheduleEdit {
    /// Its manager has set nothing else.
    At(Timestamp),
    /// Its manager has other fields too, and the change may have been to those.
    Possibly(Timestamp),
}

#[api_struct]
struct Stored {
    metadata: StoredMeta,
    spec: CronJobSpec,
    status: CronJobStatus,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredMeta {
    #[serde(flatten)]
    meta: Meta,
    #[serde(default)]
    managed_fields: Vec<ManagedFields>,
}

#[api_struct]
struct ManagedFields {
    time: Option<Timestamp>,
    /// The first two levels, such as `f:spec` and `f:schedule`.
    fields_v1: BTreeMap<Text, BTreeMap<Text, IgnoredAny>>,
}

impl From<Stored> for CronJob {
    fn from(Stored { metadata: StoredMeta { meta, managed_fields }, spec, status }: Stored) -> Self {
        Self { schedule_edit: ScheduleEdit::of(&meta, &managed_fields), meta, spec, status }
    }
}

impl ScheduleEdit {
    pub fn time(self) -> Timestamp {
        let (Self::At(time) | Self::Possibly(time)) = self;
        time
    }

    fn of(meta: &Meta, managers: &[ManagedFields]) -> Option<Self> {
        let is_schedule = |field: &Text| matches!(field.as_str(), "f:schedule" | "f:timeZone");
        let (mut alone, mut among_others, mut spec_managers) = (None, None, 0);
        for ManagedFields { time, fields_v1: fields } in managers {
            let Some(spec) = fields.get("f:spec") else { continue };
            spec_managers += 1;
            if fields.len() == 1 && spec.keys().all(is_schedule) {
                alone = alone.max(*time);
            } else if spec.keys().any(is_schedule) {
                among_others = among_others.max(*time);
            }
        }
        // Each manager of the spec accounts for one generation. With none to spare, the creator has written only once.
        let is_as_created =
            meta.generation == 1 || (meta.generation <= spec_managers && among_others <= meta.creation_timestamp);
        match (alone, among_others) {
            (Some(time), _) => Some(Self::At(time)),
            (None, Some(time)) if !is_as_created => Some(Self::Possibly(time)),
            (None, _) => None,
        }
    }
}

#[api_struct(derive(Clone, Debug))]
pub struct CronJobSpec {
    pub schedule: Text,
    pub time_zone: Option<Text>,
    pub starting_deadline_seconds: Option<i64>,
    pub concurrency_policy: ConcurrencyPolicy,
    pub suspend: bool,
    pub successful_jobs_history_limit: Option<usize>,
    pub failed_jobs_history_limit: Option<usize>,
    pub job_template: JobTemplate,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum ConcurrencyPolicy {
    Forbid,
    Replace,
    #[default]
    #[serde(other)]
    Allow,
}

#[api_struct(derive(Clone, Debug))]
pub struct JobTemplate {
    pub meta: Meta,
    pub spec: Opaque<IgnoredAny>,
}

#[api_struct(derive(Clone, Debug, PartialEq, Eq, Serialize))]
pub struct CronJobStatus {
    pub active: Vec<JobReference>,
    pub last_schedule_time: Option<Timestamp>,
    pub last_successful_time: Option<Timestamp>,
}

/// An entry of `status.active`.
#[api_struct(derive(Clone, Debug, PartialEq, Eq, Serialize))]
pub struct JobReference {
    pub api_version: Text,
    pub kind: Text,
    pub namespace: Text,
    pub name: Text,
    pub uid: Uid,
    pub resource_version: Text,
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::{ScheduleEdit::*, *};

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    /// Each manager is the second of its last change, and its fields. The CronJob was created at 0.
    fn edit(generation: i64, managers: &[(i64, &str)]) -> Option<ScheduleEdit> {
        let manager = |&(second, fields): &(i64, &str)| {
            let spec: Value = fields.split(' ').map(|field| (format!("f:{field}"), json!({}))).collect();
            json!({"time": at(second), "fieldsV1": {"f:spec": spec}})
        };
        let managers: Vec<_> = managers.iter().map(manager).collect();
        let metadata = json!({"generation": generation, "creationTimestamp": at(0), "managedFields": managers});
        serde_json::from_str::<CronJob>(&json!({"metadata": metadata}).to_string()).unwrap().schedule_edit
    }

    #[test]
    fn the_managed_fields_date_the_schedule() {
        assert_eq!(edit(1, &[(5, "schedule jobTemplate")]), None);
        assert_eq!(edit(2, &[(0, "schedule jobTemplate"), (5, "suspend")]), None);
        assert_eq!(edit(2, &[(5, "schedule jobTemplate")]), Some(Possibly(at(5))));
        assert_eq!(edit(3, &[(9, "timeZone jobTemplate"), (5, "schedule")]), Some(At(at(5))));
        assert_eq!(edit(2, &[]), None);
    }
}
