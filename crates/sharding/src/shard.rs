//! Slots, roles and sets of them.

use std::{
    fmt,
    ops::{BitAnd, BitOr, Sub},
    str::FromStr,
};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use xxhash_rust::xxh3::xxh3_64;

/// One of the 256 parts into which namespaces and workloads are hashed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, derive_more::Display)]
pub struct Slot(pub u8);

impl Slot {
    /// How many slots there are.
    pub const COUNT: usize = 256;

    /// Every slot, in order.
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        (0..=u8::MAX).map(Self)
    }

    /// The slot of a namespace, and of everything in it unless it is split.
    pub fn home(namespace: &str) -> Self {
        Self::of(namespace.as_bytes())
    }

    /// The slot that a label's value names. Only the spelling that we write counts, because a label selector
    /// compares text: `07` hides an object from nobody.
    pub fn from_label(value: &str) -> Option<Self> {
        let canonical = value == "0" || !value.starts_with(['0', '+']);
        value.parse().ok().filter(|_| canonical).map(Self)
    }

    pub(crate) fn of(bytes: &[u8]) -> Self {
        Self(xxh3_64(bytes).to_le_bytes()[0])
    }
}

macro_rules! roles {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// A duty that needs one view of the whole cluster. Roles are stored and sent by name.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Role {
            $($(#[$doc])* $variant,)*
        }

        impl Role {
            /// Every role that this release knows.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The role's stored name.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

roles! {
    /// Collects cluster-scoped dependents.
    GarbageCollector = "garbage-collector",
    /// Does the small chores that need no key, such as approving certificates and aggregating ClusterRoles.
    Housekeeping = "housekeeping",
    /// Gives each Node the address ranges of its pods.
    NodeIpam = "node-ipam",
    /// Signs the tokens in ServiceAccounts' Secrets.
    TokenSigner = "token-signer",
    /// Signs the certificates with which people and programs log in to the API server.
    ClientSigner = "client-signer",
    /// Signs the certificates with which kubelets log in to the API server.
    KubeletClientSigner = "kubelet-client-signer",
    /// Signs the certificates with which kubelets serve.
    KubeletServingSigner = "kubelet-serving-signer",
    /// Signs the requests that are left from before requests named a signer.
    LegacySigner = "legacy-signer",
    /// Watches over the health of Nodes.
    NodeLifecycle = "node-lifecycle",
    /// Keeps the cluster's finished pods below a threshold.
    PodGarbageCollector = "pod-garbage-collector",
    /// Binds claims to volumes, and sees to the volumes that no claim leads to.
    Storage = "storage",
    /// Keeps a cloud's routes and the Nodes in step.
    Cloud = "cloud",
}

/// The unit of ownership: at most one worker acts for a shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, derive_more::From)]
pub enum Shard {
    /// The objects that hash to a slot.
    Slot(Slot),
    /// A cluster-wide duty.
    Role(Role),
}

impl Shard {
    /// How many shards there are.
    pub const COUNT: usize = Slot::COUNT + Role::ALL.len();

    /// Every shard: the slots, then the roles.
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        Slot::all().map(Self::Slot).chain(Role::ALL.iter().copied().map(Self::Role))
    }

    /// Whether the fence is enough to stop a former owner. It is not for the roles that allocate by update, nor for
    /// those whose writes carry no epoch.
    pub fn is_fenced(self) -> bool {
        !matches!(self, Self::Role(Role::NodeIpam | Role::Storage | Role::TokenSigner | Role::Cloud))
    }

    /// The shard's position in [`Shard::all`]. For tables in memory; never store it.
    pub fn index(self) -> usize {
        match self {
            Self::Slot(slot) => slot.0.into(),
            Self::Role(role) => Slot::COUNT + role as usize,
        }
    }
}

/// A slot prints as its number, and a role as its name.
impl fmt::Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Slot(slot) => slot.fmt(f),
            Self::Role(role) => f.pad(role.name()),
        }
    }
}

/// The text names no shard that this release knows.
#[derive(Debug, thiserror::Error)]
#[error("{0:?} is neither a slot from 0 to 255 nor a known role")]
pub struct ParseShardError(String);

impl FromStr for Shard {
    type Err = ParseShardError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let role = || Role::ALL.iter().copied().find(|role| role.name() == text).map(Self::Role);
        Slot::from_label(text).map(Self::Slot).or_else(role).ok_or_else(|| ParseShardError(text.to_owned()))
    }
}

impl Serialize for Shard {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Shard {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

const WORDS: usize = Shard::COUNT.div_ceil(64);

/// A set of shards, small enough to copy.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct ShardSet([u64; WORDS]);

impl ShardSet {
    /// The set with no shard in it.
    pub const EMPTY: Self = Self([0; WORDS]);

    /// The set of every shard.
    pub const ALL: Self = {
        let mut words = [u64::MAX; WORDS];
        words[WORDS - 1] >>= WORDS * 64 - Shard::COUNT;
        Self(words)
    };

