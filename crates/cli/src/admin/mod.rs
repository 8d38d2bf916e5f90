//! The commands that show a fleet, and those that change it.

mod cluster;
mod containment;
mod doctor;
mod explain;
mod failing;
mod lease;
mod locate;
mod moves;
mod orders;
mod output;
mod remote;
mod selectors;
mod shadow;
mod show;
mod skew;
mod subject;
mod takeover;
mod top;
mod tunnel;
mod unlabel;
mod version;
mod views;

use self::remote::Remote;
pub use self::{
    doctor::{DoctorFlags, doctor},
    explain::explain,
    locate::locate,
    moves::{drain, merge, rebalance, retry, split, undrain},
    orders::{controller, pause, resume},
    output::{Format, emit, printable},
    remote::{Waiting, is_out_of_reach},
    shadow::shadow,
    show::{Watching, shards, status, workers},
    subject::Subject,
    takeover::{handback, takeover, takeover_unless},
    top::{TopFlags, top},
    unlabel::{UnlabelFlags, unlabel},
    version::version,
};

/// The command did its work, and the answer is no. Scripts tell that from a failure by the exit code.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unmet(String);
