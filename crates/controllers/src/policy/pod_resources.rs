//! How much of a resource a pod takes, all its containers together.

use shoal_runtime::{
    TextMap,
    kinds::{ContainerDemands, Demands, Pod, Quantity, Requirements, Stage},
};

/// A resource's request or its limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ResourceField {
    Request,
    Limit,
}

/// Which amounts count for a pod that is being resized.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum ResizeBasis {
    /// What its spec says.
    Wanted,
    /// What its node says.
    Held,
    /// The greater of the two.
    Greater,
}

/// The steps of a resize. All of a pod's containers take each one together.
#[derive(Clone, Copy)]
enum ResizeStep {
    Wanted,
    Allocated,
    Enacted,
}

impl ResourceField {
    fn of(self, requirements: &Requirements, resource: &str) -> Option<Quantity> {
        match self {
            Self::Request => amount(&requirements.requests, resource),
            Self::Limit => amount(&requirements.limits, resource),
        }
    }
}

impl ResizeBasis {
    /// The most that a pod can come to hold. A resize that its node has refused never takes effect.
    pub(super) fn at_most(pod: &Pod) -> Self {
        let refused = pod.condition("PodResizePending").is_some_and(|pending| pending.reason == "Infeasible");
        if refused { Self::Held } else { Self::Greater }
    }

    fn steps(self) -> &'static [ResizeStep] {
        match self {
            Self::Wanted => &[ResizeStep::Wanted],
            Self::Held => &[ResizeStep::Allocated, ResizeStep::Enacted],
            Self::Greater => &[ResizeStep::Wanted, ResizeStep::Allocated, ResizeStep::Enacted],
        }
    }
}

pub(super) fn amount(amounts: &TextMap, resource: &str) -> Option<Quantity> {
    amounts.get(resource)?.parse().ok()
}

/// The pod's request or limit for `resource`, overhead included. `None` if nothing in the pod mentions it.
pub(super) fn total(demands: &Demands, field: ResourceField, resource: &str, basis: ResizeBasis) -> Option<Quantity> {
    let own = without_overhead(demands, field, resource, basis);
    // A pod without a limit does not get one from its overhead.
    let is_unlimited = field == ResourceField::Limit && own.is_none_or(Quantity::is_zero);
    sum(own, amount(&demands.overhead, resource).filter(|_| !is_unlimited))
}

pub(super) fn without_overhead(
    demands: &Demands,
    field: ResourceField,
    resource: &str,
    basis: ResizeBasis,
) -> Option<Quantity> {
    // The greatest of the sums, not the sum of each container's greatest: a pod that moves CPU from one container to
    // another never holds both amounts.
    let peaks = basis.steps().iter().filter_map(|&step| peak(&demands.containers, field, resource, step));
    field.of(&demands.pod, resource).or_else(|| peaks.max())
}

/// The most that the containers take at any one time.
fn peak(containers: &[ContainerDemands], field: ResourceField, resource: &str, step: ResizeStep) -> Option<Quantity> {
    let (mut running, mut peak) = (None, None);
    for container in containers {
        let with_it = sum(running, of_container(container, field, resource, step));
        peak = peak.max(with_it);
        if container.stage != Stage::Init {
            running = with_it;
        }
    }
    peak
}

fn of_container(
    container: &ContainerDemands,
    field: ResourceField,
    resource: &str,
    step: ResizeStep,
) -> Option<Quantity> {
    match (&container.resizing, step) {
        (None, _) | (_, ResizeStep::Wanted) => field.of(&container.wanted, resource),
        // A node sets aside only requests.
        (Some(resizing), ResizeStep::Allocated) if field == ResourceField::Request => {
            amount(&resizing.allocated, resource)
        }
        (Some(resizing), _) => field.of(&resizing.enacted, resource),
    }
}

fn sum(a: Option<Quantity>, b: Option<Quantity>) -> Option<Quantity> {
    a.into_iter().chain(b).reduce(|a, b| a + b)
}

#[cfg(test)]
mod tests {
    use shoal_runtime::kinds::Resizing;

    use super::*;

    fn requests(cpu: &str) -> Requirements {
        Requirements { requests: [("cpu", cpu)].into(), ..Requirements::default() }
    }

    fn pod(containers: &[(Stage, &str)]) -> Demands {
        let container = |&(stage, cpu)| ContainerDemands { stage, wanted: requests(cpu), ..Default::default() };
        Demands { containers: containers.iter().map(container).collect(), ..Demands::default() }
    }

    fn cpu(demands: &Demands, field: ResourceField, basis: ResizeBasis) -> Option<i64> {
        total(demands, field, "cpu", basis).map(Quantity::whole)
    }

    #[test]
    fn an_init_container_runs_beside_the_sidecars_before_it() {
        use Stage::*;
        let request = |containers| cpu(&pod(containers), ResourceField::Request, ResizeBasis::Greater);
        assert_eq!(request(&[(Init, "5"), (Sidecar, "1"), (Regular, "2")]), Some(5));
        assert_eq!(request(&[(Sidecar, "1"), (Init, "5"), (Regular, "2")]), Some(6));
        assert_eq!(request(&[(Sidecar, "1"), (Init, "2"), (Regular, "2"), (Regular, "2")]), Some(5));
    }

    #[test]
    fn the_pods_own_figure_wins_and_overhead_makes_no_limit() {
        let demands = Demands { pod: requests("4"), overhead: [("cpu", "1")].into(), ..pod(&[(Stage::Regular, "2")]) };
        assert_eq!(
            [ResourceField::Request, ResourceField::Limit].map(|it| cpu(&demands, it, ResizeBasis::Greater)),
            [Some(5), None]
        );
    }

    #[test]
    fn what_moves_between_containers_counts_once() {
        let mut demands = pod(&[(Stage::Regular, "1"), (Stage::Regular, "2"), (Stage::Sidecar, "4")]);
        for (container, held) in demands.containers.iter_mut().zip(["2", "1"]) {
            container.resizing = Some(Resizing { enacted: requests(held), allocated: [("cpu", held)].into() });
        }
        assert_eq!(cpu(&demands, ResourceField::Request, ResizeBasis::Greater), Some(7));
    }

    #[test]
    fn a_resize_counts_by_its_basis() {
        for (wanted, expected) in [("1", [1, 3, 3]), ("9", [9, 3, 9])] {
            let mut demands = pod(&[(Stage::Regular, wanted)]);
            demands.containers[0].resizing =
                Some(Resizing { enacted: requests("2"), allocated: [("cpu", "3")].into() });
            let bases = [ResizeBasis::Wanted, ResizeBasis::Held, ResizeBasis::Greater];
            assert_eq!(bases.map(|basis| cpu(&demands, ResourceField::Request, basis)), expected.map(Some));
        }
    }
}
