//! Deletes a finished Job once its `ttlSecondsAfterFinished` have passed.

use jiff::{SignedDuration, Timestamp};
use shoal_runtime::{
    Cache, Class, Context, Controller, Deletion, ObjectKey, Propagation, Registration, Result, Scope, kinds::Job,
};

pub(crate) fn register() -> Registration {
    Registration::new(|setup| TtlAfterFinished {
        jobs: setup.watch_primary_if(|change| change.after().and_then(expiry).is_some()),
    })
}

struct TtlAfterFinished {
    jobs: Cache<Job>,
}

impl Controller for TtlAfterFinished {
    const NAME: &'static str = "ttl-after-finished";
    const ACCOUNT: Option<&'static str> = Some("ttl-after-finished-controller");
    const SCOPE: Scope = Scope::Slot(Class::Job);

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let Some(job) = self.jobs.get(key) else { return Ok(()) };
        match expiry(&job) {
            Some(time) if time <= cx.now() => {
                // The precondition spares a Job whose TTL has just been extended, without a live read.
                let how = Deletion {
                    propagation: Some(Propagation::Foreground),
                    only_if_unchanged: true,
                    grace_seconds: None,
                };
                cx.api::<Job>().delete(&job.meta, how).await?;
            }
            Some(time) => cx.wake_at(time),
            None => {}
        }
        Ok(())
    }
}

/// When the Job is to be deleted, if that is known and has yet to be done.
fn expiry(job: &Job) -> Option<Timestamp> {
    let ttl = job.spec.ttl_seconds_after_finished.filter(|_| !job.meta.is_terminating())?;
    job.status.ending()?.last_transition_time?.checked_add(SignedDuration::from_secs(ttl.into())).ok()
}
