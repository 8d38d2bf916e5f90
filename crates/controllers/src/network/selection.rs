//! Finds the Services that select a pod.
//!
//! Their index is a trie of selectors. Only the branches that the pod's labels spell are walked, so the cost does not
//! grow with the number of Services, even if all their selectors share some labels.

use std::sync::Arc;

use shoal_runtime::{Cache, Meta, kinds::service::Service};

pub(super) fn services_selecting(services: &Cache<Service>, pod: &Meta) -> Vec<Arc<Service>> {
    let labels: Vec<_> = pod.labels.iter().map(|(key, value)| [key.as_str(), value.as_str()]).collect();
    let mut found = Vec::new();
    walk(services, &mut vec![pod.namespace.as_str()], &labels, &mut found);
    found
}

fn walk<'a>(
    services: &Cache<Service>,
    path: &mut Vec<&'a str>,
    labels: &[[&'a str; 2]],
    found: &mut Vec<Arc<Service>>,
) {
    if labels.is_empty() || !services.has_indexed(Service::selector_branch(path)) {
        return;
    }
    for (at, label) in labels.iter().enumerate() {
        path.extend(label);
        found.extend(services.indexed(Service::selector_leaf(path)));
        walk(services, path, &labels[at + 1..], found);
        path.truncate(path.len() - label.len());
    }
}
