//! What the unit tests of the sets share.

use jiff::Timestamp;
use shoal_runtime::{
    Condition, Meta,
    kinds::{Phase, Pod},
};

use super::new_pod::REVISION_LABEL;

/// `state` is the revision, `old` or `new`, then `?` if the pod is unready, `!` if failed, and `~` if terminating.
pub(super) fn pod_in_state(name: &str, state: &str) -> Pod {
    let ready =
        Condition { name: "Ready".into(), status: (!state.contains(['?', '!'])).into(), ..Condition::default() };
    Pod {
        meta: Meta {
            name: name.into(),
            labels: [(REVISION_LABEL, &state[..3])].into(),
            deletion_timestamp: state.contains('~').then_some(Timestamp::UNIX_EPOCH),
            ..Meta::default()
        },
        phase: if state.contains('!') { Phase::Failed } else { Phase::Running },
        conditions: vec![ready],
        ..Pod::default()
    }
}
