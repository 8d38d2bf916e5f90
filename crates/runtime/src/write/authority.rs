//! What this worker may write for, right now.
//!
//! A write starts only while its grant stands and the permit has not run out. Writes are counted until their replies
//! are in the cache, so that a shard is handed over, or served again, only when none is under way.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use shoal_sharding::{Layout, Shard, ShardSet};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::Text;

/// The server works on no request for longer than this, so a write that got no answer cannot land later.
const DOUBT: Duration = Duration::from_secs(60);

/// How long the name of a create in doubt is kept for the next. By then a watch has shown the object, if it exists.
const NAME_LIFETIME: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(crate) struct Authority(Mutex<State>);

#[derive(Default)]
struct State {
    deadline: Option<Instant>,
    epoch: u64,
    layout: Arc<Layout>,
    serving: ShardSet,
    ledgers: HashMap<Shard, Ledger>,
}

/// Outlives a grant, as its writes can.
#[derive(Default)]
struct Ledger {
    ended: CancellationToken,
    under_way: usize,
    in_doubt_until: Option<Instant>,
    doubtful_names: Vec<DoubtfulName>,
}

/// A name whose creation may or may not have happened.
struct DoubtfulName {
    /// The collection and the prefix that it came from.
    origin: String,
    name: Text,
    expires: Instant,
}

/// The right to write for a shard. Once ended it stays so, even if the shard comes back.
#[derive(Clone)]
pub(crate) struct Grant {
    pub(crate) shard: Shard,
    pub(crate) ended: CancellationToken,
}

impl Grant {
    pub(crate) fn stands(&self) -> bool {
        !self.ended.is_cancelled()
    }
}

impl Authority {
    pub(crate) fn serving(&self) -> ShardSet {
        self.0.lock().serving
    }

    pub(crate) fn layout(&self) -> Arc<Layout> {
        self.0.lock().layout.clone()
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.0.lock().deadline
    }

    pub(crate) fn set_layout(&self, layout: Arc<Layout>) {
        self.0.lock().layout = layout;
    }

    pub(crate) fn set_epoch(&self, epoch: u64) {
        self.0.lock().epoch = epoch;
    }

    pub(crate) fn set_deadline(&self, deadline: Option<Instant>) {
        self.0.lock().deadline = deadline;
    }

    pub(crate) fn begin_grants(&self, shards: ShardSet) {
        let mut state = self.0.lock();
        for shard in (shards - state.serving).iter() {
            state.ledgers.entry(shard).or_default().ended = CancellationToken::new();
        }
        state.serving = state.serving | shards;
    }

    pub(crate) fn end_grants(&self, shards: ShardSet) {
        let mut state = self.0.lock();
        state.serving = state.serving - shards;
        shards.iter().filter_map(|shard| state.ledgers.get(&shard)).for_each(|ledger| ledger.ended.cancel());
    }

    pub(crate) fn grant(&self, shard: Shard) -> Option<Grant> {
        let state = self.0.lock();
        let ledger = state.ledgers.get(&shard).filter(|_| state.serving.contains(shard))?;
        Some(Grant { shard, ended: ledger.ended.clone() })
    }

    /// The shards with a write under way.
    pub(crate) fn busy(&self) -> ShardSet {
        self.shards_where(|ledger| ledger.under_way > 0)
    }

    /// The shards with a write that may still land.
    pub(crate) fn unsettled(&self) -> ShardSet {
        let now = Instant::now();
        self.shards_where(|ledger| ledger.under_way > 0 || ledger.in_doubt_until.is_some_and(|until| until > now))
    }

    /// The epoch to send, if a request may leave at this instant.
    pub(super) fn clearance(&self, grant: Option<&Grant>) -> Option<u64> {
        let state = self.0.lock();
        let permitted = state.deadline.is_some_and(|deadline| Instant::now() < deadline);
        (permitted && grant.is_none_or(|grant| !grant.ended.is_cancelled())).then_some(state.epoch)
    }

