//! What a role remembers, for as long as this worker has held it without a break.

use std::sync::Arc;

use tokio::sync::{MappedMutexGuard, Mutex, MutexGuard};

use super::Context;
use crate::authority::Grant;

/// The state of a controller with one key. It is dropped when the key's shard leaves this worker or the worker
/// pauses, and starts again from its default, so the controller must be safe without it.
#[derive(Default)]
pub struct Tenure<T>(Arc<Mutex<Option<(Grant, T)>>>);

impl<T: Default + Send + 'static> Tenure<T> {
    /// The state, which a reconcile may hold across its requests.
    pub async fn enter(&self, cx: &Context) -> MappedMutexGuard<'_, T> {
        self.under(&cx.grant).await
    }

    async fn under(&self, grant: &Grant) -> MappedMutexGuard<'_, T> {
        let begin = || {
            let (state, ended) = (self.0.clone(), grant.ended.clone());
            tokio::spawn(async move {
                ended.cancelled().await;
                expire(&mut *state.lock().await);
            });
            (grant.clone(), T::default())
        };
        let mut state = self.0.lock().await;
        expire(&mut state);
        MutexGuard::map(state, |state| &mut state.get_or_insert_with(begin).1)
    }
}

fn expire<T>(state: &mut Option<(Grant, T)>) {
    state.take_if(|(grant, _)| !grant.stands());
}

#[cfg(test)]
mod tests {
    use shoal_sharding::Slot;

    use super::*;

    #[tokio::test]
    async fn the_state_goes_with_the_grant() {
        let grant = || Grant { shard: Slot(0).into(), home: None, is_split_home: false, ended: Default::default() };
        let (tenure, first, second) = (Tenure::<u8>::default(), grant(), grant());
        *tenure.under(&first).await = 7;
        assert_eq!(*tenure.under(&first).await, 7);
        first.ended.cancel();
        assert_eq!(*tenure.under(&second).await, 0);
        second.ended.cancel();
        tokio::task::yield_now().await;
        assert!(tenure.0.lock().await.is_none());
    }
}
