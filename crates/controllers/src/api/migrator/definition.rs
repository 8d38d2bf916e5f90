//! Marks a CustomResourceDefinition while its objects are migrated, and then drops the versions in which none is
//! stored.
//!
//! The mark holds the definition's generation. If that has moved on, so may have the storage version, and objects may
//! be stored in any.

use serde_json::json;
use shoal_runtime::{Context, Meta, Object, Patch, Resource, Result, Text, Truth, api_struct};

use super::migration::{Condition, Migration, Target};

const MIGRATING: &str = "StorageMigrating";

/// Stock's field manager.
const MANAGER: &str = "migration-runner-controller";

pub(super) async fn begin(migration: &Migration, cx: &Context) -> Result {
    let Some(definition) = read(&migration.spec.resource, cx).await? else { return Ok(()) };
    let message = format!("Migration {} is running", migration.metadata.name);
    let mark = definition.mark(Truth::True, "MigrationRunning", message);
    apply(&definition, mark, definition.stored_versions(), cx).await
}

pub(super) async fn finish(target: &Target, has_succeeded: bool, cx: &Context) -> Result {
    let Some(definition) = read(target, cx).await? else { return Ok(()) };
    let Some((mark, stored_versions)) = definition.conclusion(has_succeeded) else { return Ok(()) };
    apply(&definition, mark, &stored_versions, cx).await
}

async fn read(target: &Target, cx: &Context) -> Result<Option<Definition>> {
    match target.group.is_empty() {
        true => Ok(None),
        false => cx.api::<Definition>().get(&target.key()).await,
    }
}

/// The stored versions are sent even when they stay, as an apply removes what its manager sent before and now omits.
async fn apply(definition: &Definition, mark: Condition, stored_versions: &[Text], cx: &Context) -> Result {
    let fields = json!({"status": {"conditions": [mark], "storedVersions": stored_versions}});
    cx.api::<Definition>().patch_status(&definition.metadata, Patch::Apply { manager: MANAGER, fields }).await.map(drop)
}

#[api_struct(derive(Object, Resource))]
#[resource(cluster_scoped("apiextensions.k8s.io", "v1", "CustomResourceDefinition", "customresourcedefinitions"))]
struct Definition {
    metadata: Meta,
    spec: Spec,
    status: Status,
}

#[api_struct]
struct Spec {
    versions: Vec<DefinedVersion>,
}

#[api_struct]
struct DefinedVersion {
    name: Text,
    storage: bool,
}

/// The server sends `null` for an empty list.
#[api_struct]
struct Status {
    conditions: Option<Vec<Condition>>,
    stored_versions: Option<Vec<Text>>,
}

impl Definition {
    fn stored_versions(&self) -> &[Text] {
        self.status.stored_versions.as_deref().unwrap_or_default()
    }

    fn mark(&self, status: Truth, reason: &str, message: String) -> Condition {
        Condition {
            name: MIGRATING.into(),
            status,
            reason: reason.into(),
            message,
            observed_generation: Some(self.metadata.generation),
            last_transition_time: Some(shoal_seams::now()),
            last_update_time: None,
        }
    }

    /// The mark and the stored versions once a migration has ended. `None` if it bears no mark of one.
    ///
    /// Stock's `finishCRDMigration` drops the old versions after a failure too. That would let somebody remove a
    /// version in which objects are still stored, and make them unreadable.
    fn conclusion(&self, has_succeeded: bool) -> Option<(Condition, Vec<Text>)> {
        let running = Condition::holding(self.status.conditions.as_deref()?, MIGRATING)?;
        let is_unchanged = running.observed_generation == Some(self.metadata.generation);
        let mut stored_versions = self.stored_versions().to_vec();
        let (reason, message) = match (has_succeeded, is_unchanged) {
            (true, true) => {
                stored_versions = self.spec.versions.iter().filter(|it| it.storage).map(|it| it.name.clone()).collect();
                ("MigrationSucceeded", "The migration has succeeded and the stored versions have been updated")
            }
            (true, false) => (
                "MigrationSucceeded",
                "The migration has succeeded but the stored versions have not been updated due to a generation mismatch",
            ),
            (false, _) => ("MigrationFailed", "The migration has failed"),
        };
        Some((self.mark(Truth::False, reason, message.to_owned()), stored_versions))
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;

    #[test]
    fn old_versions_go_only_after_a_success_with_no_edit_meanwhile() {
        let stored = |has_succeeded, marked: &str, generation: i64| {
            let definition = json!({
                "metadata": {"generation": generation},
                "spec": {"versions": [{"name": "v1"}, {"name": "v2", "storage": true}]},
                "status": {
                    "conditions": [{"type": MIGRATING, "status": marked, "observedGeneration": 2}],
                    "storedVersions": ["v1", "v2"],
                },
            });
            Definition::deserialize(definition).unwrap().conclusion(has_succeeded).map(|(_, it)| it.join(" "))
        };
        assert_eq!(stored(true, "True", 2).unwrap(), "v2");
        assert_eq!(stored(true, "True", 3).unwrap(), "v1 v2");
        assert_eq!(stored(false, "True", 2).unwrap(), "v1 v2");
        assert_eq!(stored(true, "False", 2), None);
    }
}
