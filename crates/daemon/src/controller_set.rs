//! Which controllers a worker runs beside API servers of a given version, and how they behave.

use std::collections::BTreeMap;

use anyhow::Result;
use shoal_api::Directory;
use shoal_controllers::{
    CONTROLLERS,
    settings::{Features, FlagError, Settings},
};
use shoal_runtime::{Engine, EngineOptions, Health, Permission, PreflightError, RateLimit, Registration};
use shoal_sharding::KubeVersion;
use shoal_worker::{ControllerSet, EngineThread};
use tracing::subscriber::{NoSubscriber, with_default};

use crate::flags::{FleetFlags, WorkerFlags};

/// All that a worker's controllers are made from, but for the API servers' version.
pub struct ControllerSetBuilder {
    pub thread: EngineThread,
    directory: Directory,
    controllers: Vec<String>,
    settings: Settings,
    options: EngineOptions,
    health: Health,
}

impl ControllerSetBuilder {
    /// Fails if the controllers' flags are wrong whatever the version. It sends no request.
    pub fn new(
        thread: EngineThread,
        directory: &Directory,
        health: &Health,
        fleet: &FleetFlags,
        flags: &WorkerFlags,
    ) -> Result<Self> {
        let mut settings = flags.settings.clone();
        settings.identity.kubeconfig_ca = thread.client.root_ca_pem();
        if fleet.client_options().kubeconfig.is_none() {
            settings.identity.pod_namespace = Some(directory.namespace().to_owned());
        }
        let qps = flags.kube_api_qps.filter(|qps| *qps > 0.0);
        let options = EngineOptions {
            fleet: directory.fleet().clone(),
            label_objects: flags.label_objects,
            rate_limit: qps.map(|qps| RateLimit { qps, burst: flags.kube_api_burst }),
            watch_silence: flags.watch_silence.unwrap_or(EngineOptions::default().watch_silence),
        };
        let (directory, controllers) = (directory.clone(), flags.controllers.clone());
        let builder = Self { thread, directory, controllers, settings, options, health: health.clone() };
        let features = KubeVersion::supported().find_map(|servers| builder.resolve(servers).ok());
        builder.select_quietly(features.unwrap_or_default())?;
        Ok(builder)
    }

    /// The controllers to start with, where `own` is the version of the worker's API server, if that tells it. The
    /// check of their rights includes those that the process `also_needs`.
    pub async fn first(&self, own: Option<KubeVersion>, also_needs: &[Permission]) -> Result<ControllerSet> {
        // A plan that cannot be read now is followed once it can.
        let plan = self.directory.read_plan().await.ok().flatten().and_then(|stored| stored.plan.ok());
        let planned = plan.and_then(|plan| plan.kubernetes());
        // With no word of the version, the oldest that suits the flags asks the least of the server.
        let mut guesses = planned.into_iter().chain(KubeVersion::supported());
        let own = own.or_else(|| guesses.find(|it| self.resolve(*it).is_ok())).unwrap_or(KubeVersion::OLDEST);
        let servers = planned.map_or(own, |planned| planned.min(own));
        // The plan may be out of date, and the coordinator that would correct it may be in this very process.
        self.build(if self.resolve(servers).is_ok() { servers } else { own }, also_needs).await
    }

    /// The controllers that suit `servers`, unless those that were made for the `former` servers do.
    pub async fn next(&self, servers: KubeVersion, former: Option<KubeVersion>) -> Result<Option<ControllerSet>> {
        if former.and_then(|former| self.resolve(former).ok()) == Some(self.resolve(servers)?) {
            return Ok(None);
        }
        self.build(servers, &[]).await.map(Some)
    }

    async fn build(&self, servers: KubeVersion, also_needs: &[Permission]) -> Result<ControllerSet> {
        let features = self.resolve(servers)?;
        let check = async |engine: &Engine| {
            self.thread.preflight([also_needs, &engine.permissions()].concat(), &self.health).await
        };
        let (mut engine, mut left_out) = (self.engine(self.select(features)?), BTreeMap::new());
        let mut checked = check(&engine).await;
        if let Err(PreflightError::Forbidden(missing)) = &checked {
            left_out = gated_without_rights(&engine, missing);
        }
        if !left_out.is_empty() {
            let mut controllers = self.select_quietly(features)?;
            controllers.retain(|controller| !left_out.contains_key(controller.name()));
            engine = self.engine(controllers);
            checked = check(&engine).await;
        }
        checked?;
        left_out.iter().for_each(|(controller, reason)| tracing::warn!("{controller}: {reason}"));
        Ok(ControllerSet { engine, version: Some(features.version()), made_for: Some(servers), left_out })
    }

    fn resolve(&self, servers: KubeVersion) -> Result<Features, FlagError> {
        self.settings.feature_flags.resolve(servers)
    }

    fn select(&self, features: Features) -> Result<Vec<Registration>, FlagError> {
        shoal_controllers::select(&self.controllers, &Settings { features, ..self.settings.clone() })
    }

    /// The same, without warnings that would be given twice.
    fn select_quietly(&self, features: Features) -> Result<Vec<Registration>, FlagError> {
        with_default(NoSubscriber::new(), || self.select(features))
    }

    fn engine(&self, controllers: Vec<Registration>) -> Engine {
        let start = if self.directory.is_shadow() { Engine::shadow } else { Engine::start };
        start(self.thread.client.clone(), self.options.clone(), controllers, self.health.clone())
    }
}

/// The controllers behind a gate that need some of the `missing` rights, each with why it stays off. A new version
/// turns such gates on, and RBAC that was written for an older one must not keep the other controllers from running.
fn gated_without_rights(engine: &Engine, missing: &[Permission]) -> BTreeMap<String, String> {
    let gated = CONTROLLERS.iter().filter(|descriptor| !descriptor.gates.is_empty());
    let lacking = gated.filter_map(|descriptor| {
        let lacked = engine.permissions_of(descriptor.name).filter(|needed| missing.contains(needed));
        let lacked = lacked.map(ToString::to_string).collect::<Vec<_>>().join(", ");
        let reason = format!("it stays off until the worker is allowed to {lacked}, and is restarted");
        (!lacked.is_empty()).then(|| (descriptor.name.to_owned(), reason))
    });
    lacking.collect()
}
