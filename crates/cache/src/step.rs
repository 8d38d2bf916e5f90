//! What a [`Reflector`](crate::Reflector) is told, and what it asks for in return.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use shoal_kinds::{Freshness, Meta, Query, Text, Version};
use shoal_sharding::ShardSet;

use crate::{Assignment, Change, Completeness, FeedId, Stored};

/// Something that has happened.
pub enum Input<'a> {
    /// The worker's shards or the layout have changed.
    Assigned(Assignment),
    /// A key needs a namespace this complete, or with an empty name the whole cluster.
    Needed(&'a Text, Completeness),
    /// A namespace that is being gained has work to do, and should be listed first.
    Busy(&'a Text),
    /// Nobody needs an [on-demand](crate::Coverage::on_demand) cache for now.
    Released,
    /// Time has passed. A namespace is narrowed once it has not been needed whole from one review to the next.
    Review,
    /// A list has arrived, made at this version.
    Listed(&'a Ticket, Vec<Stored>, Version),
    /// The names of namespaces have arrived, and the kind's version if that was asked for.
    Named(&'a Ticket, Vec<Text>, Option<Version>),
    /// The kind's present version has arrived.
    Version(&'a Ticket, Version),
    /// These namespaces are gone, and still have objects.
    Leftovers(&'a Ticket, Vec<Text>),
    /// A watch has opened.
    Opened {
        /// Which.
        ticket: &'a Ticket,
        /// Whether it leaves out any of other workers' namespaces.
        excludes: bool,
    },
    /// A watch has shown something.
    Observed(&'a Ticket, Observation),
    /// The reply to a list is long in coming.
    Overdue(&'a Ticket),
    /// A watch is over, or a list has failed.
    Ended(&'a Ticket, End),
    /// A write of ours has returned this.
    Written(Stored),
    /// The server has told us that this object is gone.
    Removed(&'a Meta),
    /// A write of ours in this namespace may have landed, though no reply says so.
    InDoubt(&'a Text),
    /// A live read has found one of our strays.
    Read(Stored),
    /// The server no longer has the kind, and the cache is about to be dropped.
    Withdrawn,
}

/// What a watch event turned out to mean.
pub enum Observation {
    /// The object was added or changed.
    Applied(Stored),
    /// The object is gone.
    Deleted(Stored),
    /// The object may only have left the label filter, but a live read has found it gone by now.
    NotFound(Stored),
    /// The object has only left the label filter.
    Hidden {
        /// When it left.
        version: Version,
        /// As a live read found it.
        current: Stored,
    },
    /// Nothing but that the watch has come this far.
    Bookmark(Version),
}

/// Why a request is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// The watch has run its course.
    Closed,
    /// The watch has sent nothing for too long.
    Silent,
    /// The watch brings too much from namespaces that it could leave out.
    Wasteful,
    /// It has failed.
    Failed(Failure),
}

/// How a request has failed, by what is done next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The server no longer has the version that was asked for, or does not have it yet.
    Expired,
    /// The server lacks this optional kind.
    Absent,
    /// The server is overloaded, or its cache of the kind is not ready. A larger request would not help.
    Throttled,
    /// The same request may pass later.
    Broken,
}

/// What has come of an [`Input`].
pub struct Outcome {
    /// For the triggers.
    pub changes: Vec<Change<Stored>>,
    /// The namespaces whose waiting keys should look again. An empty name stands for all.
    pub filled: Vec<Text>,
    /// For the informer.
    pub effects: Vec<Effect>,
}

/// Something that the reflector's informer must do.
pub enum Effect {
    /// Send a request after about this long, in place of any earlier one with the same purpose.
    Start(Ticket, Duration, Box<Request>),
    /// Drop the request with this purpose.
    Cancel(Purpose),
    /// Have this object's wrong slot label removed.
    Stray(Stored),
    /// Its [`Progress`] has changed.
    Progressed,
    /// A consistent list was older than what the cache had seen, so etcd has been restored.
    WentBack,
}

/// How far a cache has come, in the serials of assignments.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// The last that it has caught up with.
    pub synced_to: u64,
    /// The last under which a list has arrived, or none was called for.
    pub listed_for: u64,
    /// How many namespaces have been listed ahead of the rest, for the assignment that it is catching up with.
    pub ahead: usize,
    /// Whether its lists or its main watch keep failing.
    pub is_failing: bool,
    /// Whether that keeps it from catching up.
    pub is_blocked: bool,
}

/// Names one request. What comes under the ticket of one that has been replaced is ignored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ticket {
    /// What it is for.
    pub purpose: Purpose,
    pub(crate) serial: u64,
}

/// What a request is for. There is at most one for each purpose.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    /// To fill partitions.
    List(Scope),
    /// To keep them current.
    Watch(FeedId),
    /// To find strays in other workers' namespaces.
    Audit,
}

/// Which partitions a list fills.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    /// All that the main watch follows.
    Cluster,
    /// One, with no filter.
    Namespace(Text),
    /// None. It finds the namespaces to list one by one.
    Names,
    /// None. It finds those that are gone and still have objects, as after a Namespace's finalizer was forced off.
    Leftovers,
    /// None. It finds the version that a warm cache must reach.
    Version,
}

/// What to ask of the API server.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Request {
    /// A list. Other workers' namespaces may be left out.
    List {
        /// Of what.
        query: Query,
        /// How recent.
        freshness: Freshness,
    },
    /// The names of the namespaces that have objects, though they are neither other workers' nor among those that exist.
    Leftovers {
        /// Which objects.
        query: Query,
        /// The namespaces that exist.
        existing: Arc<BTreeSet<Text>>,
    },
    /// The names of at most [`MOST_NAMESPACES`](crate::MOST_NAMESPACES) namespaces, consistently.
    Names {
        /// Whether to find the kind's present version first.
        with_version: bool,
    },
    /// The kind's present version, consistently.
    Version,
    /// A watch. Other workers' namespaces may be left out.
    Watch {
        /// Of what.
        query: Query,
        /// The version after which it begins.
        from: Version,
        /// Whether it must end within seconds, which has the server send a bookmark first.
        is_brief: bool,
    },
    /// A look at all that bears our slots' labels, in any namespace.
    Audit {
        /// Our slots.
        slots: ShardSet,
        /// Whether to go on watching the namespaces that the main watch leaves out.
        lasting: bool,
    },
}
