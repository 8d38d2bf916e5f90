//! A migration's status at each step, in the words of the version of stock that is followed.

use jiff::Timestamp;
use shoal_runtime::{Truth, Version};

use super::migration::{Condition, FAILED, Migration, Phase, RUNNING, SUCCEEDED, Status};
use crate::settings::Features;

const COMPLETED: &str = "Migration completed";

/// In characters. It keeps a message that quotes an error within the 32 KiB that the server accepts.
const MAX_MESSAGE: usize = 8 * 1024;

#[derive(Clone, Copy, Debug)]
pub(super) struct Progress {
    pub left: usize,
    pub total: usize,
}

pub(super) enum Outcome {
    Succeeded,
    /// The server would not store an object, for this reason.
    Refused(Progress, String),
    /// The resource cannot be migrated, for this reason.
    Impossible(String),
    /// The status has it already.
    Recorded,
}

pub(super) struct Reporter {
    pub features: Features,
    /// Whether the server has `v1alpha1`. The words follow the version of stock, but the fields must follow the API.
    pub is_alpha: bool,
    pub now: Timestamp,
}

impl Reporter {
    pub(super) fn begun(&self, status: &Status, checkpoint: Option<Version>) -> Status {
        let mut next = Status { resource_version: checkpoint, ..status.clone() };
        if status.phase() == Phase::Waiting {
            self.set_running(&mut next, "");
        }
        next
    }

    /// After a transient error. Before 1.37 the status does not show it.
    pub(super) fn held_up(&self, status: &Status, Progress { left, total }: Progress, error: &str) -> Status {
        let mut next = status.clone();
        if self.features.since(37) {
            self.set_running(
                &mut next,
                &format!(", {left}/{total} objects not yet migrated; transient error: {error}"),
            );
        }
        next
    }

    pub(super) fn ended(&self, migration: &Migration, outcome: &Outcome) -> Status {
        let mut next = migration.status.clone();
        if self.features.since(36) {
            let observed_generation = Some(migration.metadata.generation).filter(|generation| *generation > 0);
            self.set(&mut next, RUNNING, Truth::False, "MigrationCompleted", COMPLETED).observed_generation =
                observed_generation;
        } else if let Some(running) = next.conditions.iter_mut().find(|condition| condition.name == RUNNING) {
            running.status = Truth::False;
        }
        let failed = |message| (FAILED, "StorageVersionMigrationFailed", message);
        let (name, reason, message) = match outcome {
            Outcome::Succeeded => {
                let message = if self.features.since(37) { COMPLETED } else { "" };
                (SUCCEEDED, "StorageVersionMigrationSucceeded", message.to_owned())
            }
            Outcome::Refused(progress, error) => failed(self.refusal(*progress, error)),
            Outcome::Impossible(why) => {
                // A 1.35 server refuses any status that has no checkpoint.
                if !self.features.since(36) {
                    next.resource_version.get_or_insert(migration.metadata.resource_version);
                }
                failed(why.clone())
            }
            Outcome::Recorded => return next,
        };
        self.set(&mut next, name, Truth::True, reason, &message);
        next
    }

    fn refusal(&self, Progress { left, total }: Progress, error: &str) -> String {
        let unhandled = "migration encountered unhandled error";
        if self.features.since(37) {
            format!("{left}/{total} not yet migrated. {unhandled}: {error}")
        } else if self.features.since(35) {
            format!("{unhandled}: {error}")
        } else {
            unhandled.to_owned()
        }
    }

    fn set_running(&self, status: &mut Status, detail: &str) {
        let (reason, message) = match self.features.since(36) {
            true => ("MigrationRunning", format!("The migration is running{detail}")),
            false => ("StorageVersionMigrationInProgress", String::new()),
        };
        self.set(status, RUNNING, Truth::True, reason, &message);
    }

    fn set<'a>(
        &self,
        status: &'a mut Status,
        name: &str,
        truth: Truth,
        reason: &str,
        message: &str,
    ) -> &'a mut Condition {
        let at = status.conditions.iter().position(|condition| condition.name == name).unwrap_or_else(|| {
            status.conditions.push(Condition { name: name.into(), ..Condition::default() });
            status.conditions.len() - 1
        });
        let condition = &mut status.conditions[at];
        if condition.status != truth {
            let time =
                if self.is_alpha { &mut condition.last_update_time } else { &mut condition.last_transition_time };
            *time = Some(self.now);
        }
        (condition.status, condition.reason) = (truth, reason.into());
        condition.message = message.chars().take(MAX_MESSAGE).collect();
        condition
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use shoal_sharding::KubeVersion;

    use super::*;

    const CHECKPOINT: Option<Version> = Some(Version(7));
    const PROGRESS: Progress = Progress { left: 2, total: 5 };

    fn reporter(minor: u16) -> Reporter {
        Reporter { features: Features::of(KubeVersion::v1(minor)), is_alpha: minor == 34, now: Timestamp::UNIX_EPOCH }
    }

    fn words(status: &Status) -> Vec<String> {
        status
            .conditions
            .iter()
            .map(|it| format!("{} {:?} {}: {}", it.name, it.status, it.reason, it.message))
            .collect()
    }

    fn ended(minor: u16, outcome: &Outcome) -> Status {
        let status = reporter(minor).begun(&Status::default(), CHECKPOINT);
        reporter(minor).ended(&Migration { status, ..Migration::default() }, outcome)
    }

    #[test]
    fn each_version_tells_of_success_in_its_own_words() {
        let succeeded = "Succeeded True StorageVersionMigrationSucceeded: ";
        let completed = "Running False MigrationCompleted: Migration completed";
        let [v35, v36, v37] = [35, 36, 37].map(|minor| words(&ended(minor, &Outcome::Succeeded)));
        assert_eq!(v35, ["Running False StorageVersionMigrationInProgress: ", succeeded]);
        assert_eq!(v36, [completed, succeeded]);
        assert_eq!(v37, [completed, &format!("{succeeded}Migration completed")]);
    }

    #[test]
    fn later_versions_say_more_of_a_refusal() {
        let message = |minor| ended(minor, &Outcome::Refused(PROGRESS, "no".to_owned())).conditions.remove(1).message;
        let unhandled = "migration encountered unhandled error";
        let expected =
            [unhandled.to_owned(), format!("{unhandled}: no"), format!("2/5 not yet migrated. {unhandled}: no")];
        assert_eq!([34, 36, 37].map(message), expected);
    }

    #[test]
    fn from_1_37_a_passing_error_is_reported_once() {
        let begun = reporter(36).begun(&Status::default(), CHECKPOINT);
        assert_eq!(reporter(36).held_up(&begun, PROGRESS, "busy"), begun);
        let held = reporter(37).held_up(&begun, PROGRESS, "busy");
        let message = "The migration is running, 2/5 objects not yet migrated; transient error: busy";
        assert_eq!(words(&held), [format!("Running True MigrationRunning: {message}")]);
        let later = Reporter { now: Timestamp::MAX, ..reporter(37) };
        assert_eq!(later.held_up(&later.begun(&held, CHECKPOINT), PROGRESS, "busy"), held);
    }

    #[test]
    fn the_time_goes_in_the_field_that_the_api_has() {
        let has_fields = |is_alpha| {
            let status = json!(Reporter { is_alpha, ..reporter(34) }.begun(&Status::default(), CHECKPOINT));
            ["lastUpdateTime", "lastTransitionTime"].map(|field| status["conditions"][0].get(field).is_some())
        };
        assert_eq!([true, false].map(has_fields), [[true, false], [false, true]]);
    }
}
