//! A Deployment's status.
//!
//! Statuses are coalesced, so each condition follows from the stored status and the ReplicaSets alone, however many
//! steps lie between the two.

use jiff::Timestamp;
use shoal_runtime::{
    Text, Truth,
    kinds::{Deployment, DeploymentStatus, REPLICA_FAILURE, WorkloadCondition},
};

use super::{annotations::REVISION_HISTORY, state::DeploymentState};

const AVAILABLE: &str = "Available";
const PROGRESSING: &str = "Progressing";

const COMPLETE: &str = "NewReplicaSetAvailable";
const PAUSED: &str = "DeploymentPaused";
const TIMED_OUT: &str = "ProgressDeadlineExceeded";
pub(super) const CREATE_FAILED: &str = "ReplicaSetCreateError";

/// What a reconcile was doing. Only a rollout is judged for progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SyncKind {
    Rolling,
    /// Following a change of size, or paused.
    Scaling,
    Deleting,
}

pub(super) fn status(state: &DeploymentState, sync_kind: SyncKind, now: Timestamp) -> DeploymentStatus {
    let Deployment { meta, spec, status: stored } = state.deployment;
    let available_replicas = state.total(|set| set.status.available_replicas);
    let mut status = DeploymentStatus {
        observed_generation: meta.generation,
        replicas: state.total(|set| set.status.replicas),
        updated_replicas: state.new.as_ref().map_or(0, |new| new.status.replicas),
        ready_replicas: state.total(|set| set.status.ready_replicas),
        available_replicas,
        unavailable_replicas: state.total(|set| set.spec.replicas).saturating_sub(available_replicas),
        terminating_replicas: None,
        conditions: Vec::new(),
        collision_count: state.collision_count,
    };

    let mut conditions = Conditions { list: stored.conditions.clone(), now };
    let has_deadline = spec.progress_deadline().is_some();
    if has_deadline && sync_kind != SyncKind::Deleting {
        conditions.note_pause(spec.paused);
        conditions.note_new_set(state);
    }
    if available_replicas >= spec.min_available() {
        conditions.set(AVAILABLE, Truth::True, "MinimumReplicasAvailable", "Deployment has minimum availability.");
    } else {
        let message = "Deployment does not have minimum availability.";
        conditions.set(AVAILABLE, Truth::False, "MinimumReplicasUnavailable", message);
    }
    if sync_kind == SyncKind::Rolling {
        if has_deadline {
            conditions.judge_progress(state, &status);
        } else {
            conditions.remove(PROGRESSING);
        }
        conditions.copy_failure(state);
    }
    status.conditions = conditions.list;
    status
}

/// The stored status, with word that the new ReplicaSet was refused.
pub(super) fn with_create_failure(deployment: &Deployment, message: &str, now: Timestamp) -> DeploymentStatus {
    let mut conditions = Conditions { list: deployment.status.conditions.clone(), now };
    if deployment.spec.progress_deadline().is_some() {
        conditions.set(PROGRESSING, Truth::False, CREATE_FAILED, message);
    }
    DeploymentStatus { conditions: conditions.list, ..deployment.status.clone() }
}

/// When a rollout with this status times out, unless it makes progress.
pub(super) fn deadline(deployment: &Deployment, status: &DeploymentStatus) -> Option<Timestamp> {
    expiry(deployment, &status.conditions)
}

fn expiry(deployment: &Deployment, conditions: &[WorkloadCondition]) -> Option<Timestamp> {
    let progressing = WorkloadCondition::find(conditions, PROGRESSING)?;
    if [COMPLETE, TIMED_OUT].contains(&progressing.reason.as_str()) {
        return None;
    }
    let since = progressing.last_update_time.unwrap_or(Timestamp::UNIX_EPOCH);
    // The stored time is rounded down, and a rollout must get all of its deadline.
    since.checked_add(deployment.spec.progress_deadline()? + std::time::Duration::from_secs(1)).ok()
}

struct Conditions {
    list: Vec<WorkloadCondition>,
    now: Timestamp,
}

impl Conditions {
    fn note_pause(&mut self, paused: bool) {
        match (paused, self.progress_reason()) {
            (_, Some(TIMED_OUT)) => {}
            (true, _) => self.set(PROGRESSING, Truth::Unknown, PAUSED, "Deployment is paused"),
            (false, Some(PAUSED)) => {
                self.set(PROGRESSING, Truth::Unknown, "DeploymentResumed", "Deployment is resumed")
            }
            (false, _) => {}
        }
    }

