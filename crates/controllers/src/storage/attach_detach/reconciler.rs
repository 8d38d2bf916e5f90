//! Carries out the steps for one disk.
//!
//! A Node lists a disk only while it is attached: the entry is added after the driver reports the attach, and removed
//! before the attachment is. That removal is a compare-and-swap, so it fails if the kubelet has just begun to use the
//! disk.

use std::{hash::BuildHasher, sync::Arc, time::Duration};

use futures::future::join_all;
use parking_lot::Mutex;
use serde_json::json;
use shoal_runtime::{
    Context, Deletion, Error, EventType, Memory, Meta, ObjectKey, Patch, Priority, Query, Resource, Result, Text,
    kinds::{AttachedVolume, CsiDriver, Node, PersistentVolume, Pod, VolumeAttachment, persistent_volume::Disk},
};
use shoal_seams::{HashMap, HashSet, Hashing, Instant};

use super::{
    actual_state::{ActualState, attachment_key, is_managed, lists},
    desired_state::DiskUser,
    holders,
    plan::{
        DiskOnNode, Mount, Progress, Step, {self},
    },
    reservation::{self, Reserver},
};
use crate::{
    requests::WithSpec,
    settings::{Features, StorageSettings},
    storage::RECHECK,
};

/// How often to look at another worker's reservation, which no watch follows. Its attachment usually ends the wait.
const RESERVATION_POLL: Duration = Duration::from_secs(1);

/// How long stock waits for a driver before it tells the pods.
const ATTACH_TIMEOUT: Duration = Duration::from_secs(120);

/// Enough that the nodes being written to at one time seldom share a lock.
const NODE_LOCKS: usize = 64;

pub(super) struct Reconciler {
    pub actual: ActualState,
    settings: StorageSettings,
    features: Features,
    notes: Memory<Mutex<DiskMemory>>,
    reservations: Memory<Mutex<reservation::Notes>>,
    /// A pod's disks are attached together, and their writes to its Node would conflict with each other.
    node_locks: [tokio::sync::Mutex<()>; NODE_LOCKS],
    hasher: Hashing,
}

/// What is remembered of a disk, by node. Forgetting it delays a forced detach, and repeats an Event.
#[derive(Default)]
struct DiskMemory {
    unwanted_since: HashMap<Text, Instant>,
    refused: HashSet<Text>,
}

/// One disk on one node, during one reconcile.
struct NodeSync<'a> {
    reconciler: &'a Reconciler,
    disk: &'a Text,
    node: Text,
    users: Vec<DiskUser>,
    attachment: Option<Arc<VolumeAttachment>>,
    notes: &'a Mutex<DiskMemory>,
    reserver: &'a Reserver<'a>,
    cx: &'a Context,
}

impl Reconciler {
    pub(super) fn new(actual: ActualState, settings: StorageSettings, features: Features) -> Self {
        let node_locks = std::array::from_fn(|_| tokio::sync::Mutex::default());
        Self {
            actual,
            settings,
            features,
            notes: Memory::default(),
            reservations: Memory::default(),
            node_locks,
            hasher: Hashing::default(),
        }
    }

    pub(super) fn forget(&self, key: &ObjectKey) {
        self.notes.forget(key);
    }

    /// Takes a key's disk one step nearer to being attached wherever `users` are, and nowhere that no pod wants it.
    pub(super) async fn reconcile(&self, key: &ObjectKey, mut users: Vec<DiskUser>, cx: &Context) -> Result {
        let (actual, disk) = (&self.actual, &key.name);
        let is_waived = actual.attachless_driver(disk).is_some();
        users.retain(|user| !is_waived && actual.node(&user.pod.node_name).is_some_and(|node| is_managed(&node)));
        let exclusive = users.iter().any(|user| user.exclusive);

        let subject = Meta { namespace: key.namespace.clone(), name: disk.clone(), ..Meta::default() };
        let notes = self.notes.recall(&subject).unwrap_or_default();
        let reserver = Reserver::new(&subject, &self.reservations, actual, cx);
        let visit = |(node, users): (Text, Vec<DiskUser>)| NodeSync {
            reconciler: self,
            disk,
            attachment: actual.attachment(disk, &node),
            node,
            users,
            notes: &notes,
            reserver: &reserver,
            cx,
        };
        let mut nodes = actual.nodes_with(disk);
        if exclusive && users.iter().any(|user| actual.attachment(disk, &user.pod.node_name).is_none()) {
            nodes.extend(actual.leaving(disk));
        }
        let visits: Vec<_> = by_node(users, nodes).into_iter().map(visit).collect();
        let steps = plan::steps(visits.iter().map(NodeSync::site).collect(), exclusive);
        let work = visits.iter().zip(&steps).filter_map(|(visit, step)| Some(visit.take((*step)?, &visits)));
        let outcomes = join_all(work.collect::<Vec<_>>()).await;

        let step_on =
            |node: &Text| visits.iter().zip(&steps).find(|(visit, _)| visit.node == *node).and_then(|it| *it.1);
        let mut rest = std::mem::take(&mut *notes.lock());
        rest.unwanted_since.retain(|node, _| step_on(node) == Some(Step::Release));
        rest.refused.retain(|node| matches!(step_on(node), Some(Step::Refuse(_))));
        let is_wanted = |node: &Text| visits.iter().any(|visit| visit.node == *node && !visit.users.is_empty());
        reserver.finish(|node| is_wanted(node) && !matches!(step_on(node), Some(Step::Refuse(_)))).await;
        match rest.unwanted_since.is_empty() && rest.refused.is_empty() {
            true => self.forget(key),
            false => self.notes.keep(cx, &subject, Mutex::new(rest)),
        }
        outcomes.into_iter().collect()
    }
}

