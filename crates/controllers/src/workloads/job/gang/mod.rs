//! Gives a Job the PodGroup in which its pods are scheduled, and the Workload that describes it.
//!
//! Only a Job that has yet to start gets a Workload, so that turning the gate on splits no Job's pods over two ways of
//! scheduling.

mod desired;

use std::sync::Arc;

use serde_json::json;
use shoal_runtime::{
    Cache, Change, Context, Error, EventType, Meta, Object, Opaque, OwnerReference, Patch, Query, Resource, Result,
    Setup, Text,
    kinds::{
        Job,
        pod_group::{GroupTemplate, PodGroup, Workload},
    },
};

use self::desired::{GangApi, Source};
use super::state::SyncState;

pub(super) struct Gangs {
    workloads: Cache<Workload>,
    groups: Cache<PodGroup>,
}

impl Gangs {
    pub fn new(setup: &mut Setup) -> Self {
        let groups = setup.watch(|change: Change<&PodGroup>, keys| {
            if change.after().is_none() {
                keys.add_all(change.latest().meta.controller_key(Job::KIND));
            }
        });
        let workloads = setup.watch_with(&groups, |known, change: Change<&Workload>, keys| {
            if let Change::Updated { new, .. } = change {
                let groups = known.indexed(PodGroup::of_workload(&new.meta.namespace, &new.meta.name));
                keys.add_all(groups.iter().filter_map(|group| group.meta.controller_key(Job::KIND)));
            }
        });
        Self { workloads, groups }
    }

    /// Makes what is missing, and returns the name of the group that the Job's new pods join.
    pub async fn provide(&self, state: &SyncState<'_>, cx: &Context) -> Result<Option<Text>> {
        if !self.workloads.is_offered() || !self.groups.is_offered() {
            return Ok(None);
        }
        let gang_api = GangApi::of(self.groups.kind());
        let provision = GangSync { gangs: self, gang_api, job: state.job, is_new: state.is_new(), cx };
        let group = match gang_api.source(state.job) {
            None => None,
            Some(Source::Own) => provision.by_own_workload().await?,
            Some(Source::Parent { parent, template }) => provision.by_parent_workload(parent, template).await?,
        };
        Ok(group.map(|group| group.meta.name.clone()))
    }
}

/// The work for one Job.
struct GangSync<'a> {
    gangs: &'a Gangs,
    gang_api: GangApi,
    job: &'a Job,
    is_new: bool,
    cx: &'a Context,
}