    /// Every slot, and no role.
    pub fn all_slots() -> Self {
        Self(std::array::from_fn(|word| if word < Slot::COUNT / 64 { u64::MAX } else { 0 }))
    }

    /// Whether `shard` is in the set.
    pub fn contains(&self, shard: impl Into<Shard>) -> bool {
        let (word, bit) = Self::position(shard.into());
        self.0[word] & bit != 0
    }

    /// Adds `shard`.
    pub fn insert(&mut self, shard: impl Into<Shard>) {
        let (word, bit) = Self::position(shard.into());
        self.0[word] |= bit;
    }

    /// Takes `shard` out.
    pub fn remove(&mut self, shard: impl Into<Shard>) {
        let (word, bit) = Self::position(shard.into());
        self.0[word] &= !bit;
    }

    /// Whether the set has no shard.
    pub fn is_empty(&self) -> bool {
        *self == Self::EMPTY
    }

    /// How many shards the set has.
    pub fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    /// The shards, in the order of [`Shard::all`].
    pub fn iter(self) -> impl Iterator<Item = Shard> + Clone {
        let mut rest = self;
        std::iter::from_fn(move || {
            let word = rest.0.iter().position(|&bits| bits != 0)?;
            let index = word * 64 + rest.0[word].trailing_zeros() as usize;
            rest.0[word] &= rest.0[word] - 1;
            Some(u8::try_from(index).map_or_else(|_| Role::ALL[index - Slot::COUNT].into(), |slot| Slot(slot).into()))
        })
    }

    /// The slots among the shards.
    pub fn slots(self) -> impl Iterator<Item = Slot> + Clone {
        Slot::all().filter(move |slot| self.contains(*slot))
    }

    /// The roles among the shards.
    pub fn roles(self) -> impl Iterator<Item = Role> + Clone {
        Role::ALL.iter().copied().filter(move |role| self.contains(*role))
    }

    fn position(shard: Shard) -> (usize, u64) {
        (shard.index() / 64, 1 << (shard.index() % 64))
    }

    fn combine(self, other: Self, operation: fn(u64, u64) -> u64) -> Self {
        Self(std::array::from_fn(|word| operation(self.0[word], other.0[word])))
    }
}

impl BitOr for ShardSet {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        self.combine(other, |a, b| a | b)
    }
}

impl BitAnd for ShardSet {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        self.combine(other, |a, b| a & b)
    }
}

impl Sub for ShardSet {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.combine(other, |a, b| a & !b)
    }
}

impl<S: Into<Shard>> FromIterator<S> for ShardSet {
    fn from_iter<I: IntoIterator<Item = S>>(shards: I) -> Self {
        let mut set = Self::EMPTY;
        shards.into_iter().for_each(|shard| set.insert(shard));
        set
    }
}

impl Serialize for ShardSet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter())
    }
}

/// Leaves out the roles that only a newer release knows.
impl<'de> Deserialize<'de> for ShardSet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Vec::<String>::deserialize(deserializer)?.iter().filter_map(|name| name.parse::<Shard>().ok()).collect())
    }
}

impl fmt::Debug for ShardSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut set = f.debug_set();
        for shard in self.iter() {
            set.entry(&format_args!("{shard}"));
        }
        set.finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected slots come from the reference implementation of XXH3.
    #[test]
    fn home_slots_are_pinned() {
        let slots = ["default", "kube-system", "kube-node-lease", "shop"].map(|name| Slot::home(name).0);
        assert_eq!(slots, [26, 16, 44, 217]);
    }

    #[test]
    fn only_our_own_spelling_is_a_slot_label() {
        for slot in Slot::all() {
            assert_eq!(Slot::from_label(&slot.to_string()), Some(slot));
        }
        for value in ["", "07", "00", "+7", "256", "-1", "x", " 7"] {
            assert_eq!(Slot::from_label(value), None, "{value:?}");
        }
    }

    #[test]
    fn every_shard_survives_its_text_form() {
        for (index, shard) in Shard::all().enumerate() {
            assert_eq!(shard.index(), index);
            assert_eq!(shard.to_string().parse::<Shard>().unwrap(), shard);
        }
    }

    #[test]
    fn sets_combine() {
        let a: ShardSet = [Shard::from(Slot(0)), Slot(255).into(), Role::NodeLifecycle.into()].into_iter().collect();
        let b = ShardSet::all_slots();
        assert_eq!((a & b).slots().collect::<Vec<_>>(), [Slot(0), Slot(255)]);
        assert_eq!((a - b).iter().collect::<Vec<_>>(), [Shard::Role(Role::NodeLifecycle)]);
        assert_eq!((a | b).len(), 257);
        assert_eq!(ShardSet::ALL, Shard::all().collect());
        assert_eq!(b, Slot::all().collect());
        assert!(ShardSet::ALL.iter().eq(Shard::all()));
    }
}
