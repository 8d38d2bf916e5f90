//! Autoscalers, disruption budgets and quotas.

mod autoscaler;
mod disruption;

use shoal_testbed::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    [autoscaler::tests(), disruption::tests()].into_iter().flatten().collect()
}
