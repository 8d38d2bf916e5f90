//! The groups in which pods are scheduled together, and the Workloads that hold their templates.

use serde::{Deserialize, Serialize};

use crate::{Meta, Object, Opaque, OwnerReference, Resource, Term, Text, api_struct};

const GROUP: &str = "scheduling.k8s.io";

/// That of 1.36. The Workloads of 1.35 are of another design, and no controller reads them.
pub const FIRST_VERSION: &str = "v1alpha2";

#[api_struct(derive(Clone, Debug, Object, Resource))]
#[resource(namespaced(GROUP, "v1beta1", "PodGroup", "podgroups"), older_versions = &["v1alpha3", FIRST_VERSION])]
#[resource(optional)]
#[object(index = Self::terms)]
pub struct PodGroup {
    pub meta: Meta,
    pub spec: Opaque<PodGroupSpec>,
    pub status: PodGroupStatus,
}

#[api_struct(derive(Clone, Debug))]
pub struct PodGroupSpec {
    pub resource_claims: Vec<GroupClaim>,
    pub scheduling_policy: SchedulingPolicy,
    workload_ref: Option<WorkloadReference>,
    /// Where 1.36 has that reference.
    pod_group_template_ref: Option<TemplateReference>,
}

#[api_struct(derive(Clone, Debug))]
struct WorkloadReference {
    workload_name: Text,
}

#[derive(Clone, Debug, Deserialize)]
struct TemplateReference {
    workload: Option<WorkloadReference>,
}

/// Without a gang, each pod is scheduled by itself.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct SchedulingPolicy {
    pub gang: Option<Gang>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Gang {
    /// How many pods must fit before any is bound. Only a Job may leave it out.
    pub min_count: Option<u32>,
}

impl SchedulingPolicy {
    pub fn min_count(self) -> Option<u32> {
        self.gang?.min_count
    }

    /// `wanted`, if this is a gang of another size. The size is all of a policy that can change.
    pub fn resized_to(self, wanted: Option<u32>) -> Option<u32> {
        let present = self.min_count()?;
        wanted.filter(|&wanted| wanted != present)
    }
}

/// A claim that the group's pods share. A pod uses it through an equal entry in its own spec.
#[api_struct(derive(Clone, Debug, PartialEq, Eq, Serialize), omit_none)]
pub struct GroupClaim {
    pub name: Text,
    pub resource_claim_name: Option<Text>,
    pub resource_claim_template_name: Option<Text>,
}

/// The conditions are the scheduler's and are not kept, so this cannot be written back whole.
#[api_struct(derive(Clone, Debug))]
pub struct PodGroupStatus {
    pub resource_claim_statuses: Vec<GroupClaimStatus>,
}

#[api_struct(derive(Clone, Debug, PartialEq, Eq, Serialize), omit_none)]
pub struct GroupClaimStatus {
    pub name: Text,
    /// The claim that was made from the entry's template. `None` says that none is needed.
    pub resource_claim_name: Option<Text>,
}

impl PodGroup {
    /// The term that finds the groups that were made from a Workload.
    pub fn of_workload(namespace: &str, workload: &str) -> Term {
        Term::new("workload", &[namespace, workload])
    }

    fn terms(&self, terms: &mut Vec<Term>) {
        let former = self.spec.pod_group_template_ref.as_ref().and_then(|it| it.workload.as_ref());
        let reference = self.spec.workload_ref.as_ref().or(former);
        terms.extend(reference.map(|it| Self::of_workload(&self.meta.namespace, &it.workload_name)));
    }
}

#[api_struct(derive(Clone, Debug, Object, Resource))]
#[resource(namespaced(GROUP, "v1beta1", "Workload", "workloads"), older_versions = PodGroup::OLDER_VERSIONS, optional)]
#[object(index = Self::terms)]
pub struct Workload {
    pub meta: Meta,
    pub spec: WorkloadSpec,
}

#[api_struct(derive(Clone, Debug))]
pub struct WorkloadSpec {
    controller_ref: Option<Subject>,
    pub pod_group_templates: Vec<Opaque<GroupTemplate>>,
}

/// The object whose pods a Workload describes. It need not be the Workload's owner.
#[api_struct(derive(Clone, Debug))]
struct Subject {
    api_group: Text,
    kind: Text,
    name: Text,
}

#[api_struct(derive(Clone, Debug))]
pub struct GroupTemplate {
    pub name: Text,
    pub scheduling_policy: SchedulingPolicy,
}

impl Workload {
    /// The term that finds the Workloads that describe an object.
    pub fn describing(namespace: &str, group: &str, kind: &str, name: &str) -> Term {
        Term::new("subject", &[namespace, group, kind, name])
    }

    pub fn describes(&self, object: &OwnerReference) -> bool {
        let is_it = |it: &Subject| it.api_group == object.group() && it.kind == object.kind && it.name == object.name;
        self.spec.controller_ref.as_ref().is_some_and(is_it)
    }

    fn terms(&self, terms: &mut Vec<Term>) {
        let term = |it: &Subject| Self::describing(&self.meta.namespace, &it.api_group, &it.kind, &it.name);
        terms.extend(self.spec.controller_ref.as_ref().map(term));
    }
}
