//! The ControllerRevisions in which a StatefulSet or a DaemonSet keeps each template that it has had.
//!
//! Revisions are compared by content and never by hash, so those that stock made are reused.

use std::sync::Arc;

use serde::Serialize;
use serde_json::json;
use shoal_runtime::{
    Cache, Context, Deletion, Error, EventType, Meta, OwnerReference, Patch, Result,
    kinds::{ControllerRevision, RevisionData},
};

use super::{
    Workload,
    controller_ref::{candidates, claim},
    templates::{SENT_TEMPLATE, confirm_all_known, lost_collisions, template_hash},
};

/// Leaves room for the hash in a name of 253 characters. It is stock's figure.
const MAX_PREFIX: usize = 223;

/// How many names to try for a revision. So many are taken only if admission has rewritten both the data and the
/// [`SENT_TEMPLATE`] of each one that was made.
const MAX_NAMES: usize = 8;

/// A workload that keeps a history.
pub(super) trait HasHistory: Workload {
    /// The label under which a revision bears its hash.
    const HASH_LABEL: &'static str;

    /// The data of a revision of its present template.
    fn revision_data(&self) -> Result<RevisionData>;

    fn template_meta(&self) -> &Meta;

    fn collision_count(&self) -> i32;
}

/// A set's revisions, with one for its present template in front.
pub(super) struct History {
    /// Holds the set's template.
    pub latest: Arc<ControllerRevision>,
    /// The rest, oldest first.
    pub earlier: Vec<Arc<ControllerRevision>>,
    /// For the set's status.
    pub collision_count: i32,
}

/// A revision beside its metadata.
#[derive(Serialize)]
struct Fields<'a> {
    data: Option<&'a RevisionData>,
    revision: i64,
}

impl History {
    /// Makes sure that the set's template has a revision, and that no other has as high a number.
    pub async fn record(cx: &Context, set: &impl HasHistory, cache: &Cache<ControllerRevision>) -> Result<Self> {
        let data = set.revision_data()?;
        let mut earlier = claim(cx, set, candidates(cache, set.meta())).await?;
        earlier.sort_by(|a, b| age(a).cmp(&age(b)));
        let (mut latest, collision_count) = match best_match(&earlier, &data) {
            Some(at) => {
                let count = lost_collisions(data.json(), set.collision_count(), &earlier[at].meta);
                (earlier.remove(at), count.unwrap_or(set.collision_count()))
            }
            None => Box::pin(create(set, &data, &earlier, cache, cx)).await?,
        };
        let number = next_number(earlier.iter().filter(|revision| !holds(revision, &data)));
        if latest.revision < number && latest.meta.is_controlled_by(&set.meta().uid) {
            // The server would apply a patch to its own spelling of the data, which for a huge template is not ours.
            latest = cx.api().update(&latest.meta, &Fields { data: latest.data.as_ref(), revision: number }).await?;
        }
        Ok(Self { latest, earlier, collision_count })
    }

    /// The revision of this name.
    pub fn named(&self, name: &str) -> Option<&Arc<ControllerRevision>> {
        self.earlier.iter().chain([&self.latest]).find(|revision| revision.meta.name == name)
    }
}

/// Deletes revisions, in the order given.
pub(super) async fn forget(revisions: Vec<&Arc<ControllerRevision>>, cx: &Context) -> Result {
    for revision in revisions.into_iter().filter(|revision| !revision.meta.is_terminating()) {
        cx.api::<ControllerRevision>().delete(&revision.meta, Deletion::default()).await?;
    }
    Ok(())
}

fn age(revision: &ControllerRevision) -> impl Ord {
    (revision.revision, revision.meta.creation_timestamp, &revision.meta.name)
}

fn holds(revision: &ControllerRevision, data: &RevisionData) -> bool {
    revision.data.as_ref().is_some_and(|held| held.fingerprint() == data.fingerprint())
        || revision.meta.annotations.get(SENT_TEMPLATE).is_some_and(|sent| sent == data.fingerprint().to_string())
}

/// The newest revision that holds `data`. One with the same spelling comes first, since stock would choose it too.
fn best_match(oldest_first: &[Arc<ControllerRevision>], data: &RevisionData) -> Option<usize> {
    let is_verbatim = |revision: &ControllerRevision| revision.data.as_ref().is_some_and(|it| it.json() == data.json());
    let matches = oldest_first.iter().enumerate().filter(|(_, revision)| holds(revision, data));
    matches.max_by_key(|(_, revision)| is_verbatim(revision)).map(|(at, _)| at)
}

