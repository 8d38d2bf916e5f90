//! What a user does to a namespace, as data that can be played more than once, and printed.

use std::fmt;
use std::time::Duration;

use serde_json::Value;
use shoal_testbed::Cascade;
use shoal_testbed::fixtures::Json;

use crate::View;
use crate::view::{image, text};

/// One thing that a user, or a kubelet, does. A kind is named as in an object, such as `ReplicaSet`.
#[derive(Clone, Debug)]
pub enum Action {
    /// Creates an object.
    Create(Value),
    /// Creates an object that depends on the one of this kind and name.
    CreateDependent(Value, &'static str, &'static str),
    /// Applies a merge patch to the object of this kind and name.
    Patch(&'static str, &'static str, Value),
    /// The same, through the status subresource.
    PatchStatus(&'static str, &'static str, Value),
    /// Deletes the object of this kind and name.
    Delete(&'static str, &'static str, Cascade),
    /// Does something to one of the running pods that came from a workload, if there is any.
    Pod {
        /// The workload's name.
        origin: &'static str,
        /// Which of them, modulo their number, in an order that does not depend on chance.
        nth: usize,
        /// What is done.
        deed: Deed,
    },
    /// Deletes the namespace itself.
    DeleteNamespace,
    /// Adds a node with the namespace's name.
    AddNode,
    /// Makes that node report whether a condition holds.
    NodeCondition(&'static str, bool),
}

/// What is done to a pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deed {
    /// It ends as `Failed`.
    Fail,
    /// It ends as `Succeeded`.
    Succeed,
    /// It becomes unready, or ready again.
    FlipReadiness,
    /// It is deleted.
    Delete,
    /// It is taken out of its workload's selector, or put back.
    Relabel,
}

/// Actions that do not depend on each other, after which the namespace is left to settle.
#[derive(Clone, Debug)]
pub struct Step {
    pub(crate) actions: Vec<Action>,
    pub(crate) outcome: fn(&View) -> bool,
    pub(crate) timer: Duration,
}

impl Step {
    /// A step of these actions.
    pub fn of(actions: impl IntoIterator<Item = Action>) -> Self {
        Self { actions: actions.into_iter().collect(), outcome: |_| true, timer: Duration::ZERO }
    }

    /// Does not count the namespace as settled before `outcome` holds.
    #[must_use]
    pub fn until(self, outcome: fn(&View) -> bool) -> Self {
        Self { outcome, ..self }
    }

    /// Allows for a controller that waits this long before it acts.
    #[must_use]
    pub fn with_timer(self, timer: Duration) -> Self {
        Self { timer, ..self }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.actions.iter().try_for_each(|action| write!(f, "\n    {action}"))
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Create(object) | Self::CreateDependent(object, ..) => {
                let brief = serde_json::json!({"template": null, "volumeClaimTemplates": null});
                let spec = object["spec"].clone().with(brief);
                write!(f, "create {} {} {} {spec}", text(&object["kind"]), object.name(), image(object))
            }
            Self::Patch(kind, name, patch) | Self::PatchStatus(kind, name, patch) => match image(patch) {
                "" => write!(f, "patch {kind} {name} with {patch}"),
                image => write!(f, "edit the template of {kind} {name} to {image}"),
            },
            Self::Delete(kind, name, cascade) => write!(f, "delete {kind} {name} ({cascade:?})"),
            Self::Pod { origin, nth, deed } => write!(f, "{deed:?} pod {nth} of {origin}"),
            Self::DeleteNamespace => write!(f, "delete the namespace"),
            Self::AddNode => write!(f, "add a node"),
            Self::NodeCondition(condition, holds) => write!(f, "the node reports {condition}={holds}"),
        }
    }
}
