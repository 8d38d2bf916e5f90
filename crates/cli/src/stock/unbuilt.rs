//! The flags and gates that only one controller reads, and so have no effect for as long as shoal lacks it.

use shoal_controllers::{CATALOG, is_built, settings::Gate};

/// Each controller, with how the names of its flags start.
const FLAGS: &[(&str, &[&str])] = &[
    ("persistentvolume-binder", &["enable-dynamic-provisioning", "pvclaimbinder-"]),
    ("persistentvolume-attach-detach", &["attach-detach-", "disable-attach-detach-", "disable-force-detach-"]),
    ("ephemeral-volume", &["concurrent-ephemeralvolume-"]),
    ("serviceaccount-token", &["service-account-private-key-file", "concurrent-serviceaccount-token-"]),
    ("legacy-serviceaccount-token-cleaner", &["legacy-service-account-"]),
    ("certificatesigningrequest-signing", &["cluster-signing-"]),
    ("validatingadmissionpolicy-status", &["concurrent-validating-"]),
];

/// The gates that a controller asks about, beside those that turn it on.
const GATES: &[(&str, Gate)] = &[
    ("resourceclaim", Gate::DRAAdminAccess),
    ("resourceclaim", Gate::DRAPrioritizedList),
    ("selinux-warning", Gate::SELinuxMountReadWriteOncePod),
];

fn is_lacking(controller: &str) -> bool {
    CATALOG.iter().any(|listing| listing.name == controller && !is_built(listing))
}

/// The controller that would read `flag`, if shoal lacks it.
pub(super) fn reader_of_flag(flag: &str) -> Option<&'static str> {
    let row = FLAGS.iter().find(|(_, starts)| starts.iter().any(|start| flag.starts_with(*start)));
    row.map(|(controller, _)| *controller).filter(|controller| is_lacking(controller))
}

/// Whether `gate` is for a controller that shoal lacks.
pub(super) fn is_idle(gate: Gate) -> bool {
    let turned_on = CATALOG.iter().filter(|listing| listing.gates.contains(&gate)).map(|listing| listing.name);
    let asking = GATES.iter().filter(|(_, asked)| *asked == gate).map(|(controller, _)| *controller);
    turned_on.chain(asking).any(is_lacking)
}
