//! The Workload and the PodGroup that a Job calls for.

use serde_json::{Map, Value, json};
use shoal_runtime::{
    Kind, Meta, Opaque, OwnerReference, Resource, Result, Text,
    kinds::{
        Job,
        pod_group::{FIRST_VERSION, GroupTemplate, Workload},
    },
};
use smol_str::format_smolstr;

use crate::workloads::templates::spell_hash;

/// By this a Job's controller, such as a JobSet, names the template of its own Workload that the Job is to use.
const TEMPLATE_ANNOTATION: &str = "scheduling.k8s.io/group-template-name";

const MAX_NAME: usize = 253;
const MAX_LABEL: usize = 63;

/// How Jobs ask for a group. It goes by the server's API, as the two changed together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum GangApi {
    /// 1.36: an Indexed Job that runs all of its pods at once is a gang.
    Inferred,
    /// From 1.37: any Job has a group, as its `spec.scheduling` describes.
    Declared,
}

/// Where the template for a Job's group is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Source<'a> {
    /// In a Workload of its own.
    Own,
    /// In that of its controller. An empty name means the first.
    Parent { parent: &'a OwnerReference, template: &'a str },
}

impl GangApi {
    pub fn of(served: &Kind) -> Self {
        if served.version == FIRST_VERSION { Self::Inferred } else { Self::Declared }
    }

    /// `None` for a Job that gets no group from this controller.
    pub fn source(self, job: &Job) -> Option<Source<'_>> {
        if job.spec.template.spec.scheduling_group.is_some() {
            return None;
        }
        match (self, job.meta.controller()) {
            (Self::Inferred, _) => {
                (job.spec.parallelism > 1 && job.index_count() == Some(job.spec.parallelism)).then_some(Source::Own)
            }
            (Self::Declared, None) => Some(Source::Own),
            (Self::Declared, Some(parent)) => {
                job.meta.annotations.get(TEMPLATE_ANNOTATION).map(|template| Source::Parent { parent, template })
            }
        }
    }

    /// How many of the Job's pods must be scheduled together, if it is a gang.
    pub fn min_count(self, job: &Job) -> Option<u32> {
        let asked = match self {
            Self::Inferred => None,
            Self::Declared => job.spec.scheduling.as_ref()?.scheduling_policy.gang?.min_count,
        };
        Some(asked.unwrap_or(job.spec.parallelism).max(1))
    }

    /// The metadata and the other fields of the Job's own Workload.
    pub fn workload(self, job: &Job) -> Result<(Meta, Value)> {
        let policy = self.min_count(job).map_or(json!({"basic": {}}), |count| json!({"gang": {"minCount": count}}));
        let mut template = json!({"name": template_name(&job.meta.name), "schedulingPolicy": policy});
        if self == Self::Declared {
            copy(&job.spec.template.to_value()?["spec"], &["priorityClassName"], &mut template);
            if let Some(scheduling) = &job.spec.scheduling {
                let fields = ["schedulingConstraints", "disruptionMode", "resourceClaims"];
                copy(&scheduling.to_value()?, &fields, &mut template);
            }
        }
        // Stock hashes the UID as Go prints it.
        let name = name_with(&job.meta.name, &hash(&["(types.UID)", job.meta.uid.as_str()]));
        let reference = json!({"apiGroup": Job::KIND.group, "kind": Job::KIND.name, "name": job.meta.name});
        Ok((owned_by(job, name), json!({"spec": {"controllerRef": reference, "podGroupTemplates": [template]}})))
    }

    /// The fields of a PodGroup, beside its metadata.
    pub fn group(self, workload: &Workload, template: &Opaque<GroupTemplate>) -> Result<Value> {
        let (workload, name) = (&workload.meta.name, &template.name);
        let (mut spec, inherited): (_, &[&str]) = match self {
            Self::Inferred => (
                json!({"podGroupTemplateRef": {"workload": {"workloadName": workload, "podGroupTemplateName": name}}}),
                &["schedulingPolicy"],
            ),
            Self::Declared => (
                json!({"workloadRef": {"workloadName": workload, "templateName": name}}),
                &[
                    "schedulingPolicy",
                    "schedulingConstraints",
                    "disruptionMode",
                    "resourceClaims",
                    "priorityClassName",
                    "priority",
                ],
            ),
        };
        copy(&template.to_value()?, inherited, &mut spec);
        Ok(json!({"spec": spec}))
    }
}

/// Stock's name for a group, if `salt` is empty.
pub(super) fn group_name(workload: &str, template: &str, salt: &str) -> Text {
    name_with(workload, &format!("{template}-{}", hash(&[workload, template, salt])))
}

pub(super) fn owned_by(job: &Job, name: Text) -> Meta {
    Meta {
        name,
        namespace: job.meta.namespace.clone(),
        owner_references: vec![OwnerReference::controlling(Job::KIND, &job.meta)],
        ..Meta::default()
    }
}

/// It must be a DNS label. Stock does not see to that, and never starts a Job whose name is long or has a dot.
fn template_name(job: &str) -> String {
    const SUFFIX: &str = "-pgt-0";
    job.get(..MAX_LABEL - SUFFIX.len()).unwrap_or(job).replace('.', "-") + SUFFIX
}

fn name_with(stem: &str, suffix: &str) -> Text {
    let stem = stem.get(..MAX_NAME.saturating_sub(suffix.len() + 1)).unwrap_or(stem);
    // No label of a name may begin with a hyphen.
    format_smolstr!("{}-{suffix}", stem.trim_end_matches('.'))
}

