//! Why a reconcile ended early.

use std::fmt;

use tokio::sync::oneshot;

use crate::{ApiError, DecodeError, Status};

/// What a reconcile, and each of its requests, returns.
pub type Result<T = (), E = Error> = std::result::Result<T, E>;

/// Why a reconcile ended early. Pass it up with `?`: the runtime knows from it whether to wait for a cache, to back
/// off, or to let the key go.
#[derive(Debug, derive_more::Display)]
#[display("{cause}")]
pub struct Error {
    cause: Cause,
    pub(crate) remedy: Remedy,
    in_doubt: bool,
}

#[derive(Debug, derive_more::Display)]
enum Cause {
    Api(Box<ApiError>),
    Other(String),
}

/// What the runtime does with the key.
#[derive(Debug)]
pub(crate) enum Remedy {
    /// Report it, and try again after a back-off.
    BackOff,
    /// A cache is behind. The receiver, if any, fires when it has moved.
    CatchUp(Option<oneshot::Receiver<()>>),
    /// The shard is no longer ours.
    LetGo,
}

impl Error {
    /// A failure, to be logged and retried with a back-off.
    pub fn failed(reason: impl fmt::Display) -> Self {
        Self { cause: Cause::Other(reason.to_string()), remedy: Remedy::BackOff, in_doubt: false }
    }

    /// A live read has shown that a cache is behind. This is no failure: the key runs again on its next trigger, or
    /// shortly.
    pub fn stale(reason: impl fmt::Display) -> Self {
        Self { remedy: Remedy::CatchUp(None), ..Self::failed(reason) }
    }

    pub(crate) fn revoked() -> Self {
        Self { remedy: Remedy::LetGo, ..Self::failed("this worker may no longer write for the shard") }
    }

    pub(crate) fn with_remedy(self, remedy: Remedy) -> Self {
        Self { remedy, ..self }
    }

    pub(crate) fn with_doubt(self, in_doubt: bool) -> Self {
        Self { in_doubt, ..self }
    }

    /// Whether an attempt at this write may have been stored, whatever the answer to the last one.
    pub fn is_in_doubt(&self) -> bool {
        self.in_doubt
    }

    /// Whether something went wrong that deserves a condition or an Event. A stale cache or a lost shard does not.
    pub fn is_failure(&self) -> bool {
        matches!(self.remedy, Remedy::BackOff)
    }

    /// Whether the server turned this very request down, as a policy or a broken webhook does. It changed nothing, and
    /// others may pass.
    pub fn is_refusal(&self) -> bool {
        let Cause::Api(error) = &self.cause else { return false };
        matches!(self.code(), Some(400 | 403 | 422 | 500)) && !error.leaves_outcome_unknown() && !self.in_doubt
    }

    /// The API server's answer, if that is the cause.
    pub fn status(&self) -> Option<&Status> {
        match &self.cause {
            Cause::Api(error) => error.status(),
            Cause::Other(_) => None,
        }
    }

    /// The HTTP status code of that answer.
    pub fn code(&self) -> Option<u16> {
        self.status().map(|status| status.code)
    }

    /// Whether the object, or the namespace to create it in, does not exist.
    pub fn is_not_found(&self) -> bool {
        self.code() == Some(404)
    }

    /// Whether a create found its name taken.
    pub fn is_already_exists(&self) -> bool {
        self.status().is_some_and(|status| status.reason == "AlreadyExists")
    }

    /// Whether a create was refused because the namespace is being deleted, which no retry will change.
    pub fn is_namespace_terminating(&self) -> bool {
        self.status().is_some_and(|status| status.causes.iter().any(|cause| cause == "NamespaceTerminating"))
    }
}

impl From<ApiError> for Error {
    fn from(error: ApiError) -> Self {
        Self { cause: Cause::Api(Box::new(error)), remedy: Remedy::BackOff, in_doubt: false }
    }
}

impl From<DecodeError> for Error {
    fn from(error: DecodeError) -> Self {
        ApiError::from(error).into()
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::failed(error)
    }
}

impl std::error::Error for Error {}

#[test]
fn a_refusal_is_known_to_have_changed_nothing() {
    let answer = |code, message: &str| {
        Error::from(ApiError::Refused(Status { code, message: message.into(), ..Status::default() }))
    };
    assert!(answer(403, "").is_refusal() && answer(500, "failed calling webhook").is_refusal());
    assert!(!answer(403, "").with_doubt(true).is_refusal() && !answer(500, "etcd timed out").is_refusal());
}