/// Each node once, with its users. The node with the oldest pod comes first.
fn by_node(users: Vec<DiskUser>, more_nodes: Vec<Text>) -> Vec<(Text, Vec<DiskUser>)> {
    let mut nodes: HashMap<_, _> = more_nodes.into_iter().map(|node| (node, Vec::new())).collect();
    for user in users {
        nodes.entry(user.pod.node_name.clone()).or_default().push(user);
    }
    let mut nodes: Vec<_> = nodes.into_iter().collect();
    nodes.sort_by_cached_key(|(node, users)| {
        (users.iter().map(|it| it.pod.meta.creation_timestamp).min(), node.clone())
    });
    nodes
}

impl NodeSync<'_> {
    fn site(&self) -> DiskOnNode {
        let listed = match self.reconciler.actual.node(&self.node) {
            Some(node) => lists(&node, self.disk),
            None => self.is_only_remembered(),
        };
        let site = DiskOnNode { wanted: !self.users.is_empty(), listed, ..DiskOnNode::default() };
        // Only CSI has attachments. For other disks, the entry is all that there is.
        let is_trusted =
            self.reconciler.settings.disable_attach_detach_reconcile_sync || Disk::csi_parts(self.disk).is_none();
        match &self.attachment {
            _ if listed && is_trusted => DiskOnNode { progress: Progress::Attached, ..site },
            Some(it) => DiskOnNode { progress: Progress::of(it), leaving: it.meta.is_terminating(), ..site },
            None => site,
        }
    }

    /// Whether the disk has no attachment, and its entry went with its Node.
    fn is_only_remembered(&self) -> bool {
        Disk::csi_parts(self.disk).is_none() && self.reconciler.actual.is_abandoned(self.disk, &self.node)
    }

    async fn take(&self, step: Step, all: &[Self]) -> Result {
        match step {
            Step::Attach => self.attach().await,
            Step::Await => {
                self.report_delay();
                Ok(())
            }
            Step::List => self.list().await,
            Step::Refuse(rival) => self.refuse(&all[rival].node).await,
            Step::Unlist => self.unlist_unattached().await,
            Step::Release => self.release().await,
        }
    }

    async fn attach(&self) -> Result {
        let Some(user) = self.users.iter().max_by_key(|user| user.exclusive) else { return Ok(()) };
        if !user.exclusive || self.cx.is_shadow() {
            return self.send_attach(user).await;
        }
        let reserved = self.reserver.reserve(&self.node, self.has_one_volume()).await;
        if let Some(error) = reserved.as_ref().err().filter(|error| error.is_failure()) {
            self.report_failure(&format!("cannot reserve the disk: {error}"));
        }
        let Some(deadline) = reserved? else {
            self.cx.wake_after(RESERVATION_POLL);
            return Ok(());
        };
        let sent = tokio::time::timeout_at(deadline, self.send_attach(user)).await;
        if !sent.as_ref().is_ok_and(|outcome| !outcome.as_ref().is_err_and(Error::is_in_doubt)) {
            self.reserver.doubt(&self.node);
        }
        sent.map_err(|_| Error::failed("the attach had no answer while the disk was reserved for it"))?
    }

    fn has_one_volume(&self) -> bool {
        self.users.iter().all(|user| user.inline_spec.is_none())
            && self.reconciler.actual.volumes.indexed(PersistentVolume::on_disk(self.disk)).len() == 1
    }

    async fn send_attach(&self, user: &DiskUser) -> Result {
        let Some((driver, handle)) = Disk::csi_parts(self.disk) else { return self.attach_without_driver(user).await };
        let meta = Meta { name: VolumeAttachment::key(driver, handle, &self.node).name, ..Meta::default() };
        let spec = json!({"attacher": driver, "nodeName": self.node, "source": user.source()});
        let api = self.cx.api::<VolumeAttachment>().with_priority(Priority::Urgent);
        let created = api.create(meta, &WithSpec { spec }).await;
        if let Some(error) = created.as_ref().err().filter(|error| error.is_failure()) {
            self.report_failure(&format!("kubernetes.io/csi: attacher.Attach failed: {error}"));
        }
        created.map(drop)
    }

    /// An entry is the only sign that the disk is elsewhere, and the Node cache may be behind other workers' writes.
    async fn attach_without_driver(&self, user: &DiskUser) -> Result {
        if user.exclusive {
            let nodes = self.cx.api::<Node>().list(&Query::default()).await?;
            if nodes.iter().any(|node| lists(node, self.disk)) {
                return Err(Error::stale("a Node lists the disk already"));
            }
        }
        self.list().await
    }

    async fn list(&self) -> Result {
        let _turn = self.lock_node().await?;
        let Some(node) = self.reconciler.actual.node(&self.node).filter(|node| !lists(node, self.disk)) else {
            return Ok(());
        };
        let entry = AttachedVolume { name: self.disk.clone(), ..AttachedVolume::default() };
        self.write_entries(&node, node.volumes_attached.iter().chain([&entry]).collect()).await?;
        self.report(EventType::Normal, "SuccessfulAttachVolume", "AttachVolume.Attach succeeded", "");
        Ok(())
    }

    async fn unlist_unattached(&self) -> Result {
        let Some(key) = attachment_key(self.disk, &self.node) else { return Ok(()) };
        let live = self.cx.api::<VolumeAttachment>().get(&key).await?;
        if live.is_some_and(|attachment| attachment.status.attached && !attachment.meta.is_terminating()) {
            return Err(Error::stale("the disk is attached"));
        }
        let _turn = self.lock_node().await?;
        self.unlist(self.reconciler.actual.node(&self.node).as_deref()).await
    }

    async fn release(&self) -> Result {
        let Reconciler { actual, settings, .. } = self.reconciler;
        if self.detach_delay(actual.node(&self.node).as_deref()).is_none() {
            return Ok(());
        }
        if self.is_held().await? {
            // The pod is another worker's, or our caches are behind. Its end may trigger nothing here.
            self.notes.lock().unwanted_since.remove(&self.node);
            self.cx.wake_after(settings.attach_detach_reconcile_sync_period);
            if actual.node(&self.node).is_none() {
                // The pods of a deleted Node are about to be collected.
                self.cx.wake_after(RECHECK);
            }
            return Ok(());
        }

        let turn = self.lock_node().await?;
        let node = self.cx.api::<Node>().get(&ObjectKey::cluster_scoped(self.node.clone())).await?;
        if node.is_none() && actual.node(&self.node).is_some() {
            return Err(Error::stale("the cache has yet to say what the deleted Node had mounted"));
        }
        let Some(detach_delay) = self.detach_delay(node.as_ref()) else {
            return Err(Error::stale("the disk is mounted"));
        };
        if !detach_delay.is_zero() {
            self.notes.lock().unwanted_since.entry(self.node.clone()).or_insert_with(Instant::now);
            self.cx.wake_after(detach_delay);
            return Ok(());
        }
        if node.as_ref().is_some_and(|node| node.volumes_in_use.contains(self.disk)) {
            tracing::warn!(node = %self.node, "detaching by force, as the node is unready or out of service");
        }
        self.unlist(node.as_ref()).await?;
        drop(turn);
        if self.is_only_remembered() {
            actual.write_off(self.disk, &self.node);
            // No object changes, so nothing else would tell a pod that waits for the disk.
            self.cx.wake_after(Duration::ZERO);
        }
        match self.attachment.as_ref().filter(|attachment| !attachment.meta.is_terminating()) {
            Some(attachment) => self.cx.api::<VolumeAttachment>().delete(&attachment.meta, Deletion::default()).await,
            None => Ok(()),
        }
    }

    /// The wait for a forced detach runs only while the mount is in doubt.
    fn detach_delay(&self, node: Option<&Node>) -> Option<Duration> {
        let (mount, mut notes) = (self.reconciler.actual.mount(self.disk, &self.node, node), self.notes.lock());
        if mount != Mount::InDoubt {
            notes.unwanted_since.remove(&self.node);
        }
        let waited = notes.unwanted_since.get(&self.node).map(Instant::elapsed).unwrap_or_default();
        plan::detach_delay(mount, waited, !self.reconciler.settings.disable_force_detach_on_timeout)
    }

    async fn is_held(&self) -> Result<bool> {
        if let Some(attachless_driver) = self.reconciler.actual.attachless_driver(self.disk)
            && self
                .cx
                .api::<CsiDriver>()
                .get(&attachless_driver.meta.key())
                .await?
                .is_some_and(|live| !live.spec.attach_required)
        {
            return Ok(false);
        }
        Ok(!holders::find(self.disk, &self.node, &self.reconciler.actual.volumes, self.cx).await?.is_empty())
    }

    async fn unlist(&self, node: Option<&Node>) -> Result {
        let Some(node) = node.filter(|node| lists(node, self.disk)) else { return Ok(()) };
        self.write_entries(node, node.volumes_attached.iter().filter(|entry| entry.name != *self.disk).collect()).await
    }

    async fn write_entries(&self, node: &Node, entries: Vec<&AttachedVolume>) -> Result {
        let patch = Patch::Merge(json!({"status": {"volumesAttached": entries}}));
        // A pod is waiting for this, here or on the disk's next node.
        self.cx.api::<Node>().with_priority(Priority::Normal).patch_status(&node.meta, patch).await.map(drop)
    }

    async fn lock_node(&self) -> Result<tokio::sync::MutexGuard<'_, ()>> {
        let Reconciler { node_locks, hasher, .. } = self.reconciler;
        self.cx.while_served(node_locks[hasher.hash_one(&self.node) as usize % NODE_LOCKS].lock()).await
    }

    async fn refuse(&self, rival: &Text) -> Result {
        let is_news = !self.notes.lock().refused.contains(&self.node);
        if let Some(user) = self.users.first().filter(|_| is_news) {
            let holders = holders::find(self.disk, rival, &self.reconciler.actual.volumes, self.cx).await?;
            let (headline, why) = explain_refusal(&holders, &user.pod.meta.namespace, self.reconciler.features);
            self.report(EventType::Warning, "FailedAttachVolume", headline, &why);
            self.notes.lock().refused.insert(self.node.clone());
        }
        Ok(())
    }

    fn report_delay(&self) {
        let Some((attachment, (driver, handle))) = self.attachment.as_ref().zip(Disk::csi_parts(self.disk)) else {
            return;
        };
        let VolumeAttachment { meta, status, .. } = &**attachment;
        let since = meta.deletion_timestamp.or(meta.creation_timestamp).unwrap_or_default();
        let waited = Duration::try_from(shoal_seams::now().duration_since(since)).unwrap_or_default();
        let is_overdue = waited >= ATTACH_TIMEOUT;
        match (meta.is_terminating(), &status.attach_error) {
            (true, _) if is_overdue || status.detach_error.is_some() => {
                self.report_failure("volume attachment is being deleted")
            }
            (false, Some(error)) => self.report_failure(&error.message),
            (false, None) if is_overdue => self.report_failure(&format!(
                "timed out waiting for external-attacher of {driver} CSI driver to attach volume {handle}"
            )),
            _ => {}
        }
        self.cx.wake_after(ATTACH_TIMEOUT.checked_sub(waited).unwrap_or(ATTACH_TIMEOUT));
    }

    fn report_failure(&self, cause: &str) {
        self.report(EventType::Warning, "FailedAttachVolume", "AttachVolume.Attach failed", &format!(": {cause}"));
    }

    fn report(&self, event_type: EventType, reason: &'static str, what: &str, detail: &str) {
        for DiskUser { pod, volume, .. } in &self.users {
            self.cx.event(Pod::KIND, &pod.meta, event_type, reason, format!("{what} for volume \"{volume}\" {detail}"));
        }
    }
}

/// A headline, and who has the disk. It names no pod to those outside its namespace.
fn explain_refusal(holders: &[Pod], namespace: &Text, features: Features) -> (&'static str, String) {
    let (headline, outlook) = match features.since(37) {
        true => ("Waiting for detach", ", waiting on detach before it can be attached to another node"),
        false => ("Multi-Attach error", " and can't be attached to another"),
    };
    let neighbours = holders.iter().filter(|pod| pod.meta.namespace == *namespace);
    let names: Vec<_> = neighbours.map(|pod| pod.meta.name.as_str()).collect();
    let strangers = holders.len() - names.len();
    let parts = [
        (!names.is_empty()).then(|| format!("pod(s) {}", names.join(", "))),
        (strangers > 0).then(|| format!("{strangers} pod(s) in different namespaces")),
    ];
    match parts.into_iter().flatten().reduce(|first, second| format!("{first} and {second}")) {
        Some(who) => (headline, format!("Volume is already used by {who}")),
        None => (headline, format!("Volume is already exclusively attached to one node{outlook}")),
    }
}
