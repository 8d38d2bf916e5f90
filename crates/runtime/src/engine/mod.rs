//! Runs a set of controllers for whichever shards it is told to. It knows nothing of plans or coordinators.

mod busy;
mod failing;
mod load;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
pub use load::{Load, NamespaceCounts, ShardCounts};
use parking_lot::Mutex;
use shoal_cache::{Order, Ownership, Territory, Versions};
use shoal_sharding::{Arrangement, FleetName, Role, ShardSet, handoff::FailingKind};
use tokio::{
    sync::{Notify, watch},
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};

use crate::{
    Client, Health, Monitor, ObjectKey, Permission,
    authority::{Authority, ControllerId},
    cache::{Table, Tables},
    controller::{Assembly, Inspector, Installed, QueueReport, Registration},
    informer::Informers,
    labeler::Labeler,
    metrics,
    write::{RateLimit, Sink, Writer},
};

/// How long a release waits for writes under way, and for watches to show them. A healthy server needs milliseconds.
const RELEASE_PATIENCE: Duration = Duration::from_secs(2);

/// How often to look at whether writes have ended, in the rare and brief times when that matters.
const POLL: Duration = Duration::from_millis(5);

/// The `/readyz` check for the cluster-wide caches.
const SYNCED: &str = "caches";

/// How an engine behaves.
#[derive(Clone, Debug)]
pub struct EngineOptions {
    /// The fleet, from whose name the slot label derives.
    pub fleet: FleetName,
    /// Whether to use slot labels. Without them every worker is sent all that is in a split namespace.
    pub label_objects: bool,
    /// A fixed ceiling on the rate of reconciles' requests.
    pub rate_limit: Option<RateLimit>,
    /// A watch that sends nothing for this long is reopened. A healthy one sends a bookmark every minute.
    pub watch_silence: Duration,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            fleet: FleetName::default(),
            label_objects: true,
            rate_limit: None,
            watch_silence: Duration::from_secs(90),
        }
    }
}

/// What an engine is doing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EngineStatus {
    /// Whether the cluster-wide caches have synced, but for failing kinds, so that it is fit to be given shards.
    pub synced: bool,
    /// The shards that every controller serves, unless it waits for a failing kind.
    pub serving: ShardSet,
    /// The kinds that cannot be listed or watched.
    pub failing: Vec<FailingKind>,
    /// The homes that the arrangement halts, and in whose namespaces no write is under way or in doubt.
    pub halted: ShardSet,
}

/// What one of an engine's controllers is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ControllerStatus {
    /// Its name.
    pub name: &'static str,
    /// The shards that are being served, of those that its keys can belong to.
    pub serving: ShardSet,
    /// Whether it has been [paused](Engine::set_paused).
    pub paused: bool,
}

/// What the next owner of released shards must know.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Handoff {
    /// The versions at which to list.
    pub versions: Versions,
    /// The shards with a write that may still land. They must be handed over as after a failure.
    pub unsettled: ShardSet,
}

/// One of the engine's own tasks has ended, which is a bug.
#[derive(Debug, thiserror::Error)]
#[error("the controller runtime stopped: {0}")]
pub struct EngineError(String);

/// A handle on a set of controllers, their caches and their queues.
#[derive(Clone)]
pub struct Engine(Arc<Inner>);

struct Inner {
    authority: Arc<Authority>,
    tables: Arc<Tables>,
    controllers: BTreeMap<&'static str, Installed>,
    inspectors: Vec<Inspector>,
    lacks: BTreeMap<Role, String>,
    tasks: Mutex<Vec<BoxFuture<'static, ()>>>,
    /// Has the engine look at whether it can serve more, or must stop.
    attention: Arc<Notify>,
    status: watch::Sender<EngineStatus>,
    health: Health,
}

impl Engine {
    /// Sets up `controllers`. Nothing is sent until [`Engine::run`].
    pub fn start(client: Client, options: EngineOptions, controllers: Vec<Registration>, health: Health) -> Self {
        Self::assemble(client, options, controllers, health, Sink::Server)
    }

    /// Like [`Engine::start`], for an engine that only reads. Each write ends its reconcile instead, and shows in
    /// [`Engine::inspect`] until a later reconcile no longer wants it. There are no Events and no slot labels.
    pub fn shadow(client: Client, options: EngineOptions, controllers: Vec<Registration>, health: Health) -> Self {
        let options = EngineOptions { label_objects: false, ..options };
        Self::assemble(client, options, controllers, health, Sink::Report)
    }

