//! Which owners a claim should have. The retention policy works through them: the garbage collector does the deleting.

use shoal_runtime::{
    Meta, OwnerReference, Resource,
    kinds::{
        Pod,
        stateful_set::{Retention, RetentionPolicy, StatefulSet},
    },
};

use super::members::pod_name;

/// The policy, as it applies to the claims of one ordinal.
pub(super) struct ClaimRetention<'a> {
    pub set: &'a StatefulSet,
    pub ordinal: u32,
    /// `None` before the pod is created.
    pub pod: Option<&'a Meta>,
}

impl ClaimRetention<'_> {
    /// The owners that `claim` should have, if they are not the ones that it has.
    pub fn corrected_owners(&self, claim: &Meta) -> Option<Vec<OwnerReference>> {
        // A claim that an earlier set or pod of the same name owns is left to the garbage collector.
        if claim.owner_references.iter().any(|owner| self.is_namesake(owner) && !self.is_ours(owner)) {
            return None;
        }
        let wanted = self.rightful_owner().filter(|_| !self.is_contested(claim));
        let (ours, mut others): (Vec<_>, Vec<_>) =
            claim.owner_references.iter().cloned().partition(|owner| self.is_ours(owner));
        let identity = |owner: &OwnerReference| (owner.uid.clone(), owner.controller);
        ours.iter().map(identity).ne(wanted.iter().map(identity)).then(|| {
            others.extend(wanted);
            others
        })
    }

    /// Whether another controller keeps the policy from being applied to `claim`.
    pub fn is_contested(&self, claim: &Meta) -> bool {
        self.set.spec.retention != RetentionPolicy::default()
            && claim.controller().is_some_and(|controller| !self.is_ours(controller))
    }

    /// Whether `claim` is to be deleted with a pod that was scaled away, so that a new pod must not start on it.
    pub fn is_doomed(&self, claim: &Meta) -> bool {
        self.set.spec.retention.when_scaled == Retention::Delete
            && claim.owner_references.iter().any(|owner| self.names_the_pod(owner) && !self.is_ours(owner))
    }

    fn rightful_owner(&self) -> Option<OwnerReference> {
        let RetentionPolicy { when_deleted, when_scaled } = self.set.spec.retention;
        if when_scaled == Retention::Delete && !self.set.ordinals().contains(&self.ordinal) {
            return self.pod.map(|pod| OwnerReference::controlling(Pod::KIND, pod));
        }
        (when_deleted == Retention::Delete).then(|| OwnerReference::controlling(StatefulSet::KIND, &self.set.meta))
    }

    fn is_ours(&self, owner: &OwnerReference) -> bool {
        owner.uid == self.set.meta.uid || self.pod.is_some_and(|pod| owner.uid == pod.uid)
    }

    fn is_namesake(&self, owner: &OwnerReference) -> bool {
        (owner.is(StatefulSet::KIND) && owner.name == self.set.meta.name) || self.names_the_pod(owner)
    }

    fn names_the_pod(&self, owner: &OwnerReference) -> bool {
        owner.is(Pod::KIND) && owner.name == pod_name(self.set, self.ordinal)
    }
}

#[cfg(test)]
mod tests {
    use super::{Retention::*, *};

    fn meta(name: &str, uid: &str) -> Meta {
        Meta { name: name.into(), uid: uid.into(), ..Meta::default() }
    }

    fn set_owner(uid: &str) -> OwnerReference {
        OwnerReference::controlling(StatefulSet::KIND, &meta("web", uid))
    }

    /// The UIDs of the new owners of the claim of `web-0`.
    fn corrected(policy: [Retention; 2], replicas: u32, owners: &[OwnerReference]) -> Option<String> {
        let mut set = StatefulSet { meta: meta("web", "set"), ..StatefulSet::default() };
        set.spec.replicas = replicas;
        set.spec.retention = RetentionPolicy { when_deleted: policy[0], when_scaled: policy[1] };
        let claim = Meta { owner_references: owners.to_vec(), ..Meta::default() };
        let owners =
            ClaimRetention { set: &set, ordinal: 0, pod: Some(&meta("web-0", "pod")) }.corrected_owners(&claim)?;
        Some(owners.iter().map(|owner| owner.uid.as_str()).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn each_policy_names_one_owner_or_none() {
        let both = [set_owner("set"), OwnerReference::controlling(Pod::KIND, &meta("web-0", "pod"))];
        for (policy, wanted, scaled_away) in [
            ([Retain, Retain], "", ""),
            ([Delete, Retain], "set", "set"),
            ([Retain, Delete], "", "pod"),
            ([Delete, Delete], "set", "pod"),
        ] {
            assert_eq!(corrected(policy, 1, &both).unwrap(), wanted, "{policy:?}");
            assert_eq!(corrected(policy, 0, &both).unwrap(), scaled_away, "{policy:?}");
        }
        assert_eq!(corrected([Delete, Delete], 1, &both[..1]), None);
    }

    #[test]
    fn a_mere_owner_becomes_the_controller() {
        let owner = OwnerReference { controller: None, ..set_owner("set") };
        assert_eq!(corrected([Delete, Retain], 1, &[owner]).unwrap(), "set");
    }

    #[test]
    fn the_claims_of_others_are_left_to_them() {
        assert_eq!(corrected([Delete, Delete], 1, &[set_owner("earlier")]), None);
        let other = OwnerReference::controlling(Pod::KIND, &meta("backup", "other"));
        let ours = OwnerReference { controller: None, ..set_owner("set") };
        assert_eq!(corrected([Delete, Delete], 1, std::slice::from_ref(&other)), None);
        assert_eq!(corrected([Delete, Delete], 1, &[other, ours]).unwrap(), "other");
    }
}
