//! Takes each shard from acquired, through listed, to served, and back.
//!
//! A shard is served only under a permit, and only after a list that began under that same permit.

use std::sync::Arc;

use shoal_sharding::{Layout, ShardSet};
use tokio::time::Instant;

use super::{Env, Versions};

#[derive(Default)]
pub(super) struct Holdings {
    acquired: ShardSet,
    /// No longer served, but watched until their report is made.
    leaving: ShardSet,
    /// Shards that wait for the caches to sync to a serial.
    listing: Vec<(u64, ShardSet)>,
}

impl Holdings {
    pub(super) fn acquire(&mut self, env: &Env, shards: ShardSet, versions: Option<Versions>) {
        self.pause_if_lapsed(env);
        let gained = shards - self.acquired;
        self.acquired = self.acquired | gained;
        if env.authority.deadline().is_some() {
            self.list(env, gained, versions);
        }
    }

    /// Stops serving `shards`, and goes on watching them until [`Holdings::forget`].
    pub(super) fn begin_leaving(&mut self, env: &Env, shards: ShardSet) {
        self.stop(env, shards);
        self.leaving = self.leaving | (shards & self.acquired);
        self.acquired = self.acquired - shards;
    }

    pub(super) fn forget(&mut self, env: &Env, shards: ShardSet) {
        self.leaving = self.leaving - shards;
        env.view.send_if_modified(|view| {
            let held = view.held & (self.acquired | self.leaving);
            std::mem::replace(&mut view.held, held) != held
        });
    }

    pub(super) fn permit_until(&mut self, env: &Env, deadline: Instant) {
        // This process may have been frozen past the old deadline, with no chance to notice.
        self.pause_if_lapsed(env);
        if deadline > Instant::now() {
            let previous = env.authority.deadline();
            env.authority.set_deadline(previous.max(Some(deadline)));
            if previous.is_none() {
                // Others may have acted meanwhile.
                self.list(env, self.acquired, None);
            }
        }
    }

    pub(super) fn pause(&mut self, env: &Env) {
        env.authority.set_deadline(None);
        self.stop(env, ShardSet::ALL);
    }

    pub(super) fn set_layout(&mut self, env: &Env, layout: Arc<Layout>) {
        if layout != env.authority.layout() {
            // Objects change slots, so every cache and every key is in question.
            self.stop(env, ShardSet::ALL);
            env.authority.set_layout(layout.clone());
            env.view.send_modify(|view| view.layout = layout);
            if env.authority.deadline().is_some() {
                self.list(env, self.acquired, None);
            }
        }
    }

    /// Serves the shards whose lists are in. Says whether some wait only for the writes of an earlier grant.
    pub(super) fn advance(&mut self, env: &Env, synced_to: u64) -> bool {
        self.pause_if_lapsed(env);
        let listed = (self.listing.iter())
            .filter(|(serial, _)| *serial <= synced_to)
            .fold(ShardSet::EMPTY, |listed, (_, shards)| listed | *shards);
        let ready = if listed.is_empty() { listed } else { listed - env.authority.busy() };
        if !ready.is_empty() {
            self.unlist(ready);
            env.authority.begin_grants(ready);
            env.tables().iter().for_each(|table| table.replay(ready));
        }
        ready != listed
    }

    fn pause_if_lapsed(&mut self, env: &Env) {
        if env.authority.deadline().is_some_and(|deadline| deadline <= Instant::now()) {
            self.pause(env);
        }
    }

    fn list(&mut self, env: &Env, gained: ShardSet, versions: Option<Versions>) {
        if !gained.is_empty() {
            env.view.send_modify(|view| {
                view.serial += 1;
                (view.held, view.gained, view.versions) =
                    (self.acquired | self.leaving, gained, versions.map(Arc::new));
                self.listing.push((view.serial, gained));
            });
        }
    }

    fn stop(&mut self, env: &Env, shards: ShardSet) {
        env.authority.end_grants(shards);
        self.unlist(shards);
    }

    fn unlist(&mut self, done: ShardSet) {
        self.listing.retain_mut(|(_, shards)| {
            *shards = *shards - done;
            !shards.is_empty()
        });
    }
}
