//! Deletes objects when their time is up. The time follows from the object alone, so a handoff changes nothing.

use std::time::Duration;

use jiff::Timestamp;
use shoal_runtime::{Cache, Context, Controller, Deletion, ObjectKey, Registration, Resource, Result, Role, Scope};

/// A kind whose objects expire.
pub(super) trait Expiring: Resource {
    /// The name of the controller that deletes them.
    const CLEANER: &'static str;
    /// Its account.
    const ACCOUNT: &'static str;

    /// When the object is to go, if ever.
    fn expiry(&self) -> Option<Timestamp>;
}

pub(super) fn register<R: Expiring>() -> Registration {
    Registration::new(|setup| ExpiryCleaner::<R>(setup.watch_primary()))
}

struct ExpiryCleaner<R>(Cache<R>);

impl<R: Expiring> Controller for ExpiryCleaner<R> {
    const NAME: &'static str = R::CLEANER;
    const ACCOUNT: Option<&'static str> = Some(R::ACCOUNT);
    const SCOPE: Scope = Scope::Role(Role::Housekeeping);
    /// The shortest period of stock's cleaners.
    const LONGEST_RETRY: Duration = Duration::from_secs(300);

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let Some(object) = self.0.get(key).filter(|object| !object.meta().is_terminating()) else { return Ok(()) };
        match object.expiry() {
            // A change that we have not seen yet may have given it more time.
            Some(expiry) if expiry <= cx.now() => {
                cx.api::<R>()
                    .delete(object.meta(), Deletion { only_if_unchanged: true, ..Deletion::default() })
                    .await?;
            }
            Some(expiry) => cx.wake_at(expiry),
            None => {}
        }
        Ok(())
    }
}