    fn assemble(
        client: Client,
        options: EngineOptions,
        controllers: Vec<Registration>,
        health: Health,
        sink: Sink,
    ) -> Self {
        let EngineOptions { fleet, label_objects, rate_limit, watch_silence } = options;
        let writer = Arc::new(Writer::new(client.clone(), &fleet, rate_limit, sink));
        let authority = writer.authority.clone();
        let tables = Arc::new(Tables::new(authority.assignment.subscribe()));
        let slot_label = label_objects.then(|| fleet.slot_label().into());
        let Assembly { mut controllers, caches, mut tasks, inspectors, lacks, discovery, .. } =
            Assembly::of(controllers, writer.clone(), tables.clone(), slot_label);
        if sink == Sink::Report {
            controllers.values_mut().for_each(|controller| controller.permissions.retain(Permission::only_lists));
        }
        tables.typed.get_or_init(|| caches.iter().map(|(table, _)| table.clone()).collect());

        let (labeler, attention) = (Arc::<Labeler>::default(), Arc::<Notify>::default());
        let informers = Arc::new(Informers {
            client,
            authority: authority.clone(),
            tables: tables.clone(),
            labeler: labeler.clone(),
            progressed: attention.clone(),
            watch_silence,
        });
        for (table, anchors) in caches {
            if table.source.slot_label.is_some() {
                labeler.attach(&authority, &table);
            }
            tasks.push(informers.clone().run(table, anchors).boxed());
        }
        if controllers.values().any(|controller| controller.uses_all_kinds) {
            tasks.push(informers.discover(discovery).boxed());
        }
        tasks.extend([labeler.run(writer.clone()).boxed(), writer.run().boxed()]);
        let monitored = authority.clone();
        tasks.push(async move { monitored.monitor.suspects.run().await }.boxed());

        metrics::start_at_zero();
        // An earlier engine that has synced serves until this one has.
        health.await_check(SYNCED, "not synced yet");
        let (tasks, status) = (Mutex::new(tasks), watch::Sender::default());
        Self(Arc::new(Inner { authority, tables, controllers, inspectors, lacks, tasks, attention, status, health }))
    }

    /// What the worker's own identity must be allowed to do.
    pub fn permissions(&self) -> Vec<Permission> {
        BTreeSet::from_iter(self.0.controllers.values().flat_map(|it| &it.permissions)).into_iter().cloned().collect()
    }

    /// Those of them that one controller needs.
    pub fn permissions_of(&self, controller: &str) -> impl Iterator<Item = &Permission> {
        self.0.controllers.get(controller).into_iter().flat_map(|controller| &controller.permissions)
    }

    /// Each controller that caches a kind which the server was found to lack, with that kind's resource.
    pub fn absent_kinds(&self) -> BTreeSet<(&'static str, String)> {
        let caches = self.0.controllers.iter().flat_map(|(&name, it)| it.caches.iter().map(move |table| (name, table)));
        let absent = caches.filter(|(_, table)| table.source.optional && table.read().is_absent());
        absent.map(|(controller, table)| (controller, table.source.kind.to_string())).collect()
    }

    /// The shards that it can serve: every slot, and the roles of its controllers.
    pub fn offers(&self) -> ShardSet {
        self.0.controllers.values().fold(ShardSet::all_slots(), |offers, controller| offers | controller.shards)
    }

    /// The roles that its controllers were meant to have, each with what is missing for it.
    pub fn lacks(&self) -> &BTreeMap<Role, String> {
        &self.0.lacks
    }

    /// Drives the engine. Call it once. Dropping the future stops everything.
    pub async fn run(&self) -> EngineError {
        let Inner { authority, attention, .. } = &*self.0;
        let mut tasks: JoinSet<()> = std::mem::take(&mut *self.0.tasks.lock()).into_iter().collect();
        let mut assignment = authority.assignment.subscribe();
        loop {
            if self.advance() {
                attention.notify_one();
                tokio::task::yield_now().await;
            }
            let halted = self.publish();
            let next_look = authority.ask(|ownership| {
                let awaits_writes = ownership.awaits_writes() || ownership.halted() != halted;
                awaits_writes.then(|| Instant::now() + POLL).or(ownership.deadline())
            });
            tokio::select! {
                () = attention.notified() => {}
                _ = assignment.changed() => {}
                () = sleep_until(next_look.unwrap_or_else(Instant::now)), if next_look.is_some() => {}
                ended = tasks.join_next() => {
                    return EngineError(ended.and_then(Result::err).map_or("a task ended".to_owned(), |error| error.to_string()));
                }
            }
        }
    }

