//! Takes each shard from acquired, through listed, to served, and back.
//!
//! A shard is served only under a permit, and only after a list that began under that same permit. A
//! namespace that was split or merged is served only after a consistent list that began under the new layout.

use std::sync::Arc;

use shoal_sharding::{Arrangement, ShardSet};
use tokio::time::Instant;

use super::{Env, Versions};
use crate::informer::View;

#[derive(Default)]
pub(super) struct Holdings {
    acquired: ShardSet,
    /// Roles that wait until the slots which came with them are served, as their lists are of the whole cluster.
    deferred: Vec<(ShardSet, Option<Versions>)>,
    /// No longer served, but watched until their report is made.
    leaving: ShardSet,
    /// Shards that wait for the caches to sync to a serial.
    listing: Vec<(u64, ShardSet)>,
    /// The homes that the arrangement halts.
    halted: ShardSet,
    /// The homes of split or merged namespaces, which wait for the caches to sync to a serial.
    rearranged: Vec<(u64, ShardSet)>,
    /// No slots were listed since the layout changed, and no previous owner's report covers what others wrote before.
    layout_unlisted: bool,
}

impl Holdings {
    pub(super) fn acquire(&mut self, env: &Env, shards: ShardSet, versions: Option<Versions>) {
        self.pause_if_lapsed(env);
        let mut gained = self.deferred.iter().fold(shards - self.acquired, |new, (roles, _)| new - *roles);
        let roles = gained - ShardSet::all_slots();
        if !roles.is_empty() && roles != gained {
            self.deferred.push((roles, versions.clone().filter(|_| env.authority.deadline().is_some())));
            gained = gained - roles;
        }
        self.acquired = self.acquired | gained;
        if env.authority.deadline().is_some() {
            self.list(env, gained, versions);
        }
    }

    /// Stops serving `shards`, and goes on watching them until [`Holdings::forget`].
    pub(super) fn begin_leaving(&mut self, env: &Env, shards: ShardSet) {
        self.stop(env, shards);
        self.deferred.iter_mut().for_each(|(roles, _)| *roles = *roles - shards);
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
        self.distrust_deferred();
        self.stop(env, ShardSet::ALL);
    }

    pub(super) fn arrange(&mut self, env: &Env, Arrangement { layout, halted, relabelling }: Arrangement) {
        self.pause_if_lapsed(env);
        let (layout, relabelling) = (Arc::new(layout), Arc::new(relabelling));
        let moved = env.authority.layout().split().differences(layout.split()).homes();
        self.halted = halted;
        env.authority.set_halted(env.authority.halted() | halted | moved);
        env.authority.set_layout(layout.clone(), relabelling.clone());

        self.layout_unlisted |= !moved.is_empty();
        let relisted = self.acquired & ShardSet::all_slots();
        let relists = !moved.is_empty() && !relisted.is_empty() && env.authority.deadline().is_some();
        env.view.send_if_modified(|view| {
            let changed = (&view.layout, &view.relabelling) != (&layout, &relabelling);
            (view.layout, view.relabelling) = (layout, relabelling);
            if relists {
                self.demand_list(view, relisted, None);
                self.rearranged.push((view.serial, moved));
            }
            changed
        });
    }

    /// The halted homes in whose namespaces no write may still land.
    pub(super) fn at_rest(&self, env: &Env) -> ShardSet {
        if self.halted.is_empty() { self.halted } else { self.halted - env.authority.unsettled_homes() }
    }

    /// The homes whose namespaces the caches may still hold as an earlier layout had it.
    pub(super) fn rearranging(&self) -> ShardSet {
        self.rearranged.iter().fold(ShardSet::EMPTY, |all, (_, homes)| all | *homes)
    }

    pub(super) fn forget_caches(&mut self, env: &Env) {
        self.pause_if_lapsed(env);
        self.stop(env, ShardSet::ALL);
        self.distrust_deferred();
        env.view.send_modify(|view| {
            self.demand_list(view, self.acquired, None);
            view.reset_at = view.serial;
            if env.authority.deadline().is_some() {
                self.listing.push((view.serial, self.acquired));
            }
        });
    }

    /// Serves the shards and the namespaces whose lists are in. Says whether anything waits only for writes to end.
    pub(super) fn advance(&mut self, env: &Env, synced_to: u64) -> bool {
        self.pause_if_lapsed(env);
        let listed = (self.listing.iter())
            .filter(|(serial, _)| *serial <= synced_to)
            .fold(ShardSet::EMPTY, |listed, (_, shards)| listed | *shards);
        let ready = if listed.is_empty() { listed } else { listed - env.authority.busy() };
        if !ready.is_empty() {
            self.unlist(ready);
            env.authority.begin_grants(ready);
            env.tables().iter().for_each(|table| table.replay(ready, ShardSet::ALL));
        }

        if self.listing.is_empty()
            && let Some((roles, versions)) = self.deferred.pop()
        {
            self.acquire(env, roles, versions);
            env.attention.notify_one();
        }

        self.rearranged.retain(|(serial, _)| *serial > synced_to);
        let free = env.authority.halted() - self.halted - self.rearranging();
        let resumed = if free.is_empty() { free } else { free - env.authority.busy_homes() };
        if !resumed.is_empty() {
            env.authority.set_halted(env.authority.halted() - resumed);
            env.tables().iter().for_each(|table| table.replay(ShardSet::all_slots(), resumed));
        }
        ready != listed || resumed != free || self.at_rest(env) != self.halted
    }

    /// What their last owners reported does not cover what others may write, or have written, since.
    fn distrust_deferred(&mut self) {
        self.deferred.iter_mut().for_each(|(_, versions)| *versions = None);
    }

    fn pause_if_lapsed(&mut self, env: &Env) {
        if env.authority.deadline().is_some_and(|deadline| deadline <= Instant::now()) {
            self.pause(env);
        }
    }

    fn list(&mut self, env: &Env, gained: ShardSet, versions: Option<Versions>) {
        if !gained.is_empty() {
            env.view.send_modify(|view| {
                self.demand_list(view, gained, versions);
                self.listing.push((view.serial, gained));
            });
        }
    }

    fn demand_list(&mut self, view: &mut View, shards: ShardSet, versions: Option<Versions>) {
        let distrusted = shards.slots().next().is_some() && std::mem::take(&mut self.layout_unlisted);
        view.serial += 1;
        (view.held, view.gained) = (self.acquired | self.leaving, shards);
        view.versions = versions.filter(|_| !distrusted).map(Arc::new);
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
