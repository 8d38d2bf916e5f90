//! Carries out StorageVersionMigrations. A patch that changes nothing has the server store an object afresh, in its
//! present version and under its present encryption key.
//!
//! A key is a resource, whose migrations take turns. One that is cut short goes on with the objects that have not been
//! written since it began.

mod definition;
mod migration;
mod report;

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use serde_json::json;
use shoal_runtime::{
    Api, Cache, Change, Context, Controller, Discovery, Error, Kind, ObjectKey, Patch, Priority, Query, Registration,
    Result, Role, Scope, Version, kinds::Metadata,
};

use self::{
    migration::{Migration, Phase, Status, Target},
    report::{Outcome, Progress, Reporter},
};
use crate::{Settings, settings::Features};

/// A migration is in no hurry, and should leave the server to others.
const PATCHES_AT_ONCE: usize = 4;

/// How long a new migration waits for its resource, which may have been defined with it. It is stock's, from 1.35.
const DISCOVERY_GRACE: Duration = Duration::from_secs(60);

/// How often it looks meanwhile. That costs two empty replies.
const DISCOVERY_CHECK: Duration = Duration::from_secs(2);

/// What a resource must support, in the order of stock's message.
const VERBS: [&str; 3] = ["update", "patch", "list"];

pub(crate) fn register(settings: &Settings) -> Registration {
    let features = settings.features;
    Registration::new(move |setup| {
        let migrations = setup.watch(|change: Change<&Migration>, keys| {
            // Our own status update after a transient error must not cut the back-off short.
            if !matches!(change, Change::Updated { old, new } if old.status.phase() == new.status.phase()) {
                keys.add(change.latest().spec.resource.key());
            }
        });
        Migrator { migrations, discovery: setup.discovery(), features }
    })
}

struct Migrator {
    migrations: Cache<Migration>,
    discovery: Discovery,
    features: Features,
}

/// What discovery says of a migration's resource.
enum Found {
    Migratable(Kind),
    Unsuitable(Kind),
    Nothing,
}

impl Controller for Migrator {
    const NAME: &'static str = "storage-version-migrator";
    const ACCOUNT: Option<&'static str> = Some("storage-version-migrator-controller");
    const SCOPE: Scope = Scope::Role(Role::Housekeeping);
    const CONCURRENCY: usize = 5;

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let Some(mut migration) = migration::next(self.migrations.all(), key) else { return Ok(()) };
        let outcome = match migration.status.phase() {
            Phase::Ending => Outcome::Recorded,
            _ => match self.find(&migration.spec.resource).await? {
                Found::Migratable(kind) => self.run(&mut migration, &kind, cx).await?,
                Found::Unsuitable(Kind { group, version, resource, .. }) => Outcome::Impossible(format!(
                    "resource \"{group}/{version}, Resource={resource}\" does not support discovery operations: [{}]",
                    VERBS.join(" ")
                )),
                Found::Nothing if self.may_wait(&migration) => {
                    cx.wake_after(DISCOVERY_CHECK);
                    return Ok(());
                }
                Found::Nothing => Outcome::Impossible("resource does not exist in discovery".to_owned()),
            },
        };
        let status = self.reporter().ended(&migration, &outcome);
        // This comes first, so that whoever waits for the migration finds the stored versions up to date.
        if self.tends_definitions() {
            definition::finish(&migration.spec.resource, status.has_succeeded(), cx).await?;
        }
        save(&mut migration, status, cx).await
    }
}

impl Migrator {
    fn reporter(&self) -> Reporter {
        Reporter {
            features: self.features,
            is_alpha: self.migrations.kind().version == "v1alpha1",
            now: shoal_seams::now(),
        }
    }

    fn tends_definitions(&self) -> bool {
        self.features.since(36)
    }

    fn may_wait(&self, migration: &Migration) -> bool {
        let end = migration.metadata.creation_timestamp.and_then(|created| created.checked_add(DISCOVERY_GRACE).ok());
        self.features.since(35) && end.is_some_and(|end| shoal_seams::now() < end)
    }

    async fn find(&self, Target { group, version, resource }: &Target) -> Result<Found> {
        if !version.is_empty() {
            let kinds = self.discovery.kinds_in(group, version).await?;
            return Ok(kinds
                .into_iter()
                .find(|kind| kind.resource == *resource)
                .map_or(Found::Nothing, Found::Migratable));
        }
        let catalog = self.discovery.refresh().await?;
        let is_in_group = |api_version: &str| api_version.split_once('/').is_some_and(|(its, _)| its == group);
        match catalog.resources.iter().find(|it| it.kind.is(group, resource)) {
            Some(found) if found.allows(&VERBS) => Ok(Found::Migratable(found.kind.clone())),
            Some(found) => Ok(Found::Unsuitable(found.kind.clone())),
            None if catalog.failed.iter().any(|it| is_in_group(it)) => {
                Err(Error::failed(format!("the server cannot tell which resources {group} has")))
            }
            None => Ok(Found::Nothing),
        }
    }

    /// Stores each object afresh. A transient error is returned as such, and the migration stays `Running`.
    async fn run(&self, migration: &mut Arc<Migration>, kind: &Kind, cx: &Context) -> Result<Outcome> {
        // The definition's generation is noted before the checkpoint, so no change of its storage version goes unseen.
        if self.tends_definitions() && migration.status.resource_version.is_none() {
            definition::begin(migration, cx).await?;
        }
        let api = cx.api_for(kind).with_priority(Priority::Status);
        let (mut objects, version) = api.list_with_version(&Query::default()).await?;
        // An aggregated server may not count in numbers, and all its objects are then patched.
        let checkpoint = migration.status.resource_version.or(Some(version)).filter(|it| *it != Version::NONE);
        let status = self.reporter().begun(&migration.status, checkpoint);
        save(migration, status, cx).await?;

        let total = objects.len();
        objects.retain(|object| checkpoint.is_none_or(|checkpoint| object.meta.resource_version <= checkpoint));
        let mut progress = Progress { left: objects.len(), total };
        let mut patches = stream::iter(objects).map(|object| rewrite(&api, object)).buffer_unordered(PATCHES_AT_ONCE);
        let error = loop {
            match patches.next().await {
                Some(Ok(())) => progress.left -= 1,
                Some(Err(error)) => break error,
                None => return Ok(Outcome::Succeeded),
            }
        };
        // Patches that nothing polls would keep their places among the requests in flight.
        drop(patches);
        if matches!(error.code(), Some(400 | 403 | 405 | 413 | 415 | 422)) {
            tracing::warn!(%error, "an object was refused, which fails the migration");
            return Ok(Outcome::Refused(progress, error.to_string()));
        } else if error.is_failure() {
            let status = self.reporter().held_up(&migration.status, progress, &error.to_string());
            save(migration, status, cx).await?;
        }
        Err(error)
    }
}

async fn save(migration: &mut Arc<Migration>, status: Status, cx: &Context) -> Result {
    if status != migration.status {
        *migration = cx.api::<Migration>().update_status(&migration.metadata, &status).await?;
    }
    Ok(())
}

async fn rewrite(api: &Api<'_, Metadata>, object: Metadata) -> Result {
    let gone = |error: &Error| {
        error.status().is_some_and(|status| status.code == 404 && status.message.contains(object.meta.name.as_str()))
    };
    match api.patch(&object.meta, Patch::Merge(json!({}))).await {
        // Whoever changed the object has stored it afresh. A 404 that does not name it is about the whole kind.
        Err(error) if error.code() != Some(409) && !gone(&error) => Err(error),
        _ => Ok(()),
    }
}
