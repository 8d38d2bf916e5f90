//! Which version of Kubernetes a fleet's API servers have in common, from rounds of asking each.
//!
//! An older version counts at once. A newer one counts only when no older has been seen for a while, because a server
//! that restarts is not listed meanwhile, and a load balancer shows one server at a time.

use std::{
    collections::{BTreeMap, VecDeque},
    net::SocketAddr,
};

use crate::KubeVersion;

/// For how many rounds a version counts after it was seen. Two minutes by default, in which a server can restart.
const ROUNDS_REMEMBERED: usize = 12;

/// For how many rounds a listed server that does not answer is taken to be as it was. Ten minutes by default.
const ROUNDS_OF_SILENCE: usize = 60;

/// What the API servers have lately said of their versions.
///
/// It counts rounds and not time, so that nothing is forgotten during an outage in which nobody could be asked.
#[derive(Clone, Debug)]
pub struct ServerVersions {
    /// The oldest version of each round, latest last.
    recent: VecDeque<KubeVersion>,
    listed: BTreeMap<SocketAddr, Listed>,
}

#[derive(Clone, Copy, Debug)]
struct Listed {
    version: KubeVersion,
    rounds_silent: usize,
}

impl ServerVersions {
    /// Goes on from what an earlier leader had found, if anything.
    pub fn new(known: Option<KubeVersion>) -> Self {
        Self { recent: known.into_iter().collect(), listed: BTreeMap::new() }
    }

    /// Takes in the answer on the fleet's `own` connection, and that of each `listed` server that gave one. Returns the
    /// oldest version that a server may have.
    pub fn round(&mut self, own: KubeVersion, listed: &BTreeMap<SocketAddr, Option<KubeVersion>>) -> KubeVersion {
        let answered = listed.values().flatten().copied().fold(own, Ord::min);
        let stranger = Listed { version: self.oldest().unwrap_or(answered), rounds_silent: 0 };
        let update = |(&address, answer): (&SocketAddr, &Option<KubeVersion>)| {
            let before = self.listed.get(&address).unwrap_or(&stranger);
            let rounds_silent = if answer.is_some() { 0 } else { before.rounds_silent.saturating_add(1) };
            (address, Listed { version: answer.unwrap_or(before.version), rounds_silent })
        };
        self.listed = listed.iter().map(update).collect();

        let counted = self.listed.values().filter(|server| server.rounds_silent <= ROUNDS_OF_SILENCE);
        self.recent.push_back(counted.map(|server| server.version).fold(own, Ord::min));
        if self.recent.len() > ROUNDS_REMEMBERED {
            self.recent.pop_front();
        }
        // Servers may differ by one version, so whichever was further behind has been upgraded.
        self.recent.iter_mut().for_each(|version| *version = answered.previous().max(*version));
        self.oldest().unwrap_or(answered)
    }

    fn oldest(&self) -> Option<KubeVersion> {
        self.recent.iter().copied().min()
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    const OLD: KubeVersion = KubeVersion::v1(35);
    const NEW: KubeVersion = KubeVersion::v1(36);

    fn round(versions: &mut ServerVersions, own: KubeVersion, listed: &[Option<KubeVersion>]) -> KubeVersion {
        versions.round(own, &(1..).map(|port| (Ipv4Addr::LOCALHOST, port).into()).zip(listed.iter().copied()).collect())
    }

    /// How many rounds in which the fleet's own server is new it takes to move on.
    fn rounds_to_move(versions: &mut ServerVersions, listed: &[Option<KubeVersion>]) -> Option<usize> {
        (1..1000).find(|_| round(versions, NEW, listed) == NEW)
    }

    #[test]
    fn the_fleet_moves_on_a_while_after_the_last_server() {
        let mut versions = ServerVersions::new(None);
        assert_eq!(rounds_to_move(&mut versions, &[Some(NEW), Some(OLD)]), None);
        assert_eq!(rounds_to_move(&mut versions, &[Some(NEW), Some(NEW)]), Some(ROUNDS_REMEMBERED));
        assert_eq!(round(&mut versions, NEW, &[Some(NEW), Some(OLD)]), OLD, "and back at once");
    }

    #[test]
    fn a_silent_server_holds_the_fleet_back_for_long_but_not_for_ever() {
        let mut was_heard = ServerVersions::new(None);
        round(&mut was_heard, NEW, &[Some(OLD)]);
        for mut versions in [was_heard, ServerVersions::new(Some(OLD))] {
            assert_eq!(rounds_to_move(&mut versions, &[None]), Some(ROUNDS_OF_SILENCE + ROUNDS_REMEMBERED));
        }
    }

    #[test]
    fn a_new_fleet_waits_for_nobody_and_a_new_leader_goes_on_from_the_plan() {
        assert_eq!(rounds_to_move(&mut ServerVersions::new(None), &[None]), Some(1));
        assert_eq!(rounds_to_move(&mut ServerVersions::new(Some(OLD)), &[]), Some(ROUNDS_REMEMBERED));
        assert_eq!(round(&mut ServerVersions::new(Some(KubeVersion::v1(34))), NEW, &[]), OLD);
    }

    /// Three servers are upgraded in turn. Each may be silent or unlisted for a while, and the fleet reaches any.
    #[test]
    fn an_upgrade_is_followed_once_and_never_early() {
        for seed in 0..200 {
            let (mut random, mut versions) = (shoal_seams::Rng::with_seed(seed), ServerVersions::new(Some(OLD)));
            let upgraded_at = [(); 3].map(|()| random.usize(..100));
            let absences = [(); 3].map(|()| (random.usize(..100), random.bool()));
            let mut followed = Vec::new();
            for now in 0..200 {
                let version = |server: usize| if now < upgraded_at[server] { OLD } else { NEW };
                let listed = (0..3).filter_map(|server| {
                    let (since, stays_listed) = absences[server];
                    let length = if stays_listed { ROUNDS_OF_SILENCE } else { ROUNDS_REMEMBERED - 1 };
                    let is_away = (since..since + length).contains(&now);
                    let address = (Ipv4Addr::LOCALHOST, server as u16).into();
                    (stays_listed || !is_away).then(|| (address, (!is_away).then(|| version(server))))
                });
                let oldest = versions.round(version(random.usize(..3)), &listed.collect());
                assert!((0..3).all(|server| oldest <= version(server)), "seed {seed}, round {now}");
                followed.push(oldest);
            }
            assert!(followed.is_sorted() && followed.ends_with(&[NEW]), "seed {seed}");
        }
    }
}
