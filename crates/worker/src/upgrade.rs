//! Runs a worker's controllers, and replaces them when the plan names another version of Kubernetes.
//!
//! The worker keeps its epoch, its shards and its stream, so no shard moves, no coordinator is needed and the manager
//! Lease is renewed throughout. The old controllers serve on until the new ones have synced.

use std::{future::pending, sync::Arc, time::Duration};

use shoal_runtime::{Engine, EngineError};
use shoal_sharding::{KubeVersion, Timers, handoff::FailingKind};
use tokio::{
    runtime::Handle,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{ControllerSet, Error, driver::Driver};

/// How often to look at whether the old controllers' last writes have ended. A healthy server needs milliseconds.
const POLL: Duration = Duration::from_millis(5);

/// How often the change is tried without holding up other work.
const BRIEF_TRIES: usize = 5;

/// Stops the engine when it is dropped.
type Running = AbortOnDropHandle<EngineError>;

fn start(engine: Engine, executor: &Handle) -> Running {
    AbortOnDropHandle::new(executor.spawn(async move { engine.run().await }))
}

async fn failure(running: &mut Running) -> Error {
    running.await.map_or_else(Error::from, Error::from)
}

/// Runs the driver's controllers, and those that succeed them, until some fail.
pub(crate) async fn run(
    driver: &Arc<Driver>,
    executor: &Handle,
    timers: Timers,
    successor: impl AsyncFn(KubeVersion) -> Result<Option<ControllerSet>, String>,
) -> Error {
    let (mut running, mut planned) = (start(driver.engine(), executor), driver.kubernetes.subscribe());
    loop {
        let servers = *planned.borrow_and_update();
        let follow = async {
            let Some(servers) = servers else { return pending().await };
            loop {
                match successor(servers).await {
                    Ok(Some(controllers)) => return change_to(controllers, driver, executor, timers).await,
                    Ok(None) => {
                        driver.set_held_back(None);
                        return pending().await;
                    }
                    Err(reason) => {
                        if driver.set_held_back(Some(&reason)) {
                            tracing::warn!(%servers, ?reason, "cannot follow the API servers' version");
                        }
                        sleep(timers.patience()).await;
                    }
                }
            }
        };
        tokio::select! {
            error = failure(&mut running) => return error,
            _ = planned.changed() => {}
            changed = follow => match changed {
                Ok(next) => running = next,
                Err(error) => return error,
            },
        }
    }
}

/// Starts `controllers`, and has them take over once that is safe. If the future is dropped, the old ones go on.
async fn change_to(
    controllers: ControllerSet,
    driver: &Arc<Driver>,
    executor: &Handle,
    timers: Timers,
) -> Result<Running, Error> {
    let (mut running, mut status) = (start(controllers.engine.clone(), executor), controllers.engine.status());
    let replacement = driver.name_successor(controllers);
    let change = async {
        driver.set_held_back(Some("its next controllers are filling their caches"));
        let present = driver.engine().status();
        let fails_already = |resource| present.borrow().failing.iter().any(|kind| kind.resource == resource);
        let is_no_worse = |kind: &FailingKind| !kind.blocks() || fails_already(kind.resource.clone());
        status.wait_for(|status| status.synced && status.failing.iter().all(is_no_worse)).await.ok();
        let hand_over = async || {
            driver.step(|follower| follower.suspend(true));
            while !replacement.complete() {
                sleep(POLL).await;
            }
        };
        for _ in 0..BRIEF_TRIES {
            if timeout(timers.period(), hand_over()).await.is_ok() {
                return;
            }
            // A write that got no answer may land for a minute, and all other work should not wait for that.
            driver.step(|follower| follower.suspend(false));
            driver.set_held_back(Some("a write of its present controllers may still land"));
            sleep(timers.patience()).await;
        }
        // Some write keeps failing, so only a pause that outlasts the doubt will do.
        hand_over().await;
    };
    tokio::select! {
        error = failure(&mut running) => Err(error),
        () = change => Ok(running),
    }
}
