//! Three finalizers, each of which keeps a deleted object for as long as something uses it.
//!
//! Admission puts them on new objects. These controllers add any that is missing, and take them off.

pub(crate) mod attributes_class;
pub(crate) mod claim;
mod unused;
pub(crate) mod volume;

use serde::Serialize;
use shoal_runtime::{Context, Resource, Result};

const CLAIMS_ACCOUNT: &str = "pvc-protection-controller";

/// How many claims one reconcile writes, all at once. The live list that cleared them is thus never old.
const BATCH: usize = 128;

/// What an object's finalizer calls for.
#[derive(Clone, Copy, Debug, PartialEq)]
enum FinalizerAction {
    Add,
    RemoveOnceUnused,
}

trait Protected: Resource {
    const FINALIZER: &'static str;

    /// What an update must hold beside the metadata. None of the three roles may patch.
    fn contents(&self) -> impl Serialize + Send + Sync;

    fn duty(&self) -> Option<FinalizerAction> {
        match (self.meta().is_terminating(), self.meta().has_finalizer(Self::FINALIZER)) {
            (false, false) => Some(FinalizerAction::Add),
            (true, true) => Some(FinalizerAction::RemoveOnceUnused),
            _ => None,
        }
    }
}

/// Puts an object's finalizer right.
async fn settle<K: Protected>(object: &K, in_use: bool, cx: &Context) -> Result {
    let mut meta = object.meta().clone();
    match object.duty() {
        Some(FinalizerAction::Add) => meta.finalizers.push(K::FINALIZER.into()),
        Some(FinalizerAction::RemoveOnceUnused) if !in_use => {
            meta.finalizers.retain(|finalizer| finalizer != K::FINALIZER)
        }
        _ => return Ok(()),
    }
    cx.api::<K>().update(&meta, &object.contents()).await.map(drop)
}
