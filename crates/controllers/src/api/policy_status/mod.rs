//! Reports in a ValidatingAdmissionPolicy's status that it has been checked, with a warning for each expression that
//! names a field which its kinds lack. The warnings are advice: the policy works the same without them.

mod fields;
mod schema;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use shoal_runtime::{
    Cache, Context, Controller, Discovery, Meta, Object, ObjectKey, Patch, Registration, Resource, Result, Role, Scope,
    Text, api_struct,
};

use self::schema::{OpenApi, Type};

/// Stock's bound on the work for one policy.
const MAX_KINDS: usize = 10;

pub(crate) fn register() -> Registration {
    Registration::new(|setup| PolicyStatus { policies: setup.watch_primary(), discovery: setup.discovery() })
}

struct PolicyStatus {
    policies: Cache<Policy>,
    discovery: Discovery,
}

/// A group and a version.
type Api = (Text, Text);

impl Controller for PolicyStatus {
    const NAME: &'static str = "validatingadmissionpolicy-status";
    const ACCOUNT: Option<&'static str> = Some("validatingadmissionpolicy-status-controller");
    const SCOPE: Scope = Scope::Role(Role::Housekeeping);
    /// Each may be reading a large schema.
    const CONCURRENCY: usize = 2;

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let unchecked = |policy: &Policy| policy.metadata.generation > policy.status.observed_generation;
        let Some(policy) = self.policies.get(key).filter(|policy| unchecked(policy)) else { return Ok(()) };
        let checking = match self.check(&policy.spec).await {
            warnings if warnings.is_empty() => json!({}),
            warnings => json!({"expressionWarnings": warnings}),
        };
        let fields = json!({"status": {"observedGeneration": policy.metadata.generation, "typeChecking": checking}});
        let patch = Patch::Apply { manager: Self::NAME, fields };
        cx.api::<Policy>().patch_status(&policy.metadata, patch).await.map(drop)
    }
}

impl PolicyStatus {
    /// As in stock, a kind whose schema cannot be had goes unchecked.
    async fn check(&self, spec: &Spec) -> Vec<Value> {
        let kinds = self.matched_kinds(spec).await;
        let parameters = spec.param_kind.as_ref().filter(|_| !kinds.is_empty()).map(|it| (it.api(), it.kind.clone()));
        let apis: BTreeSet<_> = kinds.iter().chain(&parameters).map(|(api, _)| api.clone()).collect();
        let mut documents = BTreeMap::<Api, OpenApi>::new();
        for api in apis {
            if let Ok(Some(document)) = self.discovery.open_api(&api.0, &api.1).await {
                documents.insert(api, document);
            }
        }
        let type_of = |(api, kind): &(Api, Text)| documents.get(api)?.root(&api.0, &api.1, kind);
        let objects: Vec<_> = kinds.iter().filter_map(|kind| Some((kind, type_of(kind)?))).collect();
        warnings(&spec.validations, &objects, parameters.as_ref().and_then(type_of))
    }

    /// The kinds that the policy names outright.
    async fn matched_kinds(&self, spec: &Spec) -> BTreeSet<(Api, Text)> {
        let mut wanted = BTreeMap::<Api, BTreeSet<&Text>>::new();
        for rule in &spec.match_constraints.resource_rules {
            for group in rule.api_groups.iter().filter(|group| *group != "*") {
                for version in rule.api_versions.iter().filter(|version| *version != "*") {
                    wanted.entry((group.clone(), version.clone())).or_default().extend(&rule.resources);
                }
            }
        }
        let mut kinds = Vec::new();
        for (api, resources) in wanted.into_iter().take(MAX_KINDS) {
            let offered = self.discovery.kinds_in(&api.0, &api.1).await.unwrap_or_default();
            let named = offered.into_iter().filter(|kind| resources.contains(&kind.resource));
            kinds.extend(named.map(|kind| (api.clone(), kind.name)));
        }
        kinds.into_iter().take(MAX_KINDS).collect()
    }
}

fn warnings(validations: &[Validation], objects: &[(&(Api, Text), Type)], parameters: Option<Type>) -> Vec<Value> {
    let mut warnings = Vec::new();
    for (index, validation) in validations.iter().enumerate() {
        for (field, source) in
            [("expression", &validation.expression), ("messageExpression", &validation.message_expression)]
        {
            let mut complaints = Vec::new();
            for &(((group, version), kind), object) in objects {
                let variables = [("object", Some(object)), ("oldObject", Some(object)), ("params", parameters)];
                let errors = fields::undefined(source, &variables).join("\n");
                complaints.extend((!errors.is_empty()).then(|| format!("{group}/{version}, Kind={kind}: {errors}\n")));
            }
            if !complaints.is_empty() {
                let field = format!("spec.validations[{index}].{field}");
                warnings.push(json!({"fieldRef": field, "warning": complaints.join("\n")}));
            }
        }
    }
    warnings
}

#[api_struct(derive(Object, Resource))]
#[resource(cluster_scoped(
    "admissionregistration.k8s.io",
    "v1",
    "ValidatingAdmissionPolicy",
    "validatingadmissionpolicies"
))]
struct Policy {
    metadata: Meta,
    spec: Spec,
    status: Status,
}

#[api_struct]
struct Spec {
    match_constraints: Constraints,
    param_kind: Option<ParamKind>,
    validations: Vec<Validation>,
}

#[api_struct]
struct Constraints {
    resource_rules: Vec<Rule>,
}

#[api_struct]
struct Rule {
    api_groups: Vec<Text>,
    api_versions: Vec<Text>,
    resources: Vec<Text>,
}

#[api_struct]
struct ParamKind {
    api_version: Text,
    kind: Text,
}

impl ParamKind {
    fn api(&self) -> Api {
        let (group, version) = self.api_version.split_once('/').unwrap_or(("", &self.api_version));
        (group.into(), version.into())
    }
}

#[api_struct]
struct Validation {
    expression: String,
    message_expression: String,
}

#[api_struct]
struct Status {
    observed_generation: i64,
}
