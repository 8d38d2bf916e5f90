//! Tells a target that is idle at zero replicas, and must wake when its metrics say so, from one that a person stopped.

use shoal_runtime::{
    Truth,
    kinds::autoscaler::{Autoscaler, AutoscalerSpec},
};

use super::report::{Report, SCALED_TO_ZERO};
use crate::settings::{Features, Gate};

/// When a target at zero counts as idle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Idleness {
    /// Whenever `minReplicas` is zero. Before 1.36, `HPAScaleToZero` only had the API server accept that.
    ByMinimum,
    /// If the `ScaledToZero` condition says that the autoscaler took it there.
    ByCondition,
    Never,
}

impl Idleness {
    pub(super) fn of(features: Features) -> Self {
        match (features.since(36), features.has(Gate::HPAScaleToZero)) {
            (false, _) => Self::ByMinimum,
            (true, true) => Self::ByCondition,
            (true, false) => Self::Never,
        }
    }

    /// Whether the autoscaler's target, which is at zero, is idle.
    pub(super) fn holds(self, autoscaler: &Autoscaler) -> bool {
        let may_stay = autoscaler.spec.min_replicas == Some(0);
        match self {
            Self::ByMinimum => may_stay,
            Self::ByCondition => is_marked(autoscaler) && (!may_stay || measures_without_pods(&autoscaler.spec)),
            Self::Never => false,
        }
    }

    /// Whether a target that is given this size could never wake without the condition.
    pub(super) fn needs_mark(self, spec: &AutoscalerSpec, size: u32) -> bool {
        self == Self::ByCondition && size == 0 && measures_without_pods(spec)
    }

    /// Sets the condition for a target that is given this size.
    pub(super) fn mark(self, spec: &AutoscalerSpec, size: u32, report: &mut Report) {
        if self.needs_mark(spec, size) {
            report.set(SCALED_TO_ZERO, true, "ScaledToZero", "the HPA controller scaled the workload to zero");
        } else if self == Self::ByCondition {
            report.set(
                SCALED_TO_ZERO,
                false,
                "NotScaledToZero",
                "the HPA controller did not scale the workload to zero",
            );
        } else {
            report.remove(SCALED_TO_ZERO);
        }
    }
}

pub(super) fn is_marked(autoscaler: &Autoscaler) -> bool {
    autoscaler.status.conditions.iter().any(|it| it.name == SCALED_TO_ZERO && it.status == Truth::True)
}

fn measures_without_pods(spec: &AutoscalerSpec) -> bool {
    spec.metrics.iter().any(|metric| metric.object.is_some() || metric.external.is_some())
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use shoal_sharding::KubeVersion;

    use super::{Idleness::*, *};

    #[test]
    fn the_gate_matters_from_1_36_and_is_on_from_1_37() {
        let stock = |minor| Features::of(KubeVersion::v1(minor));
        assert_eq!([35, 36, 37].map(stock).map(Idleness::of), [ByMinimum, Never, ByCondition]);
        assert_eq!(
            [35, 36].map(|it| Idleness::of(stock(it).with(Gate::HPAScaleToZero, true))),
            [ByMinimum, ByCondition]
        );
    }

    #[test]
    fn a_target_that_a_person_stopped_is_not_idle() {
        for (least, source, marked, expected) in [
            (0, "external", "True", [true, true, false]),
            (0, "object", "True", [true, true, false]),
            (0, "external", "False", [true, false, false]),
            (0, "resource", "True", [true, false, false]),
            (2, "resource", "True", [false, true, false]),
            (2, "external", "False", [false, false, false]),
        ] {
            let autoscaler = json!({
                "spec": {"minReplicas": least, "metrics": [{source: {}}]},
                "status": {"conditions": [{"type": SCALED_TO_ZERO, "status": marked}]},
            });
            let autoscaler = serde_json::from_value(autoscaler).unwrap();
            let found = [ByMinimum, ByCondition, Never].map(|rule| rule.holds(&autoscaler));
            assert_eq!(found, expected, "{least} {source} {marked}");
        }
    }
}
