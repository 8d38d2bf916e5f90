//! The rollback that an annotation asks for. `kubectl rollout undo` needs none of this: it edits the template itself.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use shoal_runtime::{
    Context, Error, EventType, Meta, Object, Resource, Result,
    kinds::{Deployment, ReplicaSet},
};

use super::{
    annotations::{
        ROLLBACK_TO, is_shared, {self},
    },
    state::DeploymentState,
    template::{HASH_LABEL, means_the_same},
};

/// Stands for the revision before the present one.
const PREVIOUS: i64 = 0;

/// A Deployment with all of its spec. Stock's role may replace a Deployment, but not patch one.
#[derive(Serialize, Deserialize, Object, Resource)]
#[resource(kind = Deployment::KIND)]
struct WholeDeployment {
    #[serde(skip_serializing)]
    metadata: Meta,
    spec: serde_json::Map<String, Value>,
}

/// The revision that the Deployment asks to go back to.
pub(super) fn requested(deployment: &Deployment) -> Option<i64> {
    annotations::number(&deployment.meta, ROLLBACK_TO)
}

/// Goes back to `revision` if it can. Either way the request is removed, and an Event tells the outcome.
pub(super) async fn carry_out(state: &DeploymentState<'_>, revision: i64, cx: &Context) -> Result {
    const NOT_FOUND: &str = "DeploymentRollbackRevisionNotFound";
    let deployment = state.deployment;
    let whole = cx.api::<WholeDeployment>().get(&deployment.meta.key()).await?;
    let mut whole = (whole.filter(|whole| whole.metadata.resource_version == deployment.meta.resource_version))
        .ok_or_else(|| Error::stale("the Deployment has changed"))?;
    whole.metadata.annotations.remove(ROLLBACK_TO);

    let name = &deployment.meta.name;
    let (event_type, reason, message) = match find(state, revision) {
        None if revision == PREVIOUS => (EventType::Warning, NOT_FOUND, "Unable to find last revision.".into()),
        None => (EventType::Warning, NOT_FOUND, "Unable to find the revision to rollback to.".into()),
        Some(set) if means_the_same(&set.spec.template, &deployment.spec.template) => (
            EventType::Warning,
            "DeploymentRollbackTemplateUnchanged",
            format!("The rollback revision contains the same template as current deployment \"{name}\""),
        ),
        Some(set) => {
            whole.restore(set)?;
            let revision = annotations::revision(&set.meta);
            (
                EventType::Normal,
                "DeploymentRollback",
                format!("Rolled back deployment \"{name}\" to revision {revision}"),
            )
        }
    };
    cx.api::<Deployment>().update(&whole.metadata, &whole).await?;
    cx.event(Deployment::KIND, &deployment.meta, event_type, reason, message);
    Ok(())
}

fn find<'a>(state: &'a DeploymentState, revision: i64) -> Option<&'a ReplicaSet> {
    let wanted = if revision == PREVIOUS { state.next_revision() - 1 } else { revision };
    state.all().find(|set| wanted != 0 && annotations::revision(&set.meta) == wanted).map(|set| &**set)
}

impl WholeDeployment {
    /// Takes the set's template, and the annotations that the set once took.
    fn restore(&mut self, set: &ReplicaSet) -> Result {
        let mut template = set.spec.template.to_value()?;
        if let Some(Value::Object(labels)) = template.pointer_mut("/metadata/labels") {
            labels.remove(HASH_LABEL);
        }
        self.spec.insert("template".to_owned(), template);
        self.metadata.annotations.extract(is_shared);
        for (key, value) in set.meta.annotations.iter().filter(|(key, _)| is_shared(key)) {
            self.metadata.annotations.insert(key.clone(), value.clone());
        }
        Ok(())
    }
}
