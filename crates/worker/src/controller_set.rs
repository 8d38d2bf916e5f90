//! The controllers that a worker runs beside API servers of one version.

use std::collections::BTreeMap;

use shoal_api::v1;
use shoal_runtime::Engine;
use shoal_sharding::{KubeVersion, handoff::Profile};

/// A set of controllers.
#[derive(Clone)]
pub struct ControllerSet {
    /// What runs them.
    pub engine: Engine,
    /// The version of kube-controller-manager that they behave as, unless they are a custom operator's.
    pub version: Option<KubeVersion>,
    /// The version of the API servers that they were made for.
    pub made_for: Option<KubeVersion>,
    /// Those that were asked for and cannot run, each with the reason.
    pub left_out: BTreeMap<String, String>,
}

impl From<Engine> for ControllerSet {
    fn from(engine: Engine) -> Self {
        Self { engine, version: None, made_for: None, left_out: BTreeMap::new() }
    }
}

impl ControllerSet {
    /// The greeting of a worker that runs them, as far as they and its `profile` decide it.
    pub(crate) fn hello(&self, profile: &Profile) -> v1::Hello {
        let Self { engine, version, left_out, .. } = self;
        let controllers = engine.controllers().iter().map(|controller| controller.name.to_owned()).collect();
        let absent = engine.absent_kinds().into_iter().map(|(controller, kind)| {
            (controller.to_owned(), format!("the API server does not serve {kind}, so the work that needs it is idle"))
        });
        let shortfalls = left_out.clone().into_iter().chain(absent);
        v1::Hello {
            lacks: engine.lacks().iter().map(|(role, reason)| (role.name().into(), reason.clone())).collect(),
            kubernetes: version.map(String::from).unwrap_or_default(),
            shortfalls: shortfalls.map(|(controller, reason)| v1::Shortfall { controller, reason }).collect(),
            ..v1::Hello::new(&Profile { offers: engine.offers(), ..profile.clone() }, controllers)
        }
    }
}
