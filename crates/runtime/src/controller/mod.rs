//! What a controller declares, and the loop that runs it.

mod assembly;
mod context;
mod inspection;
mod journal;
mod memory;
mod queue;
mod registration;
mod runner;
mod setup;
mod shadow;
mod tenure;

use std::{fmt::Display, hash::Hash, time::Duration};

pub(crate) use assembly::{Assembly, Installed};
pub use context::Context;
pub(crate) use inspection::Inspector;
pub use inspection::{KeyReport, QueueReport};
pub use journal::PastReconcile;
pub use memory::Memory;
pub use queue::KeyState;
pub use registration::Registration;
pub use setup::{Keys, Reach, Setup};
pub use shadow::WithheldWrite;
use shoal_cache::Coverage;
use shoal_sharding::{Class, Layout, Role, Shard, ShardSet};
pub use tenure::Tenure;

use crate::{ObjectKey, Result};

/// Brings one kind of thing to its desired state, a key at a time.
///
/// A reconcile reads caches, decides, and writes through its [`Context`]. It runs only while this worker serves the
/// key's shard, and never twice at once for one key. It may run on another worker next time, so it keeps no state
/// that the outcome depends on.
pub trait Controller<K: Key = ObjectKey>: Send + Sync + Sized + 'static {
    /// The name in logs, metrics and `--controllers`.
    const NAME: &'static str;

    /// The ServiceAccount in `kube-system` that its writes impersonate. With `None`, they are the worker's own.
    const ACCOUNT: Option<&'static str>;

    /// The source of its Events.
    const COMPONENT: &'static str = match Self::ACCOUNT {
        Some(account) => account,
        None => Self::NAME,
    };

    /// Which shard a key belongs to, and so what its caches hold.
    const SCOPE: Scope;

    /// How many keys are reconciled at once. Requests have a limit of their own, which adapts to the server.
    const CONCURRENCY: usize = 16;

    /// The longest that a key which keeps failing waits for its next run. The default is that of stock's work queues.
    /// Where stock's controller has another limit, or a period at which it looks at everything anew, that belongs here.
    const LONGEST_RETRY: Duration = Duration::from_secs(1000);

    /// Reconciles one key. A panic counts as a failure of this key alone.
    fn reconcile(&self, key: &K, cx: &Context) -> impl Future<Output = Result> + Send;
}

/// Where a controller runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// A key names a workload of this class, and belongs to that workload's slot.
    Slot(Class),
    /// A key belongs to the home slot of its namespace, or of the Namespace that it names. The caches hold all of
    /// that namespace, even when it is split. [`Setup::widen_for`] limits that to where it is needed.
    Home,
    /// Every key belongs to this role. The caches hold the whole cluster while the role is held.
    Role(Role),
    /// Each key says where it belongs, through [`Key::shard`]: a slot, or this role. The caches are those of a slot.
    Keyed(Option<Role>),
}

/// Names what a controller reconciles.
pub trait Key: Clone + Eq + Hash + Display + Send + Sync + 'static {
    /// The object that the key is about. Namespaces take turns in the queue.
    fn object(&self) -> &ObjectKey;

    /// The key's shard, in a controller whose scope is [`Scope::Keyed`].
    fn shard(&self) -> Option<Shard> {
        None
    }
}

impl Key for ObjectKey {
    fn object(&self) -> &ObjectKey {
        self
    }
}

impl Scope {
    fn shard(self, key: &impl Key, layout: &Layout) -> Option<Shard> {
        let ObjectKey { namespace, name } = key.object();
        match self {
            Self::Slot(class) => Some(layout.workload_slot(class, namespace, name).into()),
            Self::Home => Some(key.object().home().into()),
            Self::Role(role) => Some(role.into()),
            Self::Keyed(_) => key.shard(),
        }
    }

    fn role(self) -> Option<Role> {
        match self {
            Self::Role(role) | Self::Keyed(Some(role)) => Some(role),
            Self::Slot(_) | Self::Home | Self::Keyed(None) => None,
        }
    }

    /// The shards that its keys can belong to.
    fn shards(self) -> ShardSet {
        let slots = if matches!(self, Self::Role(_)) { ShardSet::EMPTY } else { ShardSet::all_slots() };
        slots | self.role().into_iter().collect()
    }

    /// What a controller of this scope needs of its caches.
    fn coverage(self) -> Coverage {
        match self {
            Self::Slot(_) | Self::Home | Self::Keyed(_) => Coverage { slots: true, ..Coverage::default() },
            Self::Role(role) => Coverage { roles: ShardSet::from_iter([role]), ..Coverage::default() },
        }
    }
}
