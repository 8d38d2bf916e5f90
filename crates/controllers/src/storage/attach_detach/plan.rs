//! Decides the next step for one disk on each node. A disk for one node at a time is never attached to two,
//! nor listed on two.

use std::time::Duration;

use shoal_runtime::kinds::VolumeAttachment;

/// Stock's wait for an unready node to unmount a disk that no pod wants.
const MAX_WAIT_FOR_UNMOUNT: Duration = Duration::from_secs(6 * 60);

/// One disk on one node.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct DiskOnNode {
    /// Whether a pod of ours is there.
    pub wanted: bool,
    /// Whether the Node's status says that the kubelet may mount it.
    pub listed: bool,
    pub progress: Progress,
    /// Whether its attachment has been deleted, and waits for the driver.
    pub leaving: bool,
}

/// The state of a VolumeAttachment, as its driver reports it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Progress {
    #[default]
    Unasked,
    /// It is not attached, but may be at any moment: a driver goes on trying after an error.
    Underway,
    Attached,
}

impl Progress {
    pub(super) fn of(VolumeAttachment { status, .. }: &VolumeAttachment) -> Self {
        if status.attached { Self::Attached } else { Self::Underway }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Step {
    Attach,
    /// Wait for the driver.
    Await,
    List,
    /// The site at this position has the disk.
    Refuse(usize),
    /// It is wanted, but not attached after all.
    Unlist,
    /// Unlist and detach it, if it is safe to.
    Release,
}

/// A step for each site that needs one. Of sites that compete for an `exclusive` disk, the first gets it.
pub(super) fn steps(mut sites: Vec<DiskOnNode>, exclusive: bool) -> Vec<Option<Step>> {
    let positions = 0..sites.len();
    let step = |at: usize| {
        let rival = |has_it: fn(&DiskOnNode) -> bool| match exclusive {
            true => sites.iter().enumerate().position(|(other, site)| other != at && has_it(site)).map(Step::Refuse),
            false => None,
        };
        let occupies = |site: &DiskOnNode| site.listed || site.progress != Progress::Unasked;
        let DiskOnNode { wanted, listed, progress, leaving } = sites[at];
        let step = match (listed, progress) {
            _ if !wanted => (listed || (progress != Progress::Unasked && !leaving)).then_some(Step::Release)?,
            (true, Progress::Unasked) if rival(occupies).is_none() => Step::Attach,
            (false, Progress::Unasked) => rival(occupies).unwrap_or(Step::Attach),
            (true, Progress::Attached) if !leaving => return None,
            (false, Progress::Attached) if !leaving => rival(|site| site.listed).unwrap_or(Step::List),
            (true, _) => Step::Unlist,
            (false, _) => Step::Await,
        };
        match step {
            Step::Attach => sites[at].progress = Progress::Underway,
            Step::List => sites[at].listed = true,
            _ => {}
        }
        Some(step)
    };
    positions.map(step).collect()
}

/// Whether a kubelet has a disk mounted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Mount {
    None,
    /// It has it mounted, and will say when that ends.
    Live,
    /// The disk was mounted when the node was last healthy.
    InDoubt,
}

/// How much longer a disk that no pod has wanted for `waited` must stay. `None` is for as long as the mount does.
pub(super) fn detach_delay(mount: Mount, waited: Duration, may_force: bool) -> Option<Duration> {
    match mount {
        Mount::None => Some(Duration::ZERO),
        Mount::InDoubt if may_force => Some(MAX_WAIT_FOR_UNMOUNT.saturating_sub(waited)),
        Mount::InDoubt | Mount::Live => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SETTLED: DiskOnNode = DiskOnNode { wanted: true, listed: true, progress: Progress::Attached, leaving: false };

    #[test]
    fn only_a_mount_in_doubt_is_ever_overruled_and_only_after_six_minutes() {
        let minutes = |count: u64| Duration::from_secs(60 * count);
        assert_eq!(detach_delay(Mount::InDoubt, minutes(5), true), Some(minutes(1)));
        assert_eq!(detach_delay(Mount::InDoubt, minutes(7), true), Some(Duration::ZERO));
        assert_eq!(detach_delay(Mount::InDoubt, minutes(7), false), None);
        assert_eq!(detach_delay(Mount::Live, minutes(7), true), None);
    }

    /// Carries out the steps for which `succeeds` says so.
    fn act(sites: &mut [DiskOnNode], exclusive: bool, mut succeeds: impl FnMut() -> bool) {
        let steps = steps(sites.to_vec(), exclusive);
        for (site, step) in sites.iter_mut().zip(steps).filter(|_| succeeds()) {
            match step {
                Some(Step::Attach) => site.progress = Progress::Underway,
                Some(Step::List) => site.listed = true,
                Some(Step::Unlist) => site.listed = false,
                Some(Step::Release) => (site.listed, site.leaving) = (false, site.progress != Progress::Unasked),
                Some(Step::Await | Step::Refuse(_)) | None => {}
            }
        }
    }

    fn drive(site: &mut DiskOnNode, outcome: Progress) {
        if std::mem::take(&mut site.leaving) {
            site.progress = Progress::Unasked;
        } else if site.progress != Progress::Unasked {
            site.progress = outcome;
        }
    }

    #[test]
    fn any_history_has_an_exclusive_disk_on_one_node_at_most_and_ends_with_it_in_use() {
        for seed in 0..500 {
            let mut random = shoal_seams::Rng::with_seed(seed);
            let (mut sites, exclusive) = ([DiskOnNode::default(); 3], random.bool());
            for _ in 0..80 {
                let site = &mut sites[random.usize(..3)];
                match random.u8(..10) {
                    0 | 1 => site.wanted = !site.wanted,
                    2 | 3 => drive(site, Progress::Attached),
                    4 => drive(site, Progress::Underway),
                    5 => site.leaving = site.progress != Progress::Unasked,
                    _ => act(&mut sites, exclusive, || random.u8(..4) > 0),
                }
                let occupied = sites.iter().filter(|site| site.listed || site.progress != Progress::Unasked);
                assert!(!exclusive || occupied.count() <= 1, "{seed}: {sites:?}");
            }
            for _ in 0..6 {
                act(&mut sites, exclusive, || true);
                sites.iter_mut().for_each(|site| drive(site, Progress::Attached));
            }
            let wanted = sites.iter().filter(|site| site.wanted).count();
            let settled = sites.iter().filter(|site| **site == SETTLED).count();
            assert_eq!(settled, if exclusive { wanted.min(1) } else { wanted }, "{seed}: {sites:?}");
            assert!(sites.iter().all(|site| site.wanted || *site == DiskOnNode::default()), "{seed}: {sites:?}");
        }
    }

    #[test]
    fn a_disk_moves_only_once_its_driver_has_let_go() {
        let waiting = DiskOnNode { wanted: true, ..DiskOnNode::default() };
        let leaving = DiskOnNode { progress: Progress::Attached, leaving: true, ..DiskOnNode::default() };
        assert_eq!(steps(vec![waiting, leaving], true), [Some(Step::Refuse(1)), None]);
        assert_eq!(steps(vec![waiting, waiting], true), [Some(Step::Attach), Some(Step::Refuse(0))]);
        assert_eq!(steps(vec![waiting, SETTLED], false), [Some(Step::Attach), None]);
    }
}
