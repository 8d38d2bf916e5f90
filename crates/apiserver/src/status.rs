//! The ways in which a request is refused.

use std::fmt::Display;

use serde_json::{Value, json};

use crate::kinds::Kind;

pub(crate) type Result<T, E = Status> = std::result::Result<T, E>;

/// A refusal.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Status {
    /// The HTTP status code.
    pub code: u16,
    /// The kind of failure, such as `AlreadyExists`.
    pub reason: &'static str,
    /// The text for people.
    pub message: String,
    /// A cause that clients act on, such as `NamespaceTerminating`.
    pub cause: Option<&'static str>,
    /// What was not found, such as `jobs.batch`.
    pub resource: Option<String>,
}

impl Status {
    pub(crate) fn new(code: u16, reason: &'static str, message: impl Display) -> Self {
        Self { code, reason, message: message.to_string(), cause: None, resource: None }
    }

    pub(crate) fn caused_by(self, cause: &'static str) -> Self {
        Self { cause: Some(cause), ..self }
    }

    pub(crate) fn bad_request(message: impl Display) -> Self {
        Self::new(400, "BadRequest", message)
    }

    pub(crate) fn forbidden(kind: &Kind, name: &str, why: impl Display) -> Self {
        Self::new(403, "Forbidden", format_args!("{kind} {name:?} is forbidden: {why}"))
    }

    pub(crate) fn not_found(kind: impl Display, name: &str) -> Self {
        Self {
            resource: Some(kind.to_string()),
            ..Self::new(404, "NotFound", format_args!("{kind} {name:?} not found"))
        }
    }

    pub(crate) fn no_such_path() -> Self {
        Self::new(404, "NotFound", "the server could not find the requested resource")
    }

    pub(crate) fn method_not_allowed() -> Self {
        Self::new(405, "MethodNotAllowed", "the server does not allow this method on the requested resource")
    }

    pub(crate) fn conflict(kind: &Kind, name: &str, why: impl Display) -> Self {
        Self::new(409, "Conflict", format_args!("Operation cannot be fulfilled on {kind} {name:?}: {why}"))
    }

    pub(crate) fn expired(version: u64, oldest: u64) -> Self {
        Self::new(410, "Expired", format_args!("too old resource version: {version} ({oldest})"))
    }

    pub(crate) fn invalid(kind: &Kind, name: &str, why: impl Display) -> Self {
        Self::new(422, "Invalid", format_args!("{} {name:?} is invalid: {why}", kind.name))
    }

    /// The real server would take the request. To guess at what it does could hide a bug.
    pub(crate) fn not_modelled(what: impl Display) -> Self {
        Self::new(501, "NotImplemented", format_args!("the in-memory API server does not model {what}"))
    }

    pub(crate) fn too_large(version: u64, current: u64) -> Self {
        let message = format!("Timeout: Too large resource version: {version}, current: {current}");
        Self::new(504, "Timeout", message).caused_by("ResourceVersionTooLarge")
    }

    pub(crate) fn to_json(&self) -> Value {
        let Self { code, reason, message, cause, resource } = self;
        let mut status =
            json!({"metadata": {}, "status": "Failure", "code": code, "reason": reason, "message": message});
        if let Some(cause) = cause {
            status["details"] = json!({"causes": [{"reason": cause}]});
        }
        if let Some(resource) = resource {
            status["details"] = match resource.split_once('.') {
                Some((kind, group)) => json!({"kind": kind, "group": group}),
                None => json!({"kind": resource}),
            };
        }
        status
    }
}
