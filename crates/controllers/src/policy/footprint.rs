//! How much of a resource a pod takes, all its containers together.

use shoal_runtime::{
    TextMap,
    kinds::{ContainerDemands, Demands, Pod, Requirements, Stage},
};

use crate::quantity::Quantity;

/// One of the two figures that a pod gives for a resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Figure {
    Request,
    Limit,
}

/// Which amount counts for a container that is being resized.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Basis {
    /// What its spec says.
    Wanted,
    /// What its node says.
    Held,
    /// The greater of the two.
    Greater,
}

impl Figure {
    fn of(self, requirements: &Requirements, resource: &str) -> Option<Quantity> {
        match self {
            Self::Request => amount(&requirements.requests, resource),
            Self::Limit => amount(&requirements.limits, resource),
        }
    }
}

impl Basis {
    /// The most that a pod can come to hold. A resize that its node has refused never takes effect.
    pub(super) fn at_most(pod: &Pod) -> Self {
        let refused = pod.condition("PodResizePending").is_some_and(|pending| pending.reason == "Infeasible");
        if refused { Self::Held } else { Self::Greater }
    }
}

pub(super) fn amount(amounts: &TextMap, resource: &str) -> Option<Quantity> {
    amounts.get(resource)?.parse().ok()
}

/// The pod's request or limit for `resource`, overhead included. `None` if nothing in the pod mentions it.
pub(super) fn total(demands: &Demands, figure: Figure, resource: &str, basis: Basis) -> Option<Quantity> {
    let own = figure.of(&demands.pod, resource).or_else(|| peak(&demands.containers, figure, resource, basis));
    // A pod without a limit does not get one from its overhead.
    let is_unlimited = figure == Figure::Limit && own.is_none_or(Quantity::is_zero);
    sum(own, amount(&demands.overhead, resource).filter(|_| !is_unlimited))
}

/// The most that the containers take at any one time.
fn peak(containers: &[ContainerDemands], figure: Figure, resource: &str, basis: Basis) -> Option<Quantity> {
    let (mut running, mut peak) = (None, None);
    for container in containers {
        let with_it = sum(running, of_container(container, figure, resource, basis));
        peak = peak.max(with_it);
        if container.stage != Stage::Init {
            running = with_it;
        }
    }
    peak
}

fn of_container(container: &ContainerDemands, figure: Figure, resource: &str, basis: Basis) -> Option<Quantity> {
    let wanted = figure.of(&container.wanted, resource);
    let Some(resizing) = &container.resizing else { return wanted };
    let allocated = amount(&resizing.allocated, resource).filter(|_| figure == Figure::Request);
    let held = figure.of(&resizing.enacted, resource).max(allocated);
    match basis {
        Basis::Wanted => wanted,
        Basis::Held => held,
        Basis::Greater => held.max(wanted),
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

    fn cpu(demands: &Demands, figure: Figure, basis: Basis) -> Option<i64> {
        total(demands, figure, "cpu", basis).map(Quantity::whole)
    }

    #[test]
    fn an_init_container_runs_beside_the_sidecars_before_it() {
        use Stage::*;
        let request = |containers| cpu(&pod(containers), Figure::Request, Basis::Greater);
        assert_eq!(request(&[(Init, "5"), (Sidecar, "1"), (Regular, "2")]), Some(5));
        assert_eq!(request(&[(Sidecar, "1"), (Init, "5"), (Regular, "2")]), Some(6));
        assert_eq!(request(&[(Sidecar, "1"), (Init, "2"), (Regular, "2"), (Regular, "2")]), Some(5));
    }

    #[test]
    fn the_pods_own_figure_wins_and_overhead_makes_no_limit() {
        let demands = Demands { pod: requests("4"), overhead: [("cpu", "1")].into(), ..pod(&[(Stage::Regular, "2")]) };
        assert_eq!([Figure::Request, Figure::Limit].map(|it| cpu(&demands, it, Basis::Greater)), [Some(5), None]);
    }

    #[test]
    fn a_resize_counts_by_its_basis() {
        for (wanted, expected) in [("1", [1, 3, 3]), ("9", [9, 3, 9])] {
            let mut demands = pod(&[(Stage::Regular, wanted)]);
            demands.containers[0].resizing =
                Some(Resizing { enacted: requests("2"), allocated: [("cpu", "3")].into() });
            let bases = [Basis::Wanted, Basis::Held, Basis::Greater];
            assert_eq!(bases.map(|basis| cpu(&demands, Figure::Request, basis)), expected.map(Some));
        }
    }
}