    /// Starts the clock of a rollout that the stored status knows nothing of.
    fn note_new_set(&mut self, state: &DeploymentState) {
        let (Some(new), deployment) = (&state.new, state.deployment) else { return };
        let is_made_for_it = !new.meta.annotations.contains(REVISION_HISTORY)
            && new.meta.creation_timestamp >= deployment.meta.creation_timestamp;
        if is_unreported(state) && is_made_for_it && !deployment.spec.paused {
            let message = format!("Created new replica set \"{}\"", new.meta.name);
            self.renew(self.condition(PROGRESSING, Truth::True, "NewReplicaSetCreated", message));
        } else if self.progress_reason().is_none() {
            let message = format!("Found new replica set \"{}\"", new.meta.name);
            self.set(PROGRESSING, Truth::True, "FoundNewReplicaSet", message);
        }
    }

    fn judge_progress(&mut self, state: &DeploymentState, status: &DeploymentStatus) {
        let deployment = state.deployment;
        // The stored count of updated pods may be that of an earlier template.
        let is_fresh = state.new.is_none() || is_unreported(state);
        let message = |what: &str| match &state.new {
            Some(new) => format!("ReplicaSet \"{}\" {what}.", new.meta.name),
            None => format!("Deployment \"{}\" {what}.", deployment.meta.name),
        };
        let has_progressed = has_progressed(&deployment.status, is_fresh, status);
        // A status from before a rollback's first step still says that all is done, but counts old pods.
        let has_begun = is_fresh || deployment.status.replicas > deployment.status.updated_replicas;
        let is_over = self.progress_reason() == Some(COMPLETE)
            && status.replicas == status.updated_replicas
            && !(has_begun && has_progressed);
        if is_over {
            // Scaling or failing pods after a complete rollout do not start a new one.
        } else if state.is_complete() {
            let complete = self.condition(PROGRESSING, Truth::True, COMPLETE, message("has successfully progressed"));
            self.renew(complete);
        } else if has_progressed {
            self.renew(self.condition(PROGRESSING, Truth::True, "ReplicaSetUpdated", message("is progressing")));
        } else if expiry(deployment, &self.list).is_some_and(|deadline| deadline <= self.now) {
            self.set(PROGRESSING, Truth::False, TIMED_OUT, message("has timed out progressing"));
        }
    }

    /// The new set's failure counts before the oldest one's.
    fn copy_failure(&mut self, state: &DeploymentState) {
        let mut sets = state.new.iter().chain(&state.old);
        match sets.find_map(|set| WorkloadCondition::find(&set.status.conditions, REPLICA_FAILURE)) {
            Some(failure) => {
                self.update(WorkloadCondition { last_update_time: failure.last_transition_time, ..failure.clone() });
            }
            None => self.remove(REPLICA_FAILURE),
        }
    }

    fn progress_reason(&self) -> Option<&str> {
        WorkloadCondition::find(&self.list, PROGRESSING).map(|condition| condition.reason.as_str())
    }

    fn condition(&self, name: &str, status: Truth, reason: &str, message: impl Into<Text>) -> WorkloadCondition {
        let condition = WorkloadCondition::new(name, status, reason, message, self.now);
        WorkloadCondition { last_update_time: condition.last_transition_time, ..condition }
    }

    fn set(&mut self, name: &str, status: Truth, reason: &str, message: impl Into<Text>) {
        self.update(self.condition(name, status, reason, message));
    }

    /// A condition with the same status and reason stays as it is, message and all.
    fn update(&mut self, new: WorkloadCondition) {
        let present = WorkloadCondition::find(&self.list, &new.name);
        if present.is_none_or(|present| present.status != new.status || present.reason != new.reason) {
            self.renew(new);
        }
    }

    fn renew(&mut self, mut new: WorkloadCondition) {
        if let Some(present) = WorkloadCondition::find(&self.list, &new.name).filter(|it| it.status == new.status) {
            new.last_transition_time = present.last_transition_time;
        }
        self.remove(&new.name);
        self.list.push(new);
    }

    fn remove(&mut self, name: &str) {
        self.list.retain(|condition| condition.name != name);
    }
}

/// Whether the stored status is from before the new set's rollout. The revision alone cannot tell, as `kubectl replace`
/// drops that annotation.
fn is_unreported(state: &DeploymentState) -> bool {
    let (Some(new), Some(_)) = (&state.new, state.unrecorded_revision()) else { return false };
    let progressing = WorkloadCondition::find(&state.deployment.status.conditions, PROGRESSING);
    let names_it = |condition: &WorkloadCondition| condition.message.contains(&format!("\"{}\"", new.meta.name));
    !progressing.is_some_and(|condition| condition.reason != CREATE_FAILED && names_it(condition))
}

