//! Carries out the steps for one disk.
//!
//! A Node lists a disk only while it is attached: the entry is added after the driver's word, and removed before the
//! attachment is. That removal is a compare-and-swap, so it fails if the kubelet has just begun to use the disk.

use std::{
    collections::{HashMap, HashSet},
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::{Duration, Instant},
};

use futures::future::join_all;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::json;
use shoal_runtime::{
    Context, Deletion, Error, EventType, Memory, Meta, ObjectKey, Patch, Priority, Query, Resource, Result, Text,
    kinds::{AttachedVolume, Node, Pod},
};

use super::{
    holders,
    ledger::{Ledger, attachment_key, is_managed, lists},
    plan::{self, Mount, Progress, Site, Step},
};
use crate::{
    kinds::{
        CsiDriver, VolumeAttachment,
        persistent_volume::Disk,
        volume_attachment::{AttachmentSource, AttachmentSpec},
    },
    settings::StorageSettings,
    storage::WithSpec,
};

/// How long stock waits for a driver before it tells the pods.
const DRIVER_PATIENCE: Duration = Duration::from_secs(120);

/// Enough that the nodes being written to at one time seldom share a lock.
const NODE_LOCKS: usize = 64;

/// A pod that wants a disk.
pub(super) struct User {
    pub pod: Arc<Pod>,
    /// The name of the PersistentVolume, or of the pod's inline volume.
    pub volume: Text,
    pub exclusive: bool,
}

pub(super) struct Steward {
    pub ledger: Ledger,
    settings: StorageSettings,
    vigils: Memory<Mutex<Vigil>>,
    /// A pod's disks are attached together, and their writes to its Node would conflict with each other.
    node_locks: [tokio::sync::Mutex<()>; NODE_LOCKS],
    hasher: RandomState,
}

/// What is remembered of a disk, by node. Forgetting it delays a forced detach, and repeats an Event.
#[derive(Default)]
struct Vigil {
    unwanted_since: HashMap<Text, Instant>,
    refused: HashSet<Text>,
}

/// One disk on one node, during one reconcile.
struct Visit<'a> {
    steward: &'a Steward,
    disk: &'a Text,
    node: Text,
    users: Vec<User>,
    attachment: Option<Arc<VolumeAttachment>>,
    vigil: &'a Mutex<Vigil>,
    cx: &'a Context,
}

impl Steward {
    pub(super) fn new(ledger: Ledger, settings: StorageSettings) -> Self {
        let node_locks = std::array::from_fn(|_| tokio::sync::Mutex::default());
        Self { ledger, settings, vigils: Memory::default(), node_locks, hasher: RandomState::new() }
    }

    pub(super) fn forget(&self, key: &ObjectKey) {
        self.vigils.forget(key);
    }

    /// Takes a key's disk one step nearer to being attached wherever `users` are, and nowhere that no pod wants it.
    pub(super) async fn tend(&self, key: &ObjectKey, mut users: Vec<User>, cx: &Context) -> Result {
        let (ledger, disk) = (&self.ledger, &key.name);
        let is_waived = ledger.waiver(disk).is_some();
        users.retain(|user| !is_waived && ledger.node(&user.pod.node_name).is_some_and(|node| is_managed(&node)));
        let exclusive = users.iter().any(|user| user.exclusive);

        let subject = Meta { namespace: key.namespace.clone(), name: disk.clone(), ..Meta::default() };
        let vigil = self.vigils.recall(&subject).unwrap_or_default();
        let visit = |(node, users): (Text, Vec<User>)| Visit {
            steward: self,
            disk,
            attachment: ledger.attachment(disk, &node),
            node,
            users,
            vigil: &vigil,
            cx,
        };
        let visits: Vec<_> = by_node(users, ledger.whereabouts(disk)).into_iter().map(visit).collect();
        let steps = plan::steps(visits.iter().map(Visit::site).collect(), exclusive);
        let work = visits.iter().zip(&steps).filter_map(|(visit, step)| Some(visit.take((*step)?, &visits)));
        let outcomes = join_all(work.collect::<Vec<_>>()).await;

        let step_on =
            |node: &Text| visits.iter().zip(&steps).find(|(visit, _)| visit.node == *node).and_then(|it| *it.1);
        let mut rest = std::mem::take(&mut *vigil.lock());
        rest.unwanted_since.retain(|node, _| step_on(node) == Some(Step::Release));
        rest.refused.retain(|node| matches!(step_on(node), Some(Step::Refuse(_))));
        match rest.unwanted_since.is_empty() && rest.refused.is_empty() {
            true => self.forget(key),
            false => self.vigils.keep(cx, &subject, Mutex::new(rest)),
        }
        outcomes.into_iter().collect()
    }
}

