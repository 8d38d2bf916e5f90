//! Enforces shoal's fence, the one ValidatingAdmissionPolicy that this server knows.
//!
//! There is no CEL here. The epochs and names are read out of the stored expressions, and a policy of another shape is
//! refused when it is written.

use std::{collections::VecDeque, time::Duration};

use serde_json::Value;
use shoal_seams::Instant;

use crate::{
    Sender, Status,
    object::{items, key, text},
    request::Request,
    status::Result,
    table::Objects,
};

/// The real admission plugin compiles the policies that have changed once a second.
const DEFAULT_LAG: Duration = Duration::from_secs(1);

pub(crate) struct Fences {
    pub lag: Duration,
    enforced: Vec<Fence>,
    pending: VecDeque<(Instant, Vec<Fence>)>,
}

/// A policy under one of its bindings.
struct Fence {
    policy: Policy,
    binding: String,
    excluded: Value,
}

pub(crate) struct Policy {
    name: String,
    rules: Value,
    /// The namespace and the name of the ConfigMap on which every dry run is refused.
    probe: (String, String),
    epoch_key: String,
    epoch_prefix: String,
    newest: u64,
    live: Vec<u64>,
    message: String,
}

/// What admission knows of a write.
pub(crate) struct Attributes<'a> {
    pub request: &'a Request,
    /// `CREATE`, `UPDATE` or `DELETE`.
    pub operation: &'static str,
    pub name: &'a str,
    pub dry_run: bool,
}

impl Default for Fences {
    fn default() -> Self {
        Self { lag: DEFAULT_LAG, enforced: Vec::new(), pending: VecDeque::new() }
    }
}

impl Fences {
    pub fn reload_later(&mut self, policies: &Objects, bindings: &Objects) {
        self.pending.push_back((Instant::now() + self.lag, bind(policies, bindings)));
    }

    pub fn reload_now(&mut self, policies: &Objects, bindings: &Objects) {
        self.pending.clear();
        self.enforced = bind(policies, bindings);
    }

    pub fn admit(&mut self, write: &Attributes) -> Result<()> {
        while let Some((_, fences)) = self.pending.pop_front_if(|(due, _)| *due <= Instant::now()) {
            self.enforced = fences;
        }
        let refuses = |fence: &&Fence| fence.policy.bars(write) && !write.matches_any(&fence.excluded);
        let Some(Fence { policy: Policy { name, message, .. }, binding, .. }) = self.enforced.iter().find(refuses)
        else {
            return Ok(());
        };
        let why = format!("ValidatingAdmissionPolicy '{name}' with binding '{binding}' denied request: {message}");
        Err(Status::forbidden(write.request.kind, write.name, why))
    }
}

fn bind(policies: &Objects, bindings: &Objects) -> Vec<Fence> {
    let denying = bindings.values().filter(|it| items(&it["spec"]["validationActions"]).contains(&"Deny".into()));
    let fences = denying.filter_map(|binding| {
        let policy = Policy::parse(policies.get(&key("", text(&binding["spec"]["policyName"])))?)?;
        let excluded = binding["spec"]["matchResources"]["excludeResourceRules"].clone();
        Some(Fence { policy, binding: binding.name().to_owned(), excluded })
    });
    fences.collect()
}

impl Policy {
    pub fn parse(policy: &Value) -> Option<Self> {
        let spec = &policy["spec"];
        let ([condition], [validation]) = (items(&spec["matchConditions"]), items(&spec["validations"])) else {
            return None;
        };
        let between = |of: &Value, start: &str, end: &str| {
            Some(text(&of["expression"]).split_once(start)?.1.split_once(end)?.0.to_owned())
        };
        Some(Self {
            name: text(&policy["metadata"]["name"]).to_owned(),
            rules: spec["matchConstraints"]["resourceRules"].clone(),
            probe: (between(condition, "request.namespace == '", "'")?, between(condition, "request.name == '", "'")?),
            epoch_key: between(condition, "request.userInfo.extra['", "'")?,
            epoch_prefix: between(condition, ".matches('^", "[0-9]")?,
            newest: between(validation, "(variables.epoch > ", " || ")?.parse().ok()?,
            live: serde_json::from_str(&between(validation, " || variables.epoch in ", ")")?).ok()?,
            message: text(&validation["message"]).to_owned(),
        })
    }

    fn bars(&self, write: &Attributes) -> bool {
        let (request, (namespace, name)) = (write.request, &self.probe);
        let is_barred = if write.dry_run && request.kind.resource == "configmaps" && write.name == name {
            request.namespace == *namespace
        } else {
            self.epoch(&request.sender).is_some_and(|epoch| epoch <= self.newest && !self.live.contains(&epoch))
        };
        is_barred && write.matches_any(&self.rules)
    }

    fn epoch(&self, sender: &Sender) -> Option<u64> {
        sender.extra.get(&self.epoch_key)?.strip_prefix(&self.epoch_prefix)?.parse().ok()
    }
}

impl Attributes<'_> {
    fn matches_any(&self, rules: &Value) -> bool {
        let Request { kind, subresource, .. } = self.request;
        let fits = |pattern: &str, actual: &str| pattern == "*" || pattern == actual;
        let any_fits = |patterns: &Value, actual| items(patterns).iter().any(|pattern| fits(text(pattern), actual));
        let is_resource = |pattern: &Value| {
            let (resource, below) = text(pattern).split_once('/').unwrap_or((text(pattern), ""));
            fits(resource, kind.resource) && fits(below, subresource.unwrap_or_default())
        };
        items(rules).iter().any(|rule| {
            any_fits(&rule["operations"], self.operation)
                && any_fits(&rule["apiGroups"], kind.group)
                && items(&rule["resources"]).iter().any(is_resource)
                && (rule["resourceNames"].is_null() || any_fits(&rule["resourceNames"], self.name))
        })
    }
}
