//! A pod, reduced to the volumes that it mounts and the SELinux labels that it mounts them with.

use serde::{Deserialize, de::IgnoredAny};
use shoal_runtime::{
    Meta, Object, ObjectKey, Resource, Term, Text, TextMap, api_struct,
    kinds::{FibreChannel, Iscsi, Pod},
};
use smol_str::format_smolstr;

#[derive(Deserialize, Object, Resource)]
#[serde(from = "Stored")]
#[resource(kind = Pod::KIND, field_selector = "status.phase!=Succeeded,status.phase!=Failed")]
#[object(index = Self::terms)]
pub(super) struct SecuredPod {
    pub meta: Meta,
    /// Those that can be shared, or that have several labels.
    pub volumes: Vec<Volume>,
    pub relabels_recursively: bool,
}

#[derive(PartialEq)]
pub(super) struct Volume {
    pub name: Text,
    pub claim: Option<Text>,
    /// The name of an inline disk.
    pub disk: Option<Text>,
    /// The distinct labels of the containers that mount it.
    pub labels: Vec<Text>,
}

impl SecuredPod {
    pub(super) fn using_claim(claim: &ObjectKey) -> Term {
        Pod::using_volume_claim(&claim.namespace, &claim.name)
    }

    pub(super) fn using_disk(disk: &str) -> Term {
        Term::new("disk", &[disk])
    }

    fn terms(&self, terms: &mut Vec<Term>) {
        for volume in &self.volumes {
            terms.extend(volume.claim.as_ref().map(|claim| Pod::using_volume_claim(&self.meta.namespace, claim)));
            terms.extend(volume.disk.as_deref().map(Self::using_disk));
        }
    }
}

#[derive(Deserialize)]
struct Stored {
    metadata: Meta,
    spec: Spec,
}

#[api_struct]
struct Spec {
    security_context: SecurityContext,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
    ephemeral_containers: Vec<Container>,
    volumes: Vec<StoredVolume>,
}

#[api_struct]
struct SecurityContext {
    se_linux_options: Option<TextMap>,
    se_linux_change_policy: Text,
}

#[api_struct]
struct Container {
    security_context: SecurityContext,
    volume_mounts: Vec<VolumeMount>,
}

#[derive(Deserialize)]
struct VolumeMount {
    name: Text,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredVolume {
    name: Text,
    persistent_volume_claim: Option<ClaimSource>,
    ephemeral: Option<IgnoredAny>,
    iscsi: Option<Iscsi>,
    fc: Option<FibreChannel>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ClaimSource {
    claim_name: Text,
}

impl From<Stored> for SecuredPod {
    fn from(Stored { metadata, spec }: Stored) -> Self {
        let volumes = spec.volumes.iter().filter_map(|volume| {
            let ephemeral = || volume.ephemeral.map(|_| format_smolstr!("{}-{}", metadata.name, volume.name));
            Some(Volume {
                name: volume.name.clone(),
                claim: volume.persistent_volume_claim.as_ref().map(|it| it.claim_name.clone()).or_else(ephemeral),
                disk: volume.iscsi.as_ref().map(Iscsi::name).or_else(|| volume.fc.as_ref().map(FibreChannel::name)),
                labels: spec.labels_of(&volume.name)?,
            })
        });
        Self {
            volumes: volumes.filter(|it| it.claim.is_some() || it.disk.is_some() || it.labels.len() > 1).collect(),
            relabels_recursively: spec.security_context.se_linux_change_policy == "Recursive",
            meta: Meta { labels: TextMap::default(), annotations: TextMap::default(), ..metadata },
        }
    }
}

impl Spec {
    /// `None` if no container mounts the volume.
    fn labels_of(&self, volume: &str) -> Option<Vec<Text>> {
        let containers = [&self.init_containers, &self.containers, &self.ephemeral_containers].into_iter().flatten();
        let mut users = containers.filter(|it| it.volume_mounts.iter().any(|mount| mount.name == volume)).peekable();
        users.peek()?;
        let inherited = self.security_context.se_linux_options.as_ref();
        let options = users.filter_map(|container| container.security_context.se_linux_options.as_ref().or(inherited));
        let mut labels: Vec<_> = options.map(label).collect();
        labels.sort_unstable();
        labels.dedup();
        Some(labels)
    }
}

fn label(options: &TextMap) -> Text {
    let parts = ["user", "role", "type", "level"].map(|part| options.get(part).unwrap_or_default());
    if parts == [""; 4] { Text::default() } else { parts.join(":").into() }
}