/// Whether new pods have come, old ones have gone, or more are ready or available.
fn has_progressed(before: &DeploymentStatus, all_were_old: bool, after: &DeploymentStatus) -> bool {
    let updated_before = if all_were_old { 0 } else { before.updated_replicas };
    after.updated_replicas > updated_before
        || after.replicas.saturating_sub(after.updated_replicas) < before.replicas.saturating_sub(updated_before)
        || after.ready_replicas > before.ready_replicas
        || after.available_replicas > before.available_replicas
}

#[cfg(test)]
mod tests {
    use super::{
        super::{annotations::REVISION, state::testing::*},
        *,
    };

    /// Stores the status for these sets at this second, and returns the reason for `Progressing`.
    fn observe(deployment: &mut Deployment, sets: &[(u32, u32)], revision: &str, second: i64) -> Text {
        let mut state = state(deployment, sets);
        state.edit(|set| set.meta.annotations = [(REVISION, revision), (REVISION_HISTORY, "0")].into());
        let sync_kind = if deployment.spec.paused { SyncKind::Scaling } else { SyncKind::Rolling };
        deployment.status = status(&state, sync_kind, Timestamp::from_second(second).unwrap());
        deployment.meta.annotations.insert(REVISION, revision);
        WorkloadCondition::find(&deployment.status.conditions, PROGRESSING).unwrap().reason.clone()
    }

    #[test]
    fn a_stuck_rollout_times_out_although_its_first_steps_were_never_reported() {
        let mut deployment = deployment(4, 1, 1);
        assert_eq!(observe(&mut deployment, &[(4, 4)], "1", 0), COMPLETE);
        assert_eq!(observe(&mut deployment, &[(3, 3), (2, 0)], "2", 1000), "ReplicaSetUpdated");
        assert_eq!(observe(&mut deployment, &[(3, 3), (2, 0)], "2", 1600), "ReplicaSetUpdated");
        assert_eq!(observe(&mut deployment, &[(3, 3), (2, 0)], "2", 1601), TIMED_OUT);
        assert_eq!(observe(&mut deployment, &[(3, 3), (2, 1)], "2", 2000), "ReplicaSetUpdated");
    }

    #[test]
    fn a_rollout_whose_old_pods_went_unreported_is_still_a_rollout() {
        let mut deployment = deployment(2, 0, 2);
        assert_eq!(observe(&mut deployment, &[(2, 2)], "1", 0), COMPLETE);
        assert_eq!(observe(&mut deployment, &[(0, 0), (2, 0)], "2", 1), "ReplicaSetUpdated");
    }

    #[test]
    fn a_rollback_that_was_reported_before_its_first_step_is_still_a_rollout() {
        let mut deployment = deployment(2, 1, 0);
        assert_eq!(observe(&mut deployment, &[(2, 2)], "1", 0), COMPLETE);
        assert_eq!(observe(&mut deployment, &[(2, 2), (0, 0)], "2", 1), COMPLETE);
        assert_eq!(observe(&mut deployment, &[(0, 0), (2, 0)], "2", 2), "ReplicaSetUpdated");
    }

    #[test]
    fn losing_pods_after_a_rollout_is_no_rollout() {
        let mut deployment = deployment(4, 1, 1);
        observe(&mut deployment, &[(4, 4)], "1", 0);
        assert_eq!(observe(&mut deployment, &[(4, 0)], "1", 5000), COMPLETE);
        assert_eq!(WorkloadCondition::find(&deployment.status.conditions, AVAILABLE).unwrap().status, Truth::False);
    }

    #[test]
    fn losing_the_revision_annotation_is_no_rollout() {
        let mut deployment = deployment(4, 1, 1);
        observe(&mut deployment, &[(4, 4)], "1", 0);
        deployment.meta.annotations.remove(REVISION);
        assert_eq!(observe(&mut deployment, &[(4, 3)], "1", 5000), COMPLETE);
    }

    #[test]
    fn time_spent_paused_does_not_count() {
        let mut deployment = deployment(1, 1, 0);
        observe(&mut deployment, &[(1, 0)], "1", 0);
        deployment.spec.paused = true;
        assert_eq!(observe(&mut deployment, &[(1, 0)], "1", 1), PAUSED);
        deployment.spec.paused = false;
        assert_eq!(observe(&mut deployment, &[(1, 0)], "1", 5000), "DeploymentResumed");
        assert_eq!(deadline(&deployment, &deployment.status), Timestamp::from_second(5601).ok());
    }

    #[test]
    fn a_second_look_changes_nothing() {
        let mut deployment = deployment(4, 1, 1);
        for (sets, revision) in [([(0, 0), (4, 4)], "1"), ([(3, 3), (2, 0)], "2"), ([(0, 0), (4, 4)], "2")] {
            observe(&mut deployment, &sets, revision, 10);
            let first = deployment.status.clone();
            observe(&mut deployment, &sets, revision, 20);
            assert_eq!(deployment.status, first);
        }
    }
}
