//! Isolated namespaces and stalled workers, in the words that `status`, `doctor` and `explain` share.

use std::time::Duration;

use shoal_api::v1;

use super::output::span;

/// Why a namespace is isolated, and what comes next.
pub fn isolation(it: &v1::IsolatedNamespace) -> String {
    let deed = match it.stalled_controller.as_str() {
        "" => format!("worker {} died while working on it", it.worker),
        controller => format!("the {controller} controller of worker {} stalled on it", it.worker),
    };
    if it.retrying {
        format!("namespace {} is served again, on trial: {deed}", it.namespace)
    } else {
        let wait = span(Duration::from_secs(it.retry_in_ms.div_ceil(1000).max(1)));
        format!("namespace {} is isolated, and is retried in {wait}: {deed}", it.namespace)
    }
}

/// What has stalled on a worker.
pub fn stall(v1::StalledWorker { worker, controller, namespace, blocks_thread }: &v1::StalledWorker) -> String {
    let place = if namespace.is_empty() { String::new() } else { format!(" in namespace {namespace}") };
    match (controller.as_str(), blocks_thread) {
        ("", _) => format!("the controllers of worker {worker} are stuck"),
        (_, true) => format!("the {controller} controller of worker {worker} is stuck{place}, and holds up all others"),
        (_, false) => format!("the {controller} controller of worker {worker} has stalled{place}"),
    }
}
