//! No action on a stale view: objects to each creation or deletion that nothing called for.
//!
//! A watch may lag by any amount. So a controller may act on any spec from the one that it last acknowledged in
//! `observedGeneration` to the newest, and may have missed the end of a pod that somebody else brought about. It must
//! never miscount the pods that it, or an earlier owner, made or deleted, nor forget an end that it has acted on.

use std::{collections::BTreeMap, sync::Arc};

use shoal_apiserver::{ApiServer, Commit, Object, Verb};

use super::Verdict;
use crate::objects::{controller, count, find_owner, image, is_active, items, owners, phase, subject, text};

/// By the UID of the owner. One is kept when its owner goes, as a controller may not have seen that.
#[derive(Clone, Default)]
pub struct Workloads(BTreeMap<String, Family>);

#[derive(Clone, Default)]
struct Family {
    /// The versions of the owner that its controller may be acting on, by generation.
    specs: BTreeMap<usize, Arc<Object>>,
    /// The pods or ReplicaSets that it controls, by name.
    children: BTreeMap<String, Arc<Object>>,
    /// At most this many pods have ended without its controller knowing.
    unseen_ends: usize,
    /// An excused write has made or deleted a child, and its controller may not know of that.
    is_disturbed: bool,
}

impl Workloads {
    /// Takes in a write that is not the doing of the object's own controller.
    pub fn record(&mut self, commit: &Commit) {
        if let Some(family) = self.apply(commit)
            && ends_a_pod(commit)
        {
            family.unseen_ends += 1;
        }
    }

    pub fn excuse(&mut self, commit: &Commit) {
        let specs = self.0.get(subject(commit).uid()).map(|own| own.specs.clone());
        if let Some(family) = self.apply(commit) {
            family.is_disturbed |= matches!(commit.verb, Verb::Create | Verb::Delete);
        }
        // What a former owner acknowledges, the present one need not have seen.
        for (generation, spec) in specs.into_iter().flatten() {
            self.0.entry(subject(commit).uid().to_owned()).or_default().specs.entry(generation).or_insert(spec);
        }
    }

    pub fn is_disturbed(&self, owner: &Object) -> bool {
        self.0.get(owner.uid()).is_some_and(|family| family.is_disturbed)
    }

    /// Takes in a write of the fleet's, and judges it.
    pub fn check(&mut self, commit: &Commit, server: &ApiServer) -> Verdict {
        let account = commit.sender.impersonated.as_deref().and_then(|user| user.rsplit(':').next());
        let deleted = commit.before.as_deref().filter(|before| commit.verb == Verb::Delete && !before.is_terminating());
        match (account, deleted) {
            (Some("generic-garbage-collector"), Some(deleted)) => {
                self.record(commit);
                check_garbage(deleted, server)
            }
            (Some("namespace-controller"), Some(deleted)) => {
                self.record(commit);
                let namespace = server.get("namespaces", "", deleted.namespace());
                if namespace.is_some_and(|it| !it.is_terminating()) {
                    Err("its namespace is in use".into())
                } else {
                    Ok(())
                }
            }
            _ => match (self.apply(commit).filter(|family| !family.is_disturbed), deleted) {
                (Some(family), Some(deleted)) if has_live_controller(deleted, server) => {
                    family.check_deletion(deleted).map_err(|why| format!("needless: {why}"))
                }
                (Some(family), None) if commit.before.is_none() => {
                    family.check_creation(subject(commit)).map_err(|why| format!("surplus: {why}"))
                }
                _ => Ok(()),
            },
        }
    }

    /// Returns the family in which the object is a child.
    fn apply(&mut self, commit: &Commit) -> Option<&mut Family> {
        if let ("deployments" | "replicasets" | "statefulsets" | "jobs", Some(owner)) = (commit.resource, &commit.after)
        {
            let specs = &mut self.0.entry(owner.uid().to_owned()).or_default().specs;
            specs.insert(count(&owner["metadata"]["generation"]), owner.clone());
            specs.retain(|&generation, _| generation >= count(&owner["status"]["observedGeneration"]));
        }
        if !["pods", "replicasets"].contains(&commit.resource) {
            return None;
        }
        if let Some(before) = &commit.before {
            self.family_of(before).map(|family| family.children.remove(before.name()));
        }
        let family = self.family_of(subject(commit))?;
        family.children.extend(commit.after.iter().map(|after| (after.name().to_owned(), after.clone())));
        Some(family)
    }

