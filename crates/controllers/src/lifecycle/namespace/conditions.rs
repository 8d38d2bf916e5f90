//! What stands in the way of a namespace's deletion, and the five conditions that tell users so in stock's words.

use std::collections::BTreeMap;

use jiff::Timestamp;
use shoal_runtime::{
    Kind, Text,
    kinds::{Metadata, NamespaceCondition},
};

/// What one pass over a namespace found.
#[derive(Debug, Default)]
pub(super) struct Report {
    /// The API versions whose kinds are unknown, and which may have content.
    pub undiscovered: Vec<Text>,
    /// One error for each kind that could not be deleted.
    pub failures: Vec<String>,
    /// How many objects remain of each resource.
    pub remaining: BTreeMap<String, usize>,
    /// How many of those bear each finalizer.
    pub finalizers: BTreeMap<Text, usize>,
}

/// A condition, which holds if it has a `trouble` to tell of.
struct DeletionCondition {
    name: &'static str,
    trouble: Option<(&'static str, String)>,
    /// The reason and message otherwise.
    all_clear: (&'static str, &'static str),
}

impl Report {
    pub(super) fn add_remaining(&mut self, kind: &Kind, objects: &[Metadata]) {
        self.remaining.insert(format!("{}.{}", kind.resource, kind.group), objects.len());
        for finalizer in objects.iter().flat_map(|object| &object.meta.finalizers) {
            *self.finalizers.entry(finalizer.clone()).or_default() += 1;
        }
    }

    /// Whether the namespace is known to be empty.
    pub(super) fn is_clean(&self) -> bool {
        self.remaining.is_empty() && self.failures.is_empty() && self.undiscovered.is_empty()
    }

    /// All of a namespace's conditions, if this report changes them.
    pub(super) fn applied_to(&self, old: &[NamespaceCondition], now: Timestamp) -> Option<Vec<NamespaceCondition>> {
        let mut conditions = old.to_vec();
        for DeletionCondition { name, trouble, all_clear } in self.findings() {
            let status = if trouble.is_some() { "True" } else { "False" };
            let (reason, message) = trouble.unwrap_or((all_clear.0, all_clear.1.to_owned()));
            let previous = old.iter().position(|condition| condition.name == name);
            let unchanged = previous.map(|at| &old[at]).filter(|condition| condition.status == status);
            let last_transition_time = unchanged.map_or(Some(now), |condition| condition.last_transition_time);
            let (name, status, reason) = (name.into(), status.into(), reason.into());
            let condition = NamespaceCondition { name, status, reason, message, last_transition_time };
            match previous {
                Some(at) => conditions[at] = condition,
                None => conditions.push(condition),
            }
        }
        (conditions != old).then_some(conditions)
    }

    fn findings(&self) -> [DeletionCondition; 5] {
        let stale = self.undiscovered.iter().map(|api| format!("{api}: stale GroupVersion discovery: {api}"));
        let remaining = self.remaining.iter().map(|(kind, count)| format!("{kind} has {count} resource instances"));
        let finalizers = self.finalizers.iter().map(|(name, count)| format!("{name} in {count} resource instances"));
        let undiscovered = format!(
            "Discovery failed for some groups, {} failing: unable to retrieve the complete list of server APIs",
            self.undiscovered.len()
        );
        let failed = format!("Failed to delete all resource types, {} remaining", self.failures.len());
        [
            DeletionCondition {
                name: "NamespaceDeletionDiscoveryFailure",
                trouble: trouble("DiscoveryFailed", &undiscovered, stale),
                all_clear: ("ResourcesDiscovered", "All resources successfully discovered"),
            },
            // Aggregated discovery gives groups and versions apart, which leaves nothing to parse.
            DeletionCondition {
                name: "NamespaceDeletionGroupVersionParsingFailure",
                trouble: None,
                all_clear: ("ParsedGroupVersions", "All legacy kube types successfully parsed"),
            },
            DeletionCondition {
                name: "NamespaceDeletionContentFailure",
                trouble: trouble("ContentDeletionFailed", &failed, self.failures.iter().cloned()),
                all_clear: ("ContentDeleted", "All content successfully deleted, may be waiting on finalization"),
            },
            DeletionCondition {
                name: "NamespaceContentRemaining",
                trouble: trouble("SomeResourcesRemain", "Some resources are remaining", remaining),
                all_clear: ("ContentRemoved", "All content successfully removed"),
            },
            DeletionCondition {
                name: "NamespaceFinalizersRemaining",
                trouble: trouble(
                    "SomeFinalizersRemain",
                    "Some content in the namespace has finalizers remaining",
                    finalizers,
                ),
                all_clear: ("ContentHasNoFinalizers", "All content-preserving finalizers finished"),
            },
        ]
    }
}

/// A reason and a message, if there are any `items`. They are sorted, so that the same trouble causes no new write.
fn trouble(reason: &'static str, heading: &str, items: impl Iterator<Item = String>) -> Option<(&'static str, String)> {
    let mut items: Vec<_> = items.collect();
    items.sort_unstable();
    (!items.is_empty()).then(|| (reason, format!("{heading}: {}", items.join(", "))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_change_of_status_moves_the_transition_time() {
        let failing =
            |errors: &[&str]| Report { failures: errors.iter().map(|&it| it.into()).collect(), ..Report::default() };
        let (then, now) = (Timestamp::UNIX_EPOCH, Timestamp::MAX);
        let first = failing(&["b", "a"]).applied_to(&[], then).unwrap();
        assert_eq!(first[2].message, "Failed to delete all resource types, 2 remaining: a, b");
        assert_eq!(failing(&["a", "b"]).applied_to(&first, now), None);
        assert_eq!(failing(&["a"]).applied_to(&first, now).unwrap()[2].last_transition_time, Some(then));
        assert_eq!(failing(&[]).applied_to(&first, now).unwrap()[2].last_transition_time, Some(now));
    }
}
