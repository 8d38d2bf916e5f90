//! What the pods of an Indexed Job carry: their index, and how often it has failed before them.

use serde_json::{Value, json};
use shoal_runtime::{
    Result, Text,
    kinds::{FailureAction, Job, Pod},
};
use smol_str::{ToSmolStr, format_smolstr};

use super::policy;
use crate::workloads::new_pod::{COMPLETION_INDEX, NewPod};

const INDEX_VARIABLE: &str = "JOB_COMPLETION_INDEX";
const COUNTED_FAILURES: &str = "batch.kubernetes.io/job-index-failure-count";
const IGNORED_FAILURES: &str = "batch.kubernetes.io/job-index-ignored-failure-count";

/// A longer prefix of a generated name is cut, and would lose the index.
const MAX_PREFIX: usize = 58;

/// The pod's index, if the Job is Indexed and has that index.
pub(super) fn index_of(job: &Job, pod: &Pod) -> Option<u32> {
    let count = job.index_count()?;
    pod.meta.annotations.get(COMPLETION_INDEX)?.parse().ok().filter(|&index| index < count)
}

/// How many of an index's pods have failed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct FailureCounts {
    pub counted: u32,
    /// Those that the failure policy ignores. They lengthen the back-off, but do not use up the limit.
    pub ignored: u32,
}

impl FailureCounts {
    /// The failures that preceded `pod`.
    pub fn before(pod: &Pod) -> Self {
        let read = |key| pod.meta.annotations.get(key)?.parse::<i32>().ok()?.try_into().ok();
        Self { counted: read(COUNTED_FAILURES).unwrap_or(0), ignored: read(IGNORED_FAILURES).unwrap_or(0) }
    }

    /// The failures up to that of `pod`.
    pub fn including(job: &Job, pod: &Pod) -> Self {
        let Self { counted, ignored } = Self::before(pod);
        match policy::action(job, pod) {
            FailureAction::Ignore => Self { counted, ignored: ignored + 1 },
            _ => Self { counted: counted + 1, ignored },
        }
    }

    pub fn total(self) -> u32 {
        self.counted + self.ignored
    }
}

/// One pod's place in an Indexed Job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Assignment {
    pub index: u32,
    /// Only with a back-off limit per index.
    pub failures: Option<FailureCounts>,
}

impl Assignment {
    pub fn apply(self, job: &Job, mut pod: NewPod) -> Result<NewPod> {
        let meta = &mut pod.meta;
        meta.generate_name = name_prefix(&job.meta.name, self.index);
        meta.labels.insert(COMPLETION_INDEX, self.index.to_smolstr());
        meta.annotations.insert(COMPLETION_INDEX, self.index.to_smolstr());
        if let Some(FailureCounts { counted, ignored }) = self.failures {
            meta.annotations.insert(COUNTED_FAILURES, counted.to_smolstr());
            if ignored > 0 {
                meta.annotations.insert(IGNORED_FAILURES, ignored.to_smolstr());
            }
        }
        pod.edit_spec(|spec| {
            spec["hostname"] = json!(format!("{}-{}", job.meta.name, self.index));
            for list in ["initContainers", "containers"] {
                spec.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten().for_each(add_index_variable);
            }
        })?;
        Ok(pod)
    }
}

fn name_prefix(job: &str, index: u32) -> Text {
    let suffix = format_smolstr!("-{index}-");
    job.chars().take(MAX_PREFIX - suffix.len()).chain(suffix.chars()).collect()
}

fn add_index_variable(container: &mut Value) {
    let source = json!({"fieldRef": {"fieldPath": format!("metadata.labels['{COMPLETION_INDEX}']")}});
    let variable = json!({"name": INDEX_VARIABLE, "valueFrom": source});
    match &mut container["env"] {
        Value::Array(variables) if variables.iter().any(|own| own["name"] == INDEX_VARIABLE) => {}
        Value::Array(variables) => variables.push(variable),
        absent => *absent = json!([variable]),
    }
}
