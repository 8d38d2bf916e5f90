//! Autoscalers, disruption budgets and quotas.

mod autoscaler;
mod disruption;
mod resource_quota;

use shoal_testbed::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    [autoscaler::tests(), disruption::tests(), resource_quota::tests()].into_iter().flatten().collect()
}