    fn family_of(&mut self, child: &Object) -> Option<&mut Family> {
        self.0.get_mut(text(&controller(child)?["uid"]))
    }
}

impl Family {
    fn check_creation(&mut self, created: &Object) -> Verdict {
        let (owner, most) = (self.newest(), self.replicas().max().unwrap_or_default());
        let active = self.count(is_active);
        match text(&owner["kind"]) {
            "ReplicaSet" if active > most => Err(format!("there are {active} pods, and at most {most} are wanted")),
            "ReplicaSet" => {
                // The controller has counted no more pods than it wants.
                self.unseen_ends = self.unseen_ends.min(most - active);
                Ok(())
            }
            "StatefulSet" if ordinal(created) >= most => Err(format!("at most {most} pods are wanted")),
            "Job" => {
                let (spec, done) = (&owner["spec"], self.count(|pod| phase(pod) == "Succeeded"));
                let is_surplus = active > count(&spec["parallelism"]) || active + done > count(&spec["completions"]);
                if is_surplus { Err(format!("{active} pods are active, and {done} done")) } else { Ok(()) }
            }
            "Deployment" if self.count(|set| image(set) == image(created)) > 1 => {
                Err("there is a ReplicaSet for this template".into())
            }
            _ => Ok(()),
        }
    }

    fn check_deletion(&self, deleted: &Object) -> Verdict {
        let (least, left) = (self.replicas().min().unwrap_or_default(), self.count(is_active));
        let is_current = self.specs.values().all(|owner| image(owner) == image(deleted));
        match text(&self.newest()["kind"]) {
            "Deployment" if count(&deleted["spec"]["replicas"]) > 0 => Err("it has not been scaled down".into()),
            _ if !is_active(deleted) => Ok(()),
            "ReplicaSet" if left + self.unseen_ends < least => {
                Err(format!("{left} pods are left, and at least {least} are wanted"))
            }
            "StatefulSet" if ordinal(deleted) < least && is_current => Err("the pod is wanted as it is".into()),
            "Job" => Err("its Job still needs it".into()),
            _ => Ok(()),
        }
    }

    fn newest(&self) -> Arc<Object> {
        self.specs.values().next_back().expect("a family begins with its owner").clone()
    }

    fn replicas(&self) -> impl Iterator<Item = usize> {
        self.specs.values().map(|owner| count(&owner["spec"]["replicas"]))
    }

    fn count(&self, counts: impl Fn(&Object) -> bool) -> usize {
        self.children.values().filter(|child| counts(child)).count()
    }
}

/// The garbage collector deletes only what has owners, all of which are gone or wait for it to go.
fn check_garbage(deleted: &Object, server: &ApiServer) -> Verdict {
    let waits = |owner: &Object| {
        owner.is_terminating() && items(&owner["metadata"]["finalizers"]).iter().any(|it| it == "foregroundDeletion")
    };
    let mut stored = owners(deleted).iter().filter_map(|owner| find_owner(server, deleted.namespace(), owner));
    match stored.find(|owner| !waits(owner)) {
        Some(owner) => Err(format!("no garbage: its owner {} exists", owner.name())),
        None if owners(deleted).is_empty() => Err("no garbage: it has no owner".into()),
        None => Ok(()),
    }
}

fn has_live_controller(object: &Object, server: &ApiServer) -> bool {
    controller(object).and_then(|it| find_owner(server, object.namespace(), it)).is_some_and(|it| !it.is_terminating())
}

fn ends_a_pod(commit: &Commit) -> bool {
    let is_active = |pod: &Option<Arc<Object>>| pod.as_deref().is_some_and(is_active);
    commit.resource == "pods" && is_active(&commit.before) && !is_active(&commit.after)
}

fn ordinal(pod: &Object) -> usize {
    pod.name().rsplit('-').next().and_then(|ordinal| ordinal.parse().ok()).unwrap_or(usize::MAX)
}
