//! Which release of stock a worker stands for, and the metrics in which stock says that of itself.

use std::sync::{Arc, OnceLock};

use shoal_controllers::settings::{FeatureFlags, Features, Gate, Stage};
use shoal_runtime::metrics;
use shoal_sharding::KubeVersion;
use shoal_worker::ControllerSet;
use tokio::sync::watch;

/// The version and the gates that a worker's controllers follow. They change when the API servers are upgraded.
#[derive(Clone, Default)]
pub struct Release(Arc<OnceLock<(watch::Receiver<ControllerSet>, FeatureFlags)>>);

impl Release {
    /// Follows a worker's controllers from now on, and exports the metrics. Call it once.
    pub fn follow(&self, controllers: watch::Receiver<ControllerSet>, flags: FeatureFlags) {
        self.0.get_or_init(|| (controllers, flags));
        self.clone().export_build();
        self.clone().export_gates();
        export_constants();
    }

    /// Unknown until an API server has answered.
    pub fn features(&self) -> Option<Features> {
        let (controllers, flags) = self.0.get()?;
        flags.resolve(controllers.borrow().made_for?).ok()
    }

    /// The version to pass for, which is the newest that is tested until the API servers' is known.
    pub fn version(&self) -> KubeVersion {
        self.features().map_or(KubeVersion::NEWEST_TESTED, Features::version)
    }

    /// Such as `1.34.0+shoal.0.1.0`. Alerts on version skew read the start of it.
    pub fn full_version(&self) -> String {
        format!("{}.0+shoal.{}", self.version(), super::VERSION)
    }

    fn export_build(self) {
        const KNOWN: [&str; 5] = ["major", "minor", "git_version", "compiler", "platform"];
        const BLANK: [&str; 4] = ["build_date", "git_commit", "git_tree_state", "go_version"];
        let help = "[BETA] 1, with the version of Kubernetes that this worker behaves as.";
        metrics::sampled_gauges("kubernetes_build_info", help, &[&KNOWN[..], &BLANK].concat(), move |gauges| {
            let (version, full, platform) =
                (self.version().to_string(), format!("v{}", self.full_version()), platform());
            let (major, minor) = version.split_once('.').unwrap_or_default();
            let known = [major, minor, &full, "rustc", &platform];
            gauges.with_label_values(&[&known[..], &BLANK.map(|_| "")].concat()).set(1.0);
        });
    }

    fn export_gates(self) {
        let help = "[BETA] 1 if a gate that bears on the controllers is on.";
        metrics::sampled_gauges("kubernetes_feature_enabled", help, &["name", "stage"], move |gauges| {
            let Some(features) = self.features() else { return };
            for &gate in Gate::ALL {
                let stage = match gate.stage(features.version()) {
                    Some(Stage::Alpha) => "ALPHA",
                    Some(Stage::Beta(_)) => "BETA",
                    Some(Stage::Stable | Stage::Locked) => "",
                    None => continue,
                };
                gauges.with_label_values(&[gate.name(), stage]).set(u8::from(features.has(gate)).into());
            }
        });
    }
}

/// As Go names it.
fn platform() -> String {
    let architecture = match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    format!("{}/{architecture}", std::env::consts::OS)
}

/// Beta families that stay 0: shoal withholds no metric, and stock has the others only from the API server's code.
fn export_constants() {
    const HELP: &str = "[BETA] Always 0.";
    for name in [
        "disabled_metrics_total",
        "hidden_metrics_total",
        "apiserver_validation_declarative_validation_mismatch_total",
        "apiserver_validation_declarative_validation_panic_total",
    ] {
        metrics::counters(name, HELP, &[]).with_label_values::<&str>(&[]).inc_by(0);
    }
    for name in ["apiserver_cel_compilation_duration_seconds", "apiserver_cel_evaluation_duration_seconds"] {
        metrics::histogram(name, HELP, metrics::DEFAULT_BUCKETS);
    }
}