impl GangSync<'_> {
    async fn by_own_workload(&self) -> Result<Option<Arc<PodGroup>>> {
        let Meta { namespace, name, uid, .. } = &self.job.meta;
        let mut found = self.gangs.workloads.indexed(Workload::describing(namespace, &Job::KIND.group, "Job", name));
        // A Workload left by an earlier Job of this name is ignored. Stock 1.36 takes it for a user's, and so makes no
        // gang.
        found.retain(|workload| workload.meta.controller().is_none_or(|it| !it.is(Job::KIND) || it.uid == *uid));
        let mut workload = match self.identify(found) {
            Lookup::Ours(workload) => workload,
            Lookup::Nothing if self.is_new => self.create_workload().await?,
            Lookup::Nothing | Lookup::Others => return Ok(None),
        };
        if let ([template], GangApi::Declared) = (&workload.spec.pod_group_templates[..], self.gang_api)
            && let Some(count) = template.scheduling_policy.resized_to(self.gang_api.min_count(self.job))
        {
            let mut template = template.to_value()?;
            template["schedulingPolicy"]["gang"]["minCount"] = json!(count);
            let patch = Patch::Merge(json!({"spec": {"podGroupTemplates": [template]}}));
            workload = self.cx.api::<Workload>().patch(&workload.meta, patch).await?;
        }
        match &workload.spec.pod_group_templates[..] {
            [template] => self.group(&workload, template).await,
            _ => Ok(None),
        }
    }

    async fn by_parent_workload(&self, parent: &OwnerReference, template: &str) -> Result<Option<Arc<PodGroup>>> {
        let namespace = &self.job.meta.namespace;
        let term = Workload::describing(namespace, parent.group(), &parent.kind, &parent.name);
        let mut found = self.gangs.workloads.indexed(term);
        if found.is_empty() && self.is_new {
            // It may have been made just before the Job, and a Job that starts without its group never gets one.
            let live = self.cx.api::<Workload>().list(&Query::in_namespace(namespace.clone())).await?;
            found.extend(live.into_iter().filter(|workload| workload.describes(parent)).map(Arc::new));
        }
        let Some(workload) = found.iter().min_by_key(|workload| &workload.meta.name) else { return Ok(None) };
        match workload.spec.pod_group_templates.iter().find(|it| template.is_empty() || it.name == template) {
            Some(template) => self.group(workload, template).await,
            None => Ok(None),
        }
    }

    /// Finds or makes the Job's group, with the size that `template` has now.
    async fn group(&self, workload: &Workload, template: &Opaque<GroupTemplate>) -> Result<Option<Arc<PodGroup>>> {
        let found = self.gangs.groups.indexed(PodGroup::of_workload(&workload.meta.namespace, &workload.meta.name));
        let group = match self.identify(found) {
            Lookup::Ours(group) => group,
            Lookup::Nothing if self.is_new || self.gang_api == GangApi::Inferred => {
                self.create_group(workload, template).await?
            }
            Lookup::Nothing | Lookup::Others => return Ok(None),
        };
        match group.spec.scheduling_policy.resized_to(template.scheduling_policy.min_count()) {
            Some(count) if self.gang_api == GangApi::Declared => {
                let patch = Patch::Merge(json!({"spec": {"schedulingPolicy": {"gang": {"minCount": count}}}}));
                self.cx.api::<PodGroup>().patch(&group.meta, patch).await.map(Some)
            }
            _ => Ok(Some(group)),
        }
    }

    /// In 1.36, an object that somebody else created means that they manage the Job's scheduling. Later versions ignore
    /// it.
    fn identify<K: Object>(&self, mut found: Vec<Arc<K>>) -> Lookup<K> {
        let is_ours = |object: &Arc<K>| object.meta().is_controlled_by(&self.job.meta.uid);
        if self.gang_api == GangApi::Declared {
            found.retain(is_ours);
        }
        match &found[..] {
            [] => Lookup::Nothing,
            [only] if is_ours(only) => Lookup::Ours(only.clone()),
            _ => Lookup::Others,
        }
    }

    async fn create_workload(&self) -> Result<Arc<Workload>> {
        let ((meta, fields), job) = (self.gang_api.workload(self.job)?, &self.job.meta.name);
        let created = self.create(&self.gangs.workloads, meta, &fields).await;
        match &created {
            Ok(workload) => {
                let message = format!("Created Workload {} for Job {job}", workload.meta.name);
                self.event(EventType::Normal, "WorkloadCreated", message);
            }
            Err(error)
                if self.gang_api == GangApi::Declared && error.is_failure() && !error.is_namespace_terminating() =>
            {
                let message = format!("Failed to create Workload for Job {job}: {error}");
                self.event(EventType::Warning, "FailedWorkloadCreate", message);
            }
            Err(_) => {}
        }
        created
    }

    async fn create_group(&self, workload: &Workload, template: &Opaque<GroupTemplate>) -> Result<Arc<PodGroup>> {
        let named = |salt| desired::owned_by(self.job, desired::group_name(&workload.meta.name, &template.name, salt));
        let mut meta = named("");
        if workload.meta.is_controlled_by(&self.job.meta.uid) {
            let owner = OwnerReference::controlling(self.gangs.workloads.kind(), &workload.meta);
            meta.owner_references.push(OwnerReference { controller: None, block_owner_deletion: None, ..owner });
        } else if self.gangs.groups.get(&meta.key()).is_some() {
            // Another Job of the same parent has used this template.
            meta = named(self.job.meta.uid.as_str());
        }
        let group = self.create(&self.gangs.groups, meta, &self.gang_api.group(workload, template)?).await?;
        if self.gang_api == GangApi::Declared {
            let message = format!("Created PodGroup {} for Job {}", group.meta.name, self.job.meta.name);
            self.event(EventType::Normal, "PodGroupCreated", message);
        }
        Ok(group)
    }

    async fn create<K: Resource>(&self, cache: &Cache<K>, meta: Meta, fields: &serde_json::Value) -> Result<Arc<K>> {
        if cache.get(&meta.key()).is_some() {
            return Err(Error::failed(format_args!("the {} {} is not this Job's; delete it", K::KIND.name, meta.name)));
        }
        self.cx.api::<K>().create(meta, fields).await
    }

    fn event(&self, event_type: EventType, reason: &'static str, message: String) {
        self.cx.event(Job::KIND, &self.job.meta, event_type, reason, message);
    }
}

/// The result of a search for the objects that refer to a Job, or to its Workload.
enum Lookup<K> {
    Nothing,
    Ours(Arc<K>),
    /// Somebody else's, or several. The Job's pods then join no group.
    Others,
}
