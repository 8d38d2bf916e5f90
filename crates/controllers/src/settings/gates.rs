//! `--feature-gates`.

use clap::Args;

use super::go;

#[derive(Clone, Copy, PartialEq)]
enum Maturity {
    Alpha,
    Beta,
    Stable,
}

macro_rules! gates {
    ($($name:ident: $maturity:ident = $default:literal,)*) => {
        /// A gate that changes what one of stock's controllers does.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(missing_docs, reason = "the names are stock's, and Kubernetes documents them")]
        pub enum Gate {
            $($name,)*
        }

        impl Gate {
            /// All of them.
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            fn facts(self) -> (&'static str, Maturity, bool) {
                match self {
                    $(Self::$name => (stringify!($name), Maturity::$maturity, $default),)*
                }
            }
        }
    };
}

gates! {
    APIServerIdentity: Beta = true,
    ClusterTrustBundle: Beta = false,
    CoordinatedLeaderElection: Beta = false,
    DRAAdminAccess: Beta = true,
    DRADeviceTaints: Alpha = false,
    DRAPrioritizedList: Beta = true,
    DeploymentReplicaSetTerminatingReplicas: Alpha = false,
    DynamicResourceAllocation: Stable = true,
    HPAConfigurableTolerance: Alpha = false,
    InPlacePodVerticalScaling: Beta = true,
    InformerResourceVersion: Alpha = false,
    JobManagedBy: Beta = true,
    MaxUnavailableStatefulSet: Alpha = false,
    PodCertificateRequest: Alpha = false,
    PodDeletionCost: Beta = true,
    PodLevelResources: Beta = true,
    PodObservedGenerationTracking: Beta = true,
    PreferSameTrafficDistribution: Beta = true,
    SELinuxChangePolicy: Beta = true,
    SELinuxMount: Beta = false,
    SELinuxMountReadWriteOncePod: Beta = true,
    StatefulSetSemanticRevisionComparison: Beta = true,
    StorageVersionAPI: Alpha = false,
    StorageVersionMigrator: Alpha = false,
    VolumeAttributesClass: Stable = true,
}

impl Gate {
    /// Those that no controller asks about. shoal behaves as stock does with their defaults.
    pub const FIXED: &[Self] = &[
        Self::CoordinatedLeaderElection,
        Self::DeploymentReplicaSetTerminatingReplicas,
        Self::InPlacePodVerticalScaling,
        Self::MaxUnavailableStatefulSet,
        Self::PodDeletionCost,
        Self::PodLevelResources,
        Self::PodObservedGenerationTracking,
        Self::PreferSameTrafficDistribution,
        Self::SELinuxMount,
        Self::StatefulSetSemanticRevisionComparison,
    ];

    /// Its name in `--feature-gates`.
    pub fn name(self) -> &'static str {
        self.facts().0
    }

    /// Whether it is on unless a flag says otherwise.
    pub fn is_on_by_default(self) -> bool {
        self.facts().2
    }
}

/// Which gates are on.
#[derive(Args, Clone, Debug, Default)]
pub struct FeatureGates {
    /// Turn features on or off, as in DRADeviceTaints=true,AllBeta=false; may be repeated
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = choice)]
    feature_gates: Vec<Choice>,
}

/// One `NAME=BOOL`, or nothing for an empty item.
type Choice = Option<(String, bool)>;

const ALL_ALPHA: &str = "AllAlpha";
const ALL_BETA: &str = "AllBeta";

impl FeatureGates {
    /// The gate's last mention decides; failing that, `AllAlpha` or `AllBeta`; failing that, its default.
    pub fn enabled(&self, gate: Gate) -> bool {
        let (name, maturity, default) = gate.facts();
        let wholesale = match maturity {
            Maturity::Alpha => self.chosen(ALL_ALPHA),
            Maturity::Beta => self.chosen(ALL_BETA),
            Maturity::Stable => None,
        };
        self.chosen(name).or(wholesale).unwrap_or(default)
    }

    /// The names that were given and are no [`Gate`], such as the kubelet's.
    pub fn others(&self) -> impl Iterator<Item = &str> {
        let is_known =
            |name: &str| [ALL_ALPHA, ALL_BETA].contains(&name) || Gate::ALL.iter().any(|it| it.name() == name);
        self.feature_gates.iter().flatten().map(|(name, _)| name.as_str()).filter(move |name| !is_known(name))
    }

    fn chosen(&self, gate: &str) -> Option<bool> {
        self.feature_gates.iter().flatten().rfind(|(name, _)| name == gate).map(|&(_, on)| on)
    }
}

fn choice(text: &str) -> Result<Choice, &'static str> {
    let text = text.trim();
    if text.is_empty() {
        return Ok(None);
    }
    let (name, value) = text.strip_prefix("kube:").unwrap_or(text).split_once('=').unwrap_or_default();
    match (name.trim(), go::boolean(value.trim())) {
        (name, Ok(on)) if !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric()) => {
            Ok(Some((name.to_owned(), on)))
        }
        _ => Err("use NAME=true or NAME=false, separated by commas"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Settings;

    #[test]
    fn a_gate_s_own_last_mention_beats_its_stage() {
        let gates = Settings::parse([
            "--feature-gates=DRADeviceTaints=true,AllAlpha=true,",
            "--feature-gates=kube:DRADeviceTaints=false, AllBeta=false,KubeletPSI=true",
        ])
        .feature_gates;
        assert!(!gates.enabled(Gate::DRADeviceTaints) && gates.enabled(Gate::StorageVersionAPI));
        assert!(!gates.enabled(Gate::JobManagedBy) && gates.enabled(Gate::VolumeAttributesClass));
        assert_eq!(gates.others().collect::<Vec<_>>(), ["KubeletPSI"]);
    }

    #[test]
    fn a_malformed_item_is_refused() {
        assert!(["A", "A=yes", "=true", "wardle:A=true"].into_iter().all(|text| choice(text).is_err()));
    }
}