fn next_number<'a>(revisions: impl IntoIterator<Item = &'a Arc<ControllerRevision>>) -> i64 {
    revisions.into_iter().map(|revision| revision.revision).max().unwrap_or(0).saturating_add(1)
}

/// Creates the revision for `data` under the first name that is free, and returns it with the collision count.
async fn create<W: HasHistory>(
    set: &W,
    data: &RevisionData,
    known: &[Arc<ControllerRevision>],
    cache: &Cache<ControllerRevision>,
    cx: &Context,
) -> Result<(Arc<ControllerRevision>, i32)> {
    confirm_all_known(cx, set, known).await?;
    for collision_count in (set.collision_count()..=i32::MAX).take(MAX_NAMES) {
        let meta = metadata(set, &template_hash(data.json(), collision_count));
        let holder = match cache.get(&meta.key()) {
            Some(holder) => holder,
            None => create_or_get(meta, data, next_number(known), cx).await?,
        };
        // It may belong to a deleted set of the same name. Once it is collected, ours is created under this name.
        if holds(&holder, data) {
            return Ok((holder, collision_count));
        }
    }
    let message = "all the names for a revision of this template are taken by revisions that hold another; see that no \
                   admission rule rewrites ControllerRevisions, and delete those that one has";
    cx.event(W::KIND, set.meta(), EventType::Warning, "FailedCreate", message);
    Err(Error::failed(message))
}

async fn create_or_get(
    meta: Meta,
    data: &RevisionData,
    revision: i64,
    cx: &Context,
) -> Result<Arc<ControllerRevision>> {
    let (api, key) = (cx.api::<ControllerRevision>(), meta.key());
    match api.create(meta, &Fields { data: Some(data), revision }).await {
        Ok(created) if holds(&created, data) => Ok(created),
        Ok(rewritten) => {
            let patch = json!({"metadata": {"annotations": {SENT_TEMPLATE: data.fingerprint().to_string()}}});
            api.patch(&rewritten.meta, Patch::Merge(patch)).await
        }
        Err(error) if error.is_already_exists() => api.get(&key).await?.map(Arc::new).ok_or(error),
        Err(error) => Err(error),
    }
}

fn metadata<W: HasHistory>(set: &W, hash: &str) -> Meta {
    let prefix = set.meta().name.get(..MAX_PREFIX).unwrap_or(&set.meta().name);
    let mut labels = set.template_meta().labels.clone();
    labels.insert(W::HASH_LABEL, hash);
    Meta {
        name: smol_str::format_smolstr!("{prefix}-{hash}"),
        namespace: set.meta().namespace.clone(),
        labels,
        annotations: set.meta().annotations.clone(),
        owner_references: vec![OwnerReference::controlling(W::KIND, set.meta())],
        ..Meta::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn revision(number: i64, metadata: &str, image: &str) -> Arc<ControllerRevision> {
        let template = format!(r#"{{"$patch":"replace","metadata":{metadata},"spec":{{"image":"{image}"}}}}"#);
        let json = format!(r#"{{"metadata":{{}},"revision":{number},"data":{{"spec":{{"template":{template}}}}}}}"#);
        Arc::new(serde_json::from_str(&json).unwrap())
    }

    #[test]
    fn the_newest_match_wins_unless_another_is_verbatim() {
        const OLD_SPELLING: &str = r#"{"creationTimestamp":null}"#;
        let wanted = revision(0, "{}", "a").data.clone().unwrap();
        let mut history = vec![revision(1, OLD_SPELLING, "a"), revision(2, OLD_SPELLING, "a"), revision(3, "{}", "b")];
        assert_eq!(best_match(&history, &wanted), Some(1));
        history[0] = revision(1, "{}", "a");
        assert_eq!(best_match(&history, &wanted), Some(0));
        assert_eq!(best_match(&history[2..], &wanted), None);
    }

    #[test]
    fn a_rewritten_revision_stands_for_what_was_sent() {
        let sent = revision(1, "{}", "a").data.clone().unwrap();
        let mut rewritten = Arc::unwrap_or_clone(revision(1, "{}", "mirror/a"));
        assert!(!holds(&rewritten, &sent));
        rewritten.meta.annotations.insert(SENT_TEMPLATE, sent.fingerprint().to_string());
        assert!(holds(&rewritten, &sent));
    }
}