/// Each node once, with its users. The node with the oldest pod comes first.
fn by_node(users: Vec<User>, more_nodes: Vec<Text>) -> Vec<(Text, Vec<User>)> {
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

impl Visit<'_> {
    fn site(&self) -> Site {
        let listed = match self.steward.ledger.node(&self.node) {
            Some(node) => lists(&node, self.disk),
            None => self.is_only_remembered(),
        };
        let site = Site { wanted: !self.users.is_empty(), listed, ..Site::default() };
        // Only CSI has attachments. For other disks, the entry is all that there is.
        let is_trusted =
            self.steward.settings.disable_attach_detach_reconcile_sync || Disk::csi_parts(self.disk).is_none();
        match &self.attachment {
            _ if listed && is_trusted => Site { progress: Progress::Attached, ..site },
            Some(it) => Site { progress: Progress::of(it), leaving: it.meta.is_terminating(), ..site },
            None => site,
        }
    }

    /// Whether the disk has no attachment, and its entry went with its Node.
    fn is_only_remembered(&self) -> bool {
        Disk::csi_parts(self.disk).is_none() && self.steward.ledger.is_abandoned(self.disk, &self.node)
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
        let Some((driver, handle)) = Disk::csi_parts(self.disk) else { return self.attach_without_driver().await };
        let Some(user) = self.users.first() else { return Ok(()) };
        let meta = Meta { name: VolumeAttachment::key(driver, handle, &self.node).name, ..Meta::default() };
        let source = AttachmentSource { persistent_volume_name: user.volume.clone() };
        let spec = AttachmentSpec { attacher: driver.into(), node_name: self.node.clone(), source };
        let api = self.cx.api::<VolumeAttachment>().with_priority(Priority::Urgent);
        let created = api.create(meta, &WithSpec { spec }).await;
        if let Some(error) = created.as_ref().err().filter(|error| error.is_failure()) {
            self.report_failure(&format!("kubernetes.io/csi: attacher.Attach failed: {error}"));
        }
        created.map(drop)
    }

    /// No driver would refuse a second node, and the Node cache may be behind this slot's last owner.
    async fn attach_without_driver(&self) -> Result {
        if self.users.iter().any(|user| user.exclusive) {
            let nodes = self.cx.api::<Node>().list(&Query::default()).await?;
            if nodes.iter().any(|node| lists(node, self.disk)) {
                return Err(Error::stale("a Node lists the disk already"));
            }
        }
        self.list().await
    }

    async fn list(&self) -> Result {
        let _turn = self.lock_node().await;
        let Some(node) = self.steward.ledger.node(&self.node).filter(|node| !lists(node, self.disk)) else {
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
        let _turn = self.lock_node().await;
        self.unlist(self.steward.ledger.node(&self.node).as_deref()).await
    }

    async fn release(&self) -> Result {
        let Steward { ledger, settings, .. } = self.steward;
        if self.reprieve(ledger.node(&self.node).as_deref()).is_none() {
            return Ok(());
        }
        if self.is_held().await? {
            // The pod is another worker's, or our caches are behind. Its end may trigger nothing here.
            self.vigil.lock().unwanted_since.remove(&self.node);
            self.cx.wake_after(settings.attach_detach_reconcile_sync_period);
            return Ok(());
        }

        let turn = self.lock_node().await;
        let node = self.cx.api::<Node>().get(&ObjectKey::cluster_scoped(self.node.clone())).await?;
        if node.is_none() && ledger.node(&self.node).is_some() {
            return Err(Error::stale("the cache has yet to say what the deleted Node had mounted"));
        }
        let Some(reprieve) = self.reprieve(node.as_ref()) else { return Err(Error::stale("the disk is mounted")) };
        if !reprieve.is_zero() {
            self.vigil.lock().unwanted_since.entry(self.node.clone()).or_insert_with(Instant::now);
            self.cx.wake_after(reprieve);
            return Ok(());
        }
        if node.as_ref().is_some_and(|node| node.volumes_in_use.contains(self.disk)) {
            tracing::warn!(node = %self.node, "detaching by force, as the node is unready or out of service");
        }
        self.unlist(node.as_ref()).await?;
        drop(turn);
        if self.is_only_remembered() {
            ledger.write_off(self.disk, &self.node);
            // No object changes, so nothing else would tell a pod that waits for the disk.
            self.cx.wake_after(Duration::ZERO);
        }
        match self.attachment.as_ref().filter(|attachment| !attachment.meta.is_terminating()) {
            Some(attachment) => self.cx.api::<VolumeAttachment>().delete(&attachment.meta, Deletion::default()).await,
            None => Ok(()),
        }
    }

    /// The wait for a forced detach runs only while the mount is in doubt.
    fn reprieve(&self, node: Option<&Node>) -> Option<Duration> {
        let (mount, mut vigil) = (self.steward.ledger.mount(self.disk, &self.node, node), self.vigil.lock());
        if mount != Mount::InDoubt {
            vigil.unwanted_since.remove(&self.node);
        }
        let waited = vigil.unwanted_since.get(&self.node).map(Instant::elapsed).unwrap_or_default();
        plan::reprieve(mount, waited, !self.steward.settings.disable_force_detach_on_timeout)
    }

    async fn is_held(&self) -> Result<bool> {
        if let Some(waiver) = self.steward.ledger.waiver(self.disk)
            && self.cx.api::<CsiDriver>().get(&waiver.meta.key()).await?.is_some_and(|live| !live.spec.attach_required)
        {
            return Ok(false);
        }
        Ok(!holders::find(self.disk, &self.node, &self.steward.ledger.volumes, self.cx).await?.is_empty())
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

    async fn lock_node(&self) -> tokio::sync::MutexGuard<'_, ()> {
        self.steward.node_locks[self.steward.hasher.hash_one(&self.node) as usize % NODE_LOCKS].lock().await
    }

    async fn refuse(&self, rival: &Text) -> Result {
        let is_news = !self.vigil.lock().refused.contains(&self.node);
        if let Some(user) = self.users.first().filter(|_| is_news) {
            let holders = holders::find(self.disk, rival, &self.steward.ledger.volumes, self.cx).await?;
            let why = describe_holders(&holders, &user.pod.meta.namespace);
            self.report(EventType::Warning, "FailedAttachVolume", "Multi-Attach error", &why);
            self.vigil.lock().refused.insert(self.node.clone());
        }
        Ok(())
    }

    fn report_delay(&self) {
        let Some((attachment, (driver, handle))) = self.attachment.as_ref().zip(Disk::csi_parts(self.disk)) else {
            return;
        };
        let VolumeAttachment { meta, status, .. } = &**attachment;
        let since = meta.deletion_timestamp.or(meta.creation_timestamp).unwrap_or_default();
        let waited = Duration::try_from(Timestamp::now().duration_since(since)).unwrap_or_default();
        let is_overdue = waited >= DRIVER_PATIENCE;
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
        self.cx.wake_after(DRIVER_PATIENCE.checked_sub(waited).unwrap_or(DRIVER_PATIENCE));
    }

    fn report_failure(&self, cause: &str) {
        self.report(EventType::Warning, "FailedAttachVolume", "AttachVolume.Attach failed", &format!(": {cause}"));
    }

    fn report(&self, event_type: EventType, reason: &'static str, what: &str, detail: &str) {
        for User { pod, volume, .. } in &self.users {
            self.cx.event(Pod::KIND, &pod.meta, event_type, reason, format!("{what} for volume \"{volume}\" {detail}"));
        }
    }
}

/// Says who has a disk, and names no pod to those outside its namespace.
fn describe_holders(holders: &[Pod], namespace: &Text) -> String {
    let neighbours = holders.iter().filter(|pod| pod.meta.namespace == *namespace);
    let names: Vec<_> = neighbours.map(|pod| pod.meta.name.as_str()).collect();
    let strangers = holders.len() - names.len();
    let parts = [
        (!names.is_empty()).then(|| format!("pod(s) {}", names.join(", "))),
        (strangers > 0).then(|| format!("{strangers} pod(s) in different namespaces")),
    ];
    match parts.into_iter().flatten().reduce(|first, second| format!("{first} and {second}")) {
        Some(who) => format!("Volume is already used by {who}"),
        None => "Volume is already exclusively attached to one node and can't be attached to another".to_owned(),
    }
}