    /// Follows what the engine is doing.
    pub fn status(&self) -> watch::Receiver<EngineStatus> {
        self.0.status.subscribe()
    }

    /// What it is working on. That can be asked while its thread is stuck.
    pub fn monitor(&self) -> &Monitor {
        &self.0.authority.monitor
    }

    /// What each controller is doing, in the order of their names.
    pub fn controllers(&self) -> Vec<ControllerStatus> {
        let authority = &self.0.authority;
        let status = |(&name, controller): (_, &Installed)| ControllerStatus {
            name,
            serving: authority.served(controller.id).shards & controller.shards,
            paused: authority.is_paused(name),
        };
        self.0.controllers.iter().map(status).collect()
    }

    /// Follows a step of a split or a merge. A namespace that the layout moves stays halted here until it has been
    /// listed anew, and the others go on being served.
    pub fn arrange(&self, arrangement: Arrangement) {
        self.order(Order::Arrange(arrangement));
    }

    /// Whether the caches hold every namespace as the present layout has it.
    pub fn is_arranged(&self) -> bool {
        let lacks_labels = |table: &Arc<Table>| table.source.is_spread() && table.read().progress().is_blocked;
        self.0.authority.ask(Ownership::rearranging).is_empty() && !self.0.tables.typed().iter().any(lacks_labels)
    }

    /// Sets the epoch that writes carry from now on. One that the fence refuses for an earlier epoch is sent again.
    pub fn set_epoch(&self, epoch: u64) {
        self.0.authority.set_epoch(epoch);
    }

    /// Sets what goes before the epoch's number in a write.
    pub fn set_epoch_prefix(&self, prefix: String) {
        self.0.authority.set_epoch_prefix(prefix);
    }

    /// Pauses just these controllers, by name. `*` is all of them, and the writing of slot labels too.
    ///
    /// A paused controller starts no key and no write. Its keys stay queued, and its shards count as served.
    pub fn set_paused(&self, controllers: BTreeSet<String>) {
        self.0.authority.set_paused(controllers);
    }

    /// Whether no write is under way or in doubt.
    pub fn is_quiet(&self) -> bool {
        self.0.authority.is_quiet()
    }

    /// Empties every cache, and serves nothing until they are filled by consistent lists. It is for when
    /// resourceVersions have gone back, as after etcd is restored from a snapshot.
    pub fn forget_caches(&self) {
        self.order(Order::Reset);
    }

    /// Takes on more shards. They are served once they are listed: no older than `versions`, or else consistently.
    pub fn acquire(&self, shards: ShardSet, versions: Option<Versions>) {
        self.order(Order::Acquire(shards, versions));
    }

    /// Stops serving `shards` at once, then waits briefly for their last writes, and reports on those.
    pub async fn release(&self, shards: ShardSet) -> Handoff {
        let authority = &self.0.authority;
        // A shard that was never served here has not had its previous owner's writes confirmed here either.
        let all_served = (shards - authority.served(ControllerId::ALL).shards).is_empty();
        self.order(Order::Leave(shards));
        let _forget = ForgetOnDrop(self, shards);

        let (tables, give_up) = (self.0.tables.all(), Instant::now() + RELEASE_PATIENCE);
        let pending = || !(authority.busy() & shards).is_empty() || tables.iter().any(|it| it.awaits_removal(shards));
        while pending() && Instant::now() < give_up {
            sleep(POLL).await;
        }

        let (unsettled, serial) = (authority.unsettled().shards & shards, authority.assignment.borrow().serial);
        let versions = tables.iter().filter(|table| all_served && !table.awaits_removal(shards)).filter_map(|table| {
            let reflector = table.read();
            Some((table.source.id(), reflector.handoff_version().filter(|_| reflector.synced_to() >= serial)?.0))
        });
        Handoff { versions: versions.collect(), unsettled }
    }

    /// Stops serving `shards` at once, with no report.
    pub fn abandon(&self, shards: ShardSet) {
        self.order(Order::Leave(shards));
        self.order(Order::Forget(shards));
    }