/// FNV-1a of the parts, end to end.
fn hash(parts: &[&str]) -> Text {
    const OFFSET_BASIS: u32 = 2_166_136_261;
    const PRIME: u32 = 16_777_619;
    let bytes = parts.iter().flat_map(|part| part.bytes());
    spell_hash(bytes.fold(OFFSET_BASIS, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(PRIME)))
}

/// Copies those of `fields` that say anything.
fn copy(from: &Value, fields: &[&str], to: &mut Value) {
    for &field in fields {
        if let Some(value) = from.get(field).filter(|value| !value.as_object().is_some_and(Map::is_empty)) {
            to[field] = value.clone();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(metadata: Value, spec: Value) -> Job {
        serde_json::from_str(&json!({"metadata": metadata, "spec": spec}).to_string()).unwrap()
    }

    fn train(spec: Value) -> Job {
        job(json!({"name": "train", "uid": "u"}), spec)
    }

    #[test]
    fn a_gang_is_inferred_only_for_an_indexed_job_that_runs_all_its_pods_at_once() {
        let is_gang = |mode, parallelism: u32, completions: u32| {
            let spec = json!({"completionMode": mode, "parallelism": parallelism, "completions": completions});
            GangApi::Inferred.source(&train(spec)).is_some()
        };
        assert!(is_gang("Indexed", 2, 2));
        assert!(!is_gang("Indexed", 1, 1) && !is_gang("Indexed", 2, 3) && !is_gang("NonIndexed", 2, 2));
    }

    #[test]
    fn a_job_that_names_a_group_gets_no_other() {
        let template = json!({"spec": {"schedulingGroup": {"podGroupName": "mine"}}});
        let job = train(json!({"completionMode": "Indexed", "parallelism": 2, "completions": 2, "template": template}));
        assert_eq!([GangApi::Inferred, GangApi::Declared].map(|gang_api| gang_api.source(&job)), [None, None]);
    }

    #[test]
    fn a_controlled_job_has_a_declared_group_only_if_its_controller_names_a_template() {
        let owners = json!([{"apiVersion": "jobset.x-k8s.io/v1", "kind": "JobSet", "name": "set", "controller": true}]);
        assert_eq!(GangApi::Declared.source(&train(json!({}))), Some(Source::Own));
        assert_eq!(GangApi::Declared.source(&job(json!({"ownerReferences": owners}), json!({}))), None);
        let job = job(json!({"ownerReferences": owners, "annotations": {TEMPLATE_ANNOTATION: "workers"}}), json!({}));
        let parent = &job.meta.owner_references[0];
        assert_eq!(GangApi::Declared.source(&job), Some(Source::Parent { parent, template: "workers" }));
    }

    #[test]
    fn a_declared_gang_is_as_large_as_the_parallelism_unless_it_says_otherwise() {
        let size = |parallelism: u32, policy: Value| {
            let spec = json!({"parallelism": parallelism, "scheduling": {"schedulingPolicy": policy}});
            GangApi::Declared.min_count(&train(spec))
        };
        assert_eq!(size(4, json!({"gang": {"minCount": 3}})), Some(3));
        assert_eq!([4, 0].map(|parallelism| size(parallelism, json!({"gang": {}}))), [Some(4), Some(1)]);
        assert_eq!(size(4, json!({"basic": {}})), None);
    }

    #[test]
    fn a_job_that_declares_nothing_gets_the_basic_policy() {
        let (_, fields) = GangApi::Declared.workload(&train(json!({"parallelism": 2, "template": {}}))).unwrap();
        let expected = json!([{"name": "train-pgt-0", "schedulingPolicy": {"basic": {}}}]);
        assert_eq!(fields["spec"]["podGroupTemplates"], expected);
    }

    #[test]
    fn what_a_job_declares_reaches_its_group() {
        let mut declared = json!({
            "schedulingPolicy": {"gang": {}},
            "schedulingConstraints": {"topology": [{"key": "rack"}]},
            "disruptionMode": {"all": {}},
            "resourceClaims": [{"name": "link", "resourceClaimTemplateName": "fabric"}],
        });
        let template = json!({"spec": {"priorityClassName": "high"}});
        let job = train(json!({"parallelism": 8, "scheduling": declared, "template": template}));
        let (meta, mut stored) = GangApi::Declared.workload(&job).unwrap();
        stored["metadata"] = json!(meta);
        let workload: Workload = serde_json::from_str(&stored.to_string()).unwrap();

        declared["schedulingPolicy"]["gang"]["minCount"] = json!(8);
        declared["priorityClassName"] = json!("high");
        declared["workloadRef"] = json!({"workloadName": meta.name, "templateName": "train-pgt-0"});
        let group = GangApi::Declared.group(&workload, &workload.spec.pod_group_templates[0]).unwrap();
        assert_eq!(group, json!({"spec": declared}));
    }

    #[test]
    fn long_and_dotted_names_are_made_to_fit() {
        assert_eq!(template_name("v1.2"), "v1-2-pgt-0");
        assert_eq!(template_name(&"a".repeat(63)).len(), MAX_LABEL);
        assert_eq!(group_name(&"a".repeat(253), "workers", "").len(), MAX_NAME);
        assert!(!name_with(&"a.".repeat(126), "0123456789").contains(".-"));
    }
}
