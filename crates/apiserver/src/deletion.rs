//! Deletions: preconditions, grace periods and finalizers, as in upstream's `Store.Delete` and `BeforeDelete`.

use std::sync::Arc;

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    Object, Status,
    object::{items, text, time},
    registry::{Outcome, Write, copy, raise_generation},
    selector::Filter,
    status::Result,
};

const ORPHAN: &str = "orphan";
const FOREGROUND: &str = "foregroundDeletion";

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct DeleteOptions {
    propagation_policy: Option<Propagation>,
    grace_period_seconds: Option<i64>,
    #[serde(default)]
    preconditions: Value,
    #[serde(default)]
    dry_run: Vec<String>,
}

#[derive(Clone, Copy, Deserialize)]
enum Propagation {
    Background,
    Foreground,
    Orphan,
}

impl Write<'_> {
    pub fn delete(&mut self, body: &Value) -> Result<Outcome> {
        let (options, stored) = (self.options(body)?, self.stored()?);
        self.delete_one(&stored, &options)
    }

    /// Returns the objects as they were, and the revision then.
    pub fn delete_collection(&mut self, body: &Value) -> Result<(Vec<Arc<Object>>, u64)> {
        let (options, revision) = (self.options(body)?, self.store.revision);
        let objects = self.store.table(self.request.kind.resource).select(&Filter::of(self.request)?, revision)?;
        objects.iter().try_for_each(|object| self.delete_one(object, &options).map(drop))?;
        Ok((objects, revision))
    }

    /// Whether nothing keeps a terminating object any longer.
    pub fn is_finalized(&self, object: &Value) -> bool {
        let meta = &object["metadata"];
        !meta["deletionTimestamp"].is_null()
            && meta["deletionGracePeriodSeconds"].as_i64().unwrap_or(0) == 0
            && items(&meta["finalizers"]).is_empty()
            && items(&object["spec"]["finalizers"]).is_empty()
    }

    /// The query counts only if there is no body.
    fn options(&mut self, body: &Value) -> Result<DeleteOptions> {
        if body.is_null() {
            let policy = json!(self.request.parameter("propagationPolicy"));
            return Ok(DeleteOptions {
                propagation_policy: Deserialize::deserialize(policy).map_err(Status::bad_request)?,
                grace_period_seconds: self.request.number("gracePeriodSeconds")?,
                ..DeleteOptions::default()
            });
        }
        let options = DeleteOptions::deserialize(body).map_err(Status::bad_request)?;
        self.dry_run = !options.dry_run.is_empty();
        Ok(options)
    }

    fn delete_one(&mut self, stored: &Arc<Object>, options: &DeleteOptions) -> Result<Outcome> {
        let kind = self.request.kind;
        for field in ["uid", "resourceVersion"] {
            let (wanted, found) = (&options.preconditions[field], &stored["metadata"][field]);
            if !wanted.is_null() && wanted != found {
                let why =
                    format!("the {field} in the precondition ({wanted}) does not match the one in record ({found})");
                return Err(Status::conflict(kind, stored.name(), why));
            }
        }
        // A later deletion can only shorten a grace period.
        let running = stored["metadata"]["deletionGracePeriodSeconds"].as_i64().filter(|&seconds| seconds > 0);
        if running.is_some_and(|running| options.grace_period_seconds.is_none_or(|asked| asked >= running)) {
            return Ok(Outcome::Updated(stored.clone()));
        }
        self.admit("DELETE", stored.name())?;

        let (mut object, now) = (stored.to_json(), shoal_seams::now().as_second());
        set_propagation(&mut object["metadata"], kind.resource, options.propagation_policy);
        if kind.resource == "namespaces" && !stored.is_terminating() {
            object["metadata"]["deletionTimestamp"] = time(now);
            object["status"]["phase"] = "Terminating".into();
        } else if !items(&stored["spec"]["finalizers"]).is_empty() {
            return Ok(Outcome::Updated(stored.clone()));
        } else if running.is_some() {
            mark(&mut object["metadata"], now, options.grace_period_seconds.unwrap_or(0));
        } else if kind.resource == "pods" && !stored.is_terminating() {
            // Even a pod with no grace period is marked first, in a write of its own.
            mark(&mut object["metadata"], now, grace_period(stored, options.grace_period_seconds));
        } else if items(&object["metadata"]["finalizers"]).is_empty() {
            return Ok(Outcome::Removed(self.remove(stored)));
        } else if !stored.is_terminating() {
            mark(&mut object["metadata"], now, 0);
        }
        let marked = self.put(Some(stored), object);
        Ok(if self.is_finalized(&marked) { Outcome::Removed(self.remove(&marked)) } else { Outcome::Updated(marked) })
    }
}

/// Only a kubelet that runs the pod needs time.
fn grace_period(pod: &Value, asked: Option<i64>) -> i64 {
    let has_finished = matches!(text(&pod["status"]["phase"]), "Succeeded" | "Failed");
    if has_finished || text(&pod["spec"]["nodeName"]).is_empty() {
        return 0;
    }
    asked.or(pod["spec"]["terminationGracePeriodSeconds"].as_i64()).unwrap_or(0)
}

/// Sets the deletion timestamp to the end of the grace period, which counts from the first deletion.
fn mark(meta: &mut Value, now: i64, grace: i64) {
    let began = match text(&meta["deletionTimestamp"]).parse::<Timestamp>() {
        Ok(end) => end.as_second() - meta["deletionGracePeriodSeconds"].as_i64().unwrap_or(0),
        Err(_) => {
            raise_generation(meta);
            now
        }
    };
    meta["deletionTimestamp"] = time(began.saturating_add(grace).max(now));
    meta["deletionGracePeriodSeconds"] = grace.into();
}

/// Leaves the finalizer that tells the garbage collector what to do with the dependents, if they need one.
fn set_propagation(meta: &mut Value, resource: &str, policy: Option<Propagation>) {
    let mut finalizers = items(&meta["finalizers"]).to_vec();
    let is_collectors = |finalizer: &Value| finalizer == ORPHAN || finalizer == FOREGROUND;
    let wanted = match policy {
        Some(Propagation::Background) => None,
        Some(Propagation::Foreground) => Some(FOREGROUND),
        Some(Propagation::Orphan) => Some(ORPHAN),
        None if resource == "jobs" && !finalizers.iter().any(is_collectors) => Some(ORPHAN),
        None => return,
    };
    finalizers.retain(|finalizer| !is_collectors(finalizer) || finalizer.as_str() == wanted);
    finalizers.extend(wanted.map(Value::from).filter(|wanted| !finalizers.contains(wanted)));
    if finalizers.is_empty() {
        copy(meta, &Value::Null, &["finalizers"])
    } else {
        meta["finalizers"] = finalizers.into()
    }
}
