//! Gives each ClusterRole that has an aggregation rule the rules of the ClusterRoles that it selects.

use std::{collections::HashSet, sync::Arc};

use serde::Deserialize;
use serde_json::{Value, json};
use shoal_runtime::{
    Cache, Change, Context, Controller, Kind, Meta, Object, ObjectKey, Patch, Registration, Resource, Result, Scope,
    Selector, Term,
};
use shoal_sharding::Role;

use crate::Settings;

const ACCOUNT: &str = "clusterrole-aggregation-controller";

pub(crate) fn register(_: &Settings) -> Registration {
    Registration::new(|setup| {
        let roles = setup.cache::<ClusterRole>();
        Aggregation(setup.watch(move |change: Change<&ClusterRole>, keys| {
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
    type Key = ObjectKey;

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

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ClusterRole {
    metadata: Meta,
    aggregation_rule: Option<AggregationRule>,
    /// Kept whole: a rule that lost a field could grant more than it did.
    rules: Option<Vec<Value>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AggregationRule {
    cluster_role_selectors: Vec<Selector>,
}

impl ClusterRole {
    fn rules(&self) -> impl Iterator<Item = &Value> {
        self.rules.iter().flatten()
    }

    fn selectors(&self) -> impl Iterator<Item = &Selector> {
        self.aggregation_rule.iter().flat_map(|rule| &rule.cluster_role_selectors)
    }

    fn selects(&self, other: &Self) -> bool {
        self.selectors().any(|selector| selector.matches(&other.metadata.labels))
    }

    /// The rules that this role should have, each once: in the order of its selectors, then of the roles' names.
    fn gather(&self, mut roles: Vec<Arc<Self>>) -> Vec<Value> {
        roles.retain(|role| role.metadata.name != self.metadata.name && self.selects(role));
        roles.sort_unstable_by(|a, b| a.metadata.name.cmp(&b.metadata.name));
        let (mut seen, mut rules) = (HashSet::new(), Vec::new());
        for selector in self.selectors() {
            let selected = roles.iter().filter(|role| selector.matches(&role.metadata.labels));
            rules.extend(selected.flat_map(|role| role.rules()).filter(|rule| seen.insert(*rule)).cloned());
        }
        rules
    }
}

fn aggregates() -> Term {
    Term::new("aggregates", &[])
}

impl Object for ClusterRole {
    fn meta(&self) -> &Meta {
        &self.metadata
    }

    fn index(&self, terms: &mut Vec<Term>) {
        terms.extend(self.aggregation_rule.is_some().then(aggregates));
    }
}

impl Resource for ClusterRole {
    const KIND: &'static Kind = &Kind::cluster_scoped("rbac.authorization.k8s.io", "v1", "ClusterRole", "clusterroles");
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
}