    /// Lets writes start until `deadline`. If that passes without a later one, the engine pauses: it serves nothing,
    /// and drops its queued writes. On the next permit it lists its shards anew, and resumes.
    pub fn permit_until(&self, deadline: Instant) {
        self.order(Order::Permit(deadline));
    }

    /// Pauses the engine now.
    pub fn revoke_permit(&self) {
        self.order(Order::Revoke);
    }

    /// Keeps the caches of its shards warm until then, though it has no permit. If one comes by that time, they only
    /// catch up with what others have written.
    pub fn stand_by_until(&self, until: Instant) {
        self.order(Order::StandBy(until));
    }

    /// Counts the objects and the work of the shards that are served. It looks at every cached object.
    pub fn load(&self) -> Load {
        Load::count(&self.0.authority, self.0.tables.typed())
    }

    /// What each controller's queue holds, and what has become of the keys of `objects`. It looks at every queued key.
    pub fn inspect(&self, objects: &[ObjectKey]) -> Vec<QueueReport> {
        self.0.inspectors.iter().map(|inspector| inspector.report(objects, &self.0.authority)).collect()
    }

    fn order(&self, order: Order) {
        self.0.authority.order(order);
        self.publish();
        self.0.attention.notify_one();
    }

    /// Has each controller serve what its own caches are ready for, and shows its triggers the objects there.
    /// Returns whether some have yet to have their turn.
    fn advance(&self) -> bool {
        let Inner { authority, tables, controllers, .. } = &*self.0;
        // First, so that their keys are not lost among all the others.
        busy::advance(authority, tables, controllers);
        let settled_to = failing::settled_to(tables.typed());
        // Whatever uses every kind copes with a cache that is missing, but by costly lists of its own.
        let serials = serials(controllers, |table| table.read().synced_to(), settled_to, settled_to);
        let failing = failing::kinds(tables, controllers);
        self.0.status.send_if_modified(|status| std::mem::replace(&mut status.failing, failing) != status.failing);
        if settled_to > 0 && self.0.status.send_if_modified(|status| !std::mem::replace(&mut status.synced, true)) {
            self.0.health.set(SYNCED, Ok(()));
        }
        let (served, is_more_to_come) = authority.advance(serials);
        for (id, (before, after)) in (0..).map(ControllerId).zip(served) {
            let gained = Territory { shards: after.shards - before.shards, homes: ShardSet::all_slots() };
            let resumed =
                Territory { shards: before.shards & ShardSet::all_slots(), homes: after.homes - before.homes };
            for territory in [gained, resumed].into_iter().filter(|it| !it.shards.is_empty() && !it.homes.is_empty()) {
                tables.all().iter().for_each(|table| table.replay(id, territory, None));
                let starters = controllers.values().filter(|it| it.id == id).flat_map(|it| &it.starters);
                starters.for_each(|start| start(territory.shards));
            }
        }
        is_more_to_come
    }

    /// Brings the status up to date. Returns its halted homes.
    fn publish(&self) -> ShardSet {
        let authority = &self.0.authority;
        self.0.status.send_if_modified(|status| {
            let (serving, halted) = (authority.served(ControllerId::ALL).shards, authority.ask(Ownership::halted));
            let halted = if halted.is_empty() { halted } else { halted - authority.unsettled().homes };
            (std::mem::replace(&mut status.serving, serving), std::mem::replace(&mut status.halted, halted))
                != (serving, halted)
        });
        self.0.status.borrow().halted
    }
}

/// By [`ControllerId`], the serial that all of each controller's caches have `synced_to`. The engine as a `whole` has its
/// own, and `all_kinds` is the furthest for a controller that uses every kind.
fn serials(
    controllers: &BTreeMap<&'static str, Installed>,
    synced_to: impl Fn(&Arc<Table>) -> u64,
    whole: u64,
    all_kinds: u64,
) -> Vec<u64> {
    let mut serials = vec![whole; controllers.len() + 1];
    for controller in controllers.values() {
        let furthest = if controller.uses_all_kinds { all_kinds } else { u64::MAX };
        serials[controller.id.0] = controller.caches.iter().map(&synced_to).fold(furthest, u64::min);
    }
    serials
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.tables.drop_triggers();
    }
}

/// Ends a release even if its future is dropped.
struct ForgetOnDrop<'a>(&'a Engine, ShardSet);

impl Drop for ForgetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.order(Order::Forget(self.1));
    }
}
