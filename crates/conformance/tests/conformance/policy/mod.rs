//! Autoscalers, disruption budgets and quotas.

mod autoscaler;

use shoal_testbed::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    [autoscaler::tests()].into_iter().flatten().collect()
}
