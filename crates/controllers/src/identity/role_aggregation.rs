//! Gives each ClusterRole that has an aggregation rule the rules of the ClusterRoles that it selects.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};
use shoal_runtime::{
    Cache, Change, Context, Controller, Meta, Object, ObjectKey, Patch, Registration, Resource, Result, Scope,
    Selector, Term, api_struct,
};
use shoal_seams::HashSet;
use shoal_sharding::{Role, is_slot_label};

const ACCOUNT: &str = "clusterrole-aggregation-controller";

pub(crate) fn register() -> Registration {
    Registration::new(|setup| {
        let roles = setup.cache::<ClusterRole>();
        Aggregation(setup.watch_with(&roles, |roles, change: Change<&ClusterRole>, keys| {
            for aggregate in roles.indexed(aggregates()) {
                if change
                    .versions()
                    .any(|role| role.metadata.name == aggregate.metadata.name || aggregate.selects(role))
                {
                    keys.add(aggregate.metadata.key());
                }
            }
        }))
    })
}

struct Aggregation(Cache<ClusterRole>);

impl Controller for Aggregation {
    const NAME: &'static str = "clusterrole-aggregation";
    const ACCOUNT: Option<&'static str> = Some(ACCOUNT);
    const SCOPE: Scope = Scope::Role(Role::Housekeeping);

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let Some(role) = self.0.get(key).filter(|role| role.aggregation_rule.is_some()) else { return Ok(()) };
        let rules = role.gather(self.0.all());
        if rules.iter().eq(role.rules()) {
            return Ok(());
        }
        // As in stock, rules that a user wrote stay until there is something to put in their place.
        let fields = if rules.is_empty() { json!({}) } else { json!({"rules": rules}) };
        cx.api::<ClusterRole>().patch(&role.metadata, Patch::Apply { manager: ACCOUNT, fields }).await.map(drop)
    }
}

#[derive(Deserialize, Object, Resource)]
#[serde(rename_all = "camelCase")]
#[resource(cluster_scoped("rbac.authorization.k8s.io", "v1", "ClusterRole", "clusterroles"))]
#[object(index = Self::terms)]
struct ClusterRole {
    metadata: Meta,
    aggregation_rule: Option<AggregationRule>,
    /// Kept whole: a rule that lost a field could grant more than it did.
    rules: Option<Vec<Value>>,
}

#[api_struct]
struct AggregationRule {
    cluster_role_selectors: Vec<RoleSelector>,
}

/// `None` if it asks for a slot label, which no role bears. A [`Selector`] drops that demand, and could select them
/// all.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct RoleSelector(Option<Selector>);

impl TryFrom<Value> for RoleSelector {
    type Error = serde_json::Error;

    fn try_from(selector: Value) -> Result<Self, Self::Error> {
        let labels = selector["matchLabels"].as_object().into_iter().flat_map(|labels| labels.keys());
        let expressions = selector["matchExpressions"].as_array().into_iter().flatten();
        let demands = expressions.filter(|it| it["operator"] == "In" || it["operator"] == "Exists");
        let mut required = labels.map(String::as_str).chain(demands.filter_map(|it| it["key"].as_str()));
        Ok(Self(Some(Selector::deserialize(&selector)?).filter(|_| !required.any(is_slot_label))))
    }
}

impl ClusterRole {
    fn rules(&self) -> impl Iterator<Item = &Value> {
        self.rules.iter().flatten()
    }

    fn selectors(&self) -> impl Iterator<Item = &Selector> {
        self.aggregation_rule.iter().flat_map(|rule| &rule.cluster_role_selectors).filter_map(|it| it.0.as_ref())
    }

    fn selects(&self, other: &Self) -> bool {
        self.selectors().any(|selector| selector.matches(&other.metadata.labels))
    }

    /// The rules that this role should have, each once: in the order of its selectors, then of the roles' names.
    fn gather(&self, mut roles: Vec<Arc<Self>>) -> Vec<Value> {
        roles.retain(|role| role.metadata.name != self.metadata.name && self.selects(role));
        roles.sort_unstable_by(|a, b| a.metadata.name.cmp(&b.metadata.name));
        let (mut seen, mut rules) = (HashSet::default(), Vec::new());
        for selector in self.selectors() {
            let selected = roles.iter().filter(|role| selector.matches(&role.metadata.labels));
            rules.extend(selected.flat_map(|role| role.rules()).filter(|rule| seen.insert(*rule)).cloned());
        }
        rules
    }

    fn terms(&self, terms: &mut Vec<Term>) {
        terms.extend(self.aggregation_rule.is_some().then(aggregates));
    }
}

fn aggregates() -> Term {
    Term::new("aggregates", &[])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn role(name: &str, team: &str, verbs: &[&str]) -> Arc<ClusterRole> {
        let selectors = ["b", "a"].map(|team| json!({"matchLabels": {"team": team}}));
        let role = json!({
            "metadata": {"name": name, "labels": {"team": team}},
            "aggregationRule": {"clusterRoleSelectors": selectors},
            "rules": verbs.iter().map(|verb| json!({"verbs": [verb]})).collect::<Vec<_>>(),
        });
        Arc::new(serde_json::from_value(role).unwrap())
    }

    #[test]
    fn rules_come_once_in_a_stable_order_and_never_from_the_role_itself() {
        let roles = vec![
            role("self", "a", &["own"]),
            role("y", "a", &["list", "get"]),
            role("x", "a", &["watch"]),
            role("z", "b", &["get"]),
            role("other", "c", &["delete"]),
        ];
        assert_eq!(roles[0].gather(roles.clone()), ["get", "watch", "list"].map(|verb| json!({"verbs": [verb]})));
    }

    #[test]
    fn asking_for_a_slot_label_selects_no_role() {
        let selects = |selector: Value| {
            let rule = json!({"metadata": {"name": "all"}, "aggregationRule": {"clusterRoleSelectors": [selector]}});
            serde_json::from_value::<ClusterRole>(rule).unwrap().selects(&role("admin", "a", &["*"]))
        };
        let by = |operator: &str| json!({"matchExpressions": [{"key": "shoal.dev/slot", "operator": operator}]});
        assert!(!selects(json!({"matchLabels": {"shoal.dev/slot": "3"}})) && !selects(by("Exists")));
        assert!(selects(json!({})) && selects(by("DoesNotExist")));
    }
}