    /// Counts a write as under way. It must be called before [`Authority::clearance`].
    pub(super) fn track(&self, grant: Option<&Grant>) -> Tracked<'_> {
        let tracked = Tracked { authority: self, shard: grant.map(|grant| grant.shard), in_doubt: false };
        tracked.with_ledger(|ledger| ledger.under_way += 1);
        tracked
    }

    fn shards_where(&self, test: impl Fn(&Ledger) -> bool) -> ShardSet {
        self.0.lock().ledgers.iter().filter(|(_, ledger)| test(ledger)).map(|(&shard, _)| shard).collect()
    }
}

/// One write, from before its first attempt until its reply is in the cache.
pub(super) struct Tracked<'a> {
    authority: &'a Authority,
    shard: Option<Shard>,
    /// Whether an attempt may have been stored, or may yet be, without our knowing.
    pub(super) in_doubt: bool,
}

impl Tracked<'_> {
    /// Keeps a name for the next create from the same `origin`, which then cannot make a second object.
    pub(super) fn leave_name(&self, origin: String, name: Text) {
        let expires = Instant::now() + NAME_LIFETIME;
        self.with_ledger(|ledger| ledger.doubtful_names.push(DoubtfulName { origin, name, expires }));
    }

    pub(super) fn take_name(&self, origin: &str) -> Option<Text> {
        self.with_ledger(|ledger| {
            ledger.doubtful_names.retain(|doubtful| doubtful.expires > Instant::now());
            let at = ledger.doubtful_names.iter().position(|doubtful| doubtful.origin == origin)?;
            Some(ledger.doubtful_names.swap_remove(at).name)
        })?
    }

    fn with_ledger<T>(&self, edit: impl FnOnce(&mut Ledger) -> T) -> Option<T> {
        let shard = self.shard?;
        Some(edit(self.authority.0.lock().ledgers.entry(shard).or_default()))
    }
}

impl Drop for Tracked<'_> {
    fn drop(&mut self) {
        self.with_ledger(|ledger| {
            ledger.under_way -= 1;
            if self.in_doubt {
                ledger.in_doubt_until = Some(Instant::now() + DOUBT);
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use shoal_sharding::Slot;

    use super::*;

    fn serving() -> (Authority, ShardSet, Grant) {
        let (authority, shards) = (Authority::default(), ShardSet::from_iter([Slot(1)]));
        authority.set_deadline(Some(Instant::now() + Duration::from_secs(10)));
        authority.begin_grants(shards);
        let grant = authority.grant(Slot(1).into()).unwrap();
        (authority, shards, grant)
    }

    #[tokio::test(start_paused = true)]
    async fn nothing_leaves_after_the_deadline() {
        let (authority, _, grant) = serving();
        assert!(authority.clearance(Some(&grant)).is_some());
        tokio::time::advance(Duration::from_secs(10)).await;
        assert_eq!((authority.clearance(Some(&grant)), authority.clearance(None)), (None, None));
    }

    #[tokio::test(start_paused = true)]
    async fn a_shard_that_returns_does_not_revive_its_old_grant() {
        let (authority, shards, grant) = serving();
        authority.end_grants(shards);
        assert!(authority.grant(grant.shard).is_none());
        authority.begin_grants(shards);
        assert!(authority.clearance(Some(&grant)).is_none());
        assert!(authority.clearance(authority.grant(grant.shard).as_ref()).is_some());
    }

    #[tokio::test(start_paused = true)]
    async fn an_unanswered_write_unsettles_its_shard_until_it_cannot_land() {
        let (authority, shards, grant) = serving();
        let mut write = authority.track(Some(&grant));
        write.in_doubt = true;
        assert_eq!(authority.busy(), shards);
        drop(write);
        assert_eq!((authority.busy(), authority.unsettled()), (ShardSet::EMPTY, shards));
        tokio::time::advance(DOUBT).await;
        assert!(authority.unsettled().is_empty());
    }
}
