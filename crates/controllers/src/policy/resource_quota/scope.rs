//! Which objects match a quota's scopes.

use shoal_runtime::{
    Text,
    kinds::{Demands, PersistentVolumeClaim, resource_quota::QuotaSpec},
};

/// One thing that an object must be.
#[derive(Clone, Copy)]
pub(super) struct Requirement<'a> {
    scope: &'a str,
    operator: &'a str,
    values: &'a [Text],
}

/// Whether an object `meets` all that the quota requires.
pub(super) fn admits(quota: &QuotaSpec, meets: impl Fn(Requirement) -> bool) -> bool {
    let plain = quota.scopes.iter().map(|scope| Requirement { scope, operator: "Exists", values: &[] });
    let selected = (quota.scope_selector.match_expressions.iter()).map(|it| Requirement {
        scope: &it.scope_name,
        operator: &it.operator,
        values: &it.values,
    });
    plain.chain(selected).all(meets)
}

impl Requirement<'_> {
    pub(super) fn is_met_by_pod(self, pod: &Demands) -> bool {
        match self.scope {
            "Terminating" => pod.has_deadline,
            "NotTerminating" => !pod.has_deadline,
            "BestEffort" => pod.best_effort,
            "NotBestEffort" => !pod.best_effort,
            "PriorityClass" => self.accepts(&pod.priority_class),
            "CrossNamespacePodAffinity" => pod.cross_namespace_affinity,
            _ => false,
        }
    }

    /// A claim that is changing its class of attributes is in the scope of both.
    pub(super) fn is_met_by_volume_claim(self, claim: &PersistentVolumeClaim) -> bool {
        let mut classes = claim.attributes_classes().peekable();
        self.scope == "VolumeAttributesClass"
            && if classes.peek().is_none() { self.accepts("") } else { classes.any(|class| self.accepts(class)) }
    }

    /// An empty `class` is none.
    fn accepts(self, class: &str) -> bool {
        let is_listed = || !class.is_empty() && self.values.iter().any(|value| value == class);
        match self.operator {
            "In" => is_listed(),
            "NotIn" => !is_listed(),
            "Exists" => !class.is_empty(),
            "DoesNotExist" => class.is_empty(),
            _ => false,
        }
    }
}
