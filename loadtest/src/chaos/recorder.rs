//! Feeds the checker with every write that etcd stores.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use parking_lot::Mutex;
use shoal_testbed::{AuditEvent, Cluster, eventually};
use tokio_util::task::AbortOnDropHandle;

use super::checker::{Checker, Findings};

/// A request is logged just after its reply.
const AUDIT_DELAY: Duration = Duration::from_millis(200);

pub struct Recorder {
    checker: Arc<Mutex<Checker>>,
    follower: Mutex<Option<AbortOnDropHandle<()>>>,
    cluster: Cluster,
}

impl Recorder {
    pub async fn start(cluster: &Cluster, may_split: bool) -> Result<Self> {
        let checker = Arc::new(Mutex::new(Checker::new(may_split)));
        let recorder = Self { checker, follower: Mutex::default(), cluster: cluster.clone() };
        recorder.begin().await?;
        Ok(recorder)
    }

    async fn begin(&self) -> Result<()> {
        let history = self.cluster.history().await?;
        let checker = self.checker.clone();
        checker.lock().begin(history.revision, &history.objects, Timestamp::now());
        let follow = async move {
            let Err::<Infallible, _>(error) =
                history.follow(|write| checker.lock().see(&write, Timestamp::now())).await;
            checker.lock().fail(format!("the history has a gap: {error:#}"));
        };
        *self.follower.lock() = Some(AbortOnDropHandle::new(tokio::spawn(follow)));
        Ok(())
    }

    /// Waits until the checker has seen all that is stored now, and returns the revision that it has reached.
    pub async fn catch_up(&self) -> Result<u64> {
        let stored = eventually("etcd answers", || self.cluster.revision()).await?;
        eventually("the checker has seen every write", || async {
            let seen = self.checker.lock().revision();
            ensure!(seen >= stored, "it is at revision {seen} of {stored}");
            Ok(seen)
        })
        .await
    }

    /// Puts a question to the checker, once that has seen all that is stored now.
    pub async fn ask<T>(&self, question: impl FnOnce(&Checker) -> Result<T>) -> Result<T> {
        self.catch_up().await?;
        question(&self.checker.lock())
    }

    /// Starts afresh after a `restore` of etcd. The API server must be down meanwhile.
    pub async fn across(&self, restore: impl Future<Output = Result<()>>) -> Result<()> {
        self.catch_up().await?;
        self.follower.lock().take();
        restore.await?;
        self.begin().await
    }

    pub async fn judge(&self) -> Result<Findings> {
        if let Err(error) = self.catch_up().await {
            self.checker.lock().fail(format!("{error:#}"));
        }
        tokio::time::sleep(AUDIT_DELAY).await;
        let requests = self.cluster.audit()?.events(AuditEvent::is_from_manager)?;
        Ok(self.checker.lock().judge(&requests))
    }
}
