//! What must hold of the stored objects once the faults are over and the fleet has caught up.

use std::sync::Arc;

use shoal_apiserver::{ApiServer, Object};
use shoal_sharding::{Layout, Slot};

use super::{Verdict, Workloads};
use crate::objects::{
    LABELLED, SLOT_LABEL, controller, count, find_owner, image, is_active, items, owners, phase, slot, stored_plan,
    text,
};

const RESOURCES: [&str; 11] = [
    "namespaces",
    "deployments",
    "statefulsets",
    "replicasets",
    "jobs",
    "services",
    "endpointslices",
    "pods",
    "controllerrevisions",
    "configmaps",
    "secrets",
];

pub fn check(server: &ApiServer, workloads: &Workloads, labels: bool) -> Verdict {
    let layout = stored_plan(server).ok_or("there is no plan")?.layout().clone();
    let (pods, sets, slices) = (server.list("pods"), server.list("replicasets"), server.list("endpointslices"));
    for resource in RESOURCES {
        for object in server.list(resource) {
            let verdict = check_metadata(&object, server, (labels && LABELLED.contains(&resource)).then_some(&layout))
                .and_then(|()| match resource {
                    "deployments" => {
                        let pods = children(&object, &sets).flat_map(|set| children(set, &pods));
                        check_replicas(&object, pods, &["replicas", "updatedReplicas", "availableReplicas"])
                    }
                    "statefulsets" => check_replicas(
                        &object,
                        children(&object, &pods),
                        &["replicas", "updatedReplicas", "readyReplicas"],
                    ),
                    "replicasets" => check_replicas(&object, children(&object, &pods), &["replicas", "readyReplicas"]),
                    "jobs" => check_job(&object, &pods, workloads.is_disturbed(&object)),
                    "services" => check_service(&object, &pods, &slices),
                    _ => Ok(()),
                });
            verdict.map_err(|cause| format!("{resource} {}/{} {cause}", object.namespace(), object.name()))?;
        }
    }
    Ok(())
}

/// `layout` is what its slot label must follow, if anything.
fn check_metadata(object: &Object, server: &ApiServer, layout: Option<&Layout>) -> Verdict {
    let label = object.label(SLOT_LABEL).zip(layout);
    if object.is_terminating() {
        Err(format!("is still terminating, with finalizers {}", object["metadata"]["finalizers"]))
    } else if owners(object).iter().any(|owner| find_owner(server, object.namespace(), owner).is_none()) {
        Err("has outlived an owner".into())
    } else if label.is_some_and(|(label, layout)| Slot::from_label(label) != Some(slot(object, layout))) {
        Err("has a wrong slot label".into())
    } else {
        Ok(())
    }
}

fn children<'a>(owner: &'a Object, all: &'a [Arc<Object>]) -> impl Iterator<Item = &'a Object> {
    all.iter().map(|it| &**it).filter(|it| controller(it).is_some_and(|reference| reference["uid"] == owner.uid()))
}

/// A workload has just the pods that it wants, and these `counts` in its status say so.
fn check_replicas<'a>(workload: &Object, pods: impl Iterator<Item = &'a Object>, counts: &[&str]) -> Verdict {
    let (wanted, status, pods) = (count(&workload["spec"]["replicas"]), &workload["status"], Vec::from_iter(pods));
    if pods.len() != wanted || pods.iter().any(|pod| image(pod) != image(workload) || phase(pod) != "Running") {
        let pods = Vec::from_iter(pods.iter().map(|pod| (pod.name(), image(pod), phase(pod))));
        return Err(format!("wants {wanted} pods of {}, and has {pods:?}", image(workload)));
    }
    let is_current = status["observedGeneration"] == workload["metadata"]["generation"];
    if is_current && counts.iter().all(|name| count(&status[name]) == wanted) {
        Ok(())
    } else {
        Err(format!("has {wanted} pods at generation {}, and the status {status}", workload["metadata"]["generation"]))
    }
}

/// If it `is_disturbed`, a create that was held up past the timer may have added a pod after it had finished.
fn check_job(job: &Object, pods: &[Arc<Object>], is_disturbed: bool) -> Verdict {
    let (wanted, status) = (count(&job["spec"]["completions"]), &job["status"]);
    let is_complete = items(&status["conditions"]).iter().any(|it| it["type"] == "Complete" && it["status"] == "True");
    let is_done = |pod: &Object| !is_active(pod) && items(&pod["metadata"]["finalizers"]).is_empty();
    let succeeded = children(job, pods).filter(|pod| phase(pod) == "Succeeded").count();
    let counted = count(&status["succeeded"]);
    if is_complete
        && (counted == succeeded || (is_disturbed && counted < succeeded))
        && counted >= wanted
        && children(job, pods).all(is_done)
    {
        Ok(())
    } else {
        Err(format!("wants {wanted} completions, has {succeeded}, and the status {status}"))
    }
}

fn check_service(service: &Object, pods: &[Arc<Object>], slices: &[Arc<Object>]) -> Verdict {
    if children(service, slices).next().is_none() {
        return Err("has no EndpointSlice".into());
    }
    let selected =
        pods.iter().filter(|pod| pod.namespace() == service.namespace() && pod.label("app") == Some(service.name()));
    let mut wanted = Vec::from_iter(selected.map(|pod| (text(&pod["status"]["podIP"]), true)));
    let endpoints = children(service, slices).flat_map(|slice| items(&slice["endpoints"]));
    let mut published =
        Vec::from_iter(endpoints.map(|it| (text(&it["addresses"][0]), it["conditions"]["ready"] == true)));
    wanted.sort_unstable();
    published.sort_unstable();
    if wanted == published { Ok(()) } else { Err(format!("selects {wanted:?}, and its slices have {published:?}")) }
}
