//! Keeps each PodDisruptionBudget's status, from which the API server decides whether to grant an eviction.
//!
//! The server spends the budget in the same status. Each write here is conditional, so none undoes an eviction.

mod owners;
mod stale;
mod status;

use std::{sync::Arc, time::Duration};

use shoal_runtime::{
    Cache, Change, Context, Controller, EventType, Memory, ObjectKey, Registration, Resource, Result, Scope, Uid,
    kinds::{
        Pod,
        disruption_budget::{BudgetStatus, DisruptionBudget},
    },
};
use shoal_seams::HashSet;

use self::owners::{Expected, Owners};
use super::in_go_syntax;

const ACCOUNT: Option<&str> = Some("disruption-controller");

/// How soon to look again for a controller that is missing or has no scale. Stock's period for finding new kinds.
const OWNER_RETRY: Duration = Duration::from_secs(30);

pub(crate) fn register() -> Registration {
    let budgets = Registration::new(|setup| {
        setup.widen_for::<DisruptionBudget>(|_| true);
        let budgets = setup.watch_primary::<DisruptionBudget>();
        let pods = setup.watch_with(&budgets, |budgets, change: Change<&Pod>, keys| {
            if concerns_budgets(change) {
                let budgets = budgets.in_namespace(&change.latest().meta.namespace);
                let affected = budgets.iter().filter(|it| change.versions().any(|pod| it.selects(&pod.meta)));
                keys.add_all(affected.map(|budget| budget.meta.key()));
            }
        });
        Budgets { owners: Owners::watch(setup, &budgets), budgets, pods, warned: Memory::default() }
    });
    budgets.and(stale::register())
}

fn concerns_budgets(change: Change<&Pod>) -> bool {
    match change {
        // After a handoff the budgets are replayed too, and queue themselves.
        Change::Existing(_) => false,
        Change::Updated { old, new } => {
            (old.is_ready(), old.meta.is_terminating()) != (new.is_ready(), new.meta.is_terminating())
                || old.meta.labels != new.meta.labels
                || old.meta.controller() != new.meta.controller()
        }
        Change::Added(_) | Change::Deleted(_) | Change::Vanished(_) => true,
    }
}

struct Budgets {
    budgets: Cache<DisruptionBudget>,
    pods: Cache<Pod>,
    owners: Owners,
    /// The pods of each budget that have been told that they have several.
    warned: Memory<HashSet<Uid>>,
}

impl Controller for Budgets {
    const NAME: &'static str = "disruption";
    const ACCOUNT: Option<&'static str> = ACCOUNT;
    const COMPONENT: &'static str = "controllermanager";
    const SCOPE: Scope = Scope::Home;
    const CONCURRENCY: usize = super::CONCURRENT_PASSES;

    /// Events go with a change of status, so that a budget at rest causes no writes.
    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let Some(budget) = self.budgets.get(key) else {
            self.warned.forget(key);
            return Ok(());
        };
        let selected = budget.spec.selector.as_ref().map(|selector| self.pods.matching(&key.namespace, selector));
        let pods = selected.unwrap_or_default();
        let expected = match status::needs_scale(&budget.spec) {
            true => self.owners.expected(cx, &pods).await,
            false => Ok(Expected::Pods(pods.len() as u32)),
        };
        let expected = match expected {
            Ok(Expected::Pods(count)) => count,
            Ok(Expected::Unknowable(reason)) => {
                cx.wake_after(OWNER_RETRY);
                return fail_safe(cx, &budget, reason).await;
            }
            Err(error) if error.is_failure() => return fail_safe(cx, &budget, error.to_string()).await.and(Err(error)),
            Err(error) => return Err(error),
        };

        let status = status::calculate(&budget, &pods, expected, cx.now());
        if let Some(expiry) = status::next_expiry(&status) {
            cx.wake_at(expiry);
        }
        if status != budget.status && !(status::can_wait(&budget.status, &status) && cx.defer()) {
            cx.api::<DisruptionBudget>().update_status(&budget.meta, &status).await?;
            report(cx, &budget, &pods, &status);
            self.report_overlaps(cx, &budget, &pods);
        }
        Ok(())
    }
}

/// Forbids evictions while nobody knows how many would be safe.
async fn fail_safe(cx: &Context, budget: &DisruptionBudget, reason: String) -> Result {
    let status = status::failed(&budget.status, &reason, cx.now());
    if status != budget.status {
        let message = format!("Failed to calculate the number of expected pods: {reason}");
        cx.api::<DisruptionBudget>().update_status(&budget.meta, &status).await?;
        cx.event(DisruptionBudget::KIND, &budget.meta, EventType::Warning, "CalculateExpectedPodCountFailed", message);
    }
    Ok(())
}

fn report(cx: &Context, budget: &DisruptionBudget, pods: &[Arc<Pod>], status: &BudgetStatus) {
    if pods.is_empty() {
        cx.event(DisruptionBudget::KIND, &budget.meta, EventType::Normal, "NoPods", "No matching pods found");
    }
    if status::needs_scale(&budget.spec) && pods.iter().any(|pod| pod.meta.controller().is_none()) {
        let message = format!(
            "Pods selected by this PodDisruptionBudget (selector: {}) were found to be unmanaged. As a result, the \
             status of the PDB cannot be calculated correctly, which may result in undefined behavior. To account for \
             these pods please set \".spec.minAvailable\" field of the PDB to an integer value.",
            in_go_syntax(budget.spec.selector.as_ref())
        );
        cx.event(DisruptionBudget::KIND, &budget.meta, EventType::Warning, "UnmanagedPods", message);
    }
    for pod in pods.iter().filter(|pod| !pod.meta.is_terminating()) {
        let [was_due, is_due] = [&budget.status, status].map(|it| it.disrupted_pods.contains_key(&pod.meta.name));
        if was_due && !is_due {
            let message = format!("Pod was expected by PDB {} to be deleted but it wasn't", budget.meta.key());
            cx.event(Pod::KIND, &pod.meta, EventType::Warning, "NotDeleted", message);
        }
    }
}

impl Budgets {
    /// The API server refuses to evict a pod that has more than one budget.
    fn report_overlaps(&self, cx: &Context, budget: &DisruptionBudget, pods: &[Arc<Pod>]) {
        let (neighbours, earlier) =
            (self.budgets.in_namespace(&budget.meta.namespace), self.warned.recall(&budget.meta));
        let mut warned = HashSet::default();
        for Pod { meta: pod, .. } in pods.iter().map(Arc::as_ref) {
            let others = neighbours.iter().filter(|other| other.meta.name != budget.meta.name && other.selects(pod));
            let Some(other) = others.map(|other| &other.meta.name).min() else { continue };
            warned.insert(pod.uid.clone());
            if earlier.as_ref().is_none_or(|earlier| !earlier.contains(&pod.uid)) {
                let (namespace, name, first) = (&pod.namespace, &pod.name, other.min(&budget.meta.name));
                let message = format!(
                    "Pod {namespace:?}/{name:?} matches multiple PodDisruptionBudgets.  Chose {first:?} arbitrarily."
                );
                cx.event(Pod::KIND, pod, EventType::Warning, "MultiplePodDisruptionBudgets", message);
            }
        }
        self.warned.keep(cx, &budget.meta, warned);
    }
}
