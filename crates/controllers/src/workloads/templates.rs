//! What it takes to keep just one ReplicaSet or ControllerRevision for each template that a workload has had.

use std::sync::Arc;

use shoal_runtime::{Context, Error, Meta, Query, Resource, Result, Text};

use super::Workload;

/// Put on an object whose template admission has rewritten: the fingerprint of the one that was sent. Without it the
/// object would look like a collision, and others would be made without end.
pub(super) const SENT_TEMPLATE: &str = "shoal.dev/template-fingerprint";

/// Stock's hash for a StatefulSet: FNV-1 of the text and the count. Its hashes for a Deployment and a DaemonSet come
/// from Go's memory layout, so there ours has only the same form.
pub(super) fn template_hash(json: &str, collision_count: i32) -> Text {
    const OFFSET_BASIS: u32 = 2_166_136_261;
    const PRIME: u32 = 16_777_619;
    let count = collision_count.to_string();
    let bytes = json.bytes().chain(count.bytes());
    spell_hash(bytes.fold(OFFSET_BASIS, |hash, byte| hash.wrapping_mul(PRIME) ^ u32::from(byte)))
}

/// A hash as stock puts it in a name.
pub(super) fn spell_hash(hash: u32) -> Text {
    const DIGITS: &[u8; 10] = b"456789bcdf";
    hash.to_string().bytes().map(|digit| char::from(DIGITS[usize::from(digit - b'0')])).collect()
}

/// The collision count under which `child` was named, if that is a little above the `stored` one. The status that told
/// of the collision may have met a conflict.
pub(super) fn lost_collisions(json: &str, stored: i32, child: &Meta) -> Option<i32> {
    const MAX_LOST: usize = 8;
    let hash = child.name.rsplit('-').next()?;
    let count = (stored..=i32::MAX).take(MAX_LOST).find(|&count| template_hash(json, count) == hash)?;
    (count > stored).then_some(count)
}

/// Checks with a live read that `owner` has no child beyond `known`. A match that the cache does not show yet may have
/// another name, and a second one would restart every pod.
pub(super) async fn confirm_all_known<C: Resource>(cx: &Context, owner: &impl Workload, known: &[Arc<C>]) -> Result {
    let query = Query::in_namespace(owner.meta().namespace.clone()).matching(owner.selector());
    let is_ours = |meta: &Meta| meta.controller().map_or(!meta.is_terminating(), |it| it.uid == owner.meta().uid);
    let is_known = |meta: &Meta| known.iter().any(|child| child.meta().uid == meta.uid);
    let live = cx.api::<C>().list(&query).await?;
    match live.iter().any(|child| is_ours(child.meta()) && !is_known(child.meta())) {
        true => Err(Error::stale("the cache lacks one of the workload's revisions")),
        false => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_tells_of_collisions_that_the_status_missed() {
        let child = Meta { name: format!("web-{}", template_hash("{}", 2)).into(), ..Meta::default() };
        assert_eq!([0, 2, 3].map(|stored| lost_collisions("{}", stored, &child)), [Some(2), None, None]);
    }
}
