//! A StatefulSet has one claim for each replica, and a claim and a volume that were bound stay together.

use anyhow::{Context, Result, ensure};

use super::object::{Object, Objects};
use super::workloads::Workloads;

pub const CLAIM: &str = "PersistentVolumeClaim";
const VOLUME: &str = "PersistentVolume";

fn names(set: &Object, ordinal: usize) -> impl Iterator<Item = String> {
    let templates = set.spec.volume_claim_templates.iter();
    templates.map(move |template| format!("{}-{}-{ordinal}", template.metadata.name, set.metadata.name))
}

/// The StatefulSet that makes this object, if it is a claim.
pub fn set_of<'a>(claim: &Object, objects: &'a Objects) -> Option<&'a Object> {
    objects.of_kind("StatefulSet").find(|set| {
        claim.kind == CLAIM
            && set.metadata.namespace == claim.metadata.namespace
            && names(set, claim.ordinal()).any(|name| name == claim.metadata.name)
    })
}

pub fn surplus(created: &Object, objects: &Objects, workloads: &Workloads) -> Option<String> {
    let set = set_of(created, objects)?;
    let most = workloads.current(&set.metadata.uid)?.map(|version| version.spec.replicas).max()?;
    (created.ordinal() >= most).then(|| format!("{set} has at most {most} replicas"))
}

pub fn needless(deleted: &Object, objects: &Objects, workloads: &Workloads) -> Option<String> {
    let set = set_of(deleted, objects)?;
    let mut versions = workloads.current(&set.metadata.uid)?;
    versions.all(|version| keeps(version, deleted)).then(|| format!("{set} keeps this claim"))
}

fn keeps(set: &Object, claim: &Object) -> bool {
    claim.ordinal() < set.spec.replicas || set.spec.persistent_volume_claim_retention_policy.when_scaled != "Delete"
}

/// Why the update from `old` to `new` parts a claim from its volume, or shares that.
pub fn misbound(old: &Object, new: &Object, objects: &Objects) -> Option<String> {
    let becomes = |phase| new.status.phase == phase && old.status.phase != phase;
    let user_of = |volume: &str| {
        objects.of_kind(CLAIM).find(|it| it.spec.volume_name == volume && it.metadata.uid != new.metadata.uid)
    };
    match new.kind.as_str() {
        CLAIM if becomes("Lost") => Some(format!("it has lost {}", new.spec.volume_name)),
        CLAIM if new.spec.volume_name != old.spec.volume_name => {
            user_of(&new.spec.volume_name).map(|other| format!("{other} has {} already", new.spec.volume_name))
        }
        VOLUME => {
            let (former, next) = (&old.spec.claim_ref, &new.spec.claim_ref);
            let is_moved = !former.uid.is_empty() && former.uid != next.uid;
            match user_of(&new.metadata.name) {
                Some(claim) if is_moved || becomes("Released") => Some(format!("it is taken from {claim}")),
                _ => (is_moved && !next.uid.is_empty())
                    .then(|| format!("it goes from claim {} to {}", former.name, next.name)),
            }
        }
        _ => None,
    }
}

/// Fails unless the namespace has just the claims that its StatefulSets keep, each bound to one volume, and has let go
/// of every other volume.
pub fn check_settled(objects: &Objects, namespace: &str) -> Result<()> {
    let own = |kind| objects.of_kind(kind).filter(|object| object.metadata.namespace == namespace);
    for name in own("StatefulSet").flat_map(|set| (0..set.spec.replicas).flat_map(move |ordinal| names(set, ordinal))) {
        let claim = objects.get("persistentvolumeclaims", namespace, &name);
        claim.with_context(|| format!("claim {namespace}/{name} is missing"))?;
    }
    let volumes = objects.of_kind(VOLUME).filter(|volume| volume.spec.claim_ref.namespace == namespace);
    for claim in own(CLAIM) {
        let is_kept = set_of(claim, objects).is_none_or(|set| keeps(set, claim));
        ensure!(is_kept && !claim.is_leaving(), "{claim} has yet to go");
        let bound = volumes.clone().filter(|volume| volume.spec.claim_ref.uid == claim.metadata.uid);
        let bound = Vec::from_iter(bound.map(|volume| &volume.metadata.name));
        let (phase, wanted) = (&claim.status.phase, &claim.spec.volume_name);
        ensure!(
            phase == "Bound" && bound == [wanted],
            "{claim} is {phase}, names {wanted:?}, and is named by {bound:?}"
        );
    }
    for volume in volumes {
        let phase = if objects.with_uid(&volume.spec.claim_ref.uid).is_some() { "Bound" } else { "Released" };
        ensure!(volume.status.phase == phase, "{volume} is {}, and should be {phase}", volume.status.phase);
    }
    Ok(())
}
