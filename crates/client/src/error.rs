//! How a request can fail, sorted by what the caller does next.

use std::{fmt, time::Duration};

use http::StatusCode;
use serde::Deserialize;
use shoal_kinds::{
    Text,
    wire::{DecodeError, Encoding, Payload, pb},
};

/// A request to the API server failed.
#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    /// The server answered with an error.
    #[error("{0}")]
    Refused(Status),
    /// No connection could be made, so nothing was sent.
    #[error("cannot reach the API server: {0}")]
    Unreachable(String),
    /// The server's certificate is not one that the kubeconfig trusts, or the two do not speak the same TLS.
    #[error("the TLS handshake with the API server failed: {0}")]
    Untrusted(String),
    /// The request may have arrived, but no whole reply did.
    #[error("no reply from the API server: {0}")]
    NoReply(String),
    /// The reply made no sense.
    #[error("cannot decode the API server's reply: {0}")]
    Undecodable(#[from] DecodeError),
    /// The request could not be put together, so nothing was sent.
    #[error("cannot make the request: {0}")]
    Unsendable(String),
}

impl ApiError {
    /// The server's answer, if it gave one.
    pub fn status(&self) -> Option<&Status> {
        match self {
            Self::Refused(status) => Some(status),
            _ => None,
        }
    }

    /// The HTTP status code, if the server answered.
    pub fn code(&self) -> Option<u16> {
        self.status().map(|status| status.code)
    }

    /// Whether a watch that failed in this way cannot go on from its version.
    pub fn calls_for_a_list(&self) -> bool {
        match self {
            // The server no longer has that version, or does not have it yet.
            Self::Refused(status) => {
                status.code == 410 || status.causes.iter().any(|cause| cause == "ResourceVersionTooLarge")
            }
            // Watching on would only fetch the same bytes.
            Self::Undecodable(_) => true,
            _ => false,
        }
    }

    /// Whether a write that failed in this way may have been stored all the same.
    pub fn leaves_outcome_unknown(&self) -> bool {
        match self {
            // A broken webhook is a 500 too, but one that comes before storage.
            Self::Refused(status) => status.code >= 500 && !status.message.contains("webhook"),
            Self::NoReply(_) | Self::Undecodable(_) => true,
            Self::Unreachable(_) | Self::Untrusted(_) | Self::Unsendable(_) => false,
        }
    }
}

/// The API server's account of a failure.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// The HTTP status code.
    pub code: u16,
    /// The kind of failure, such as `AlreadyExists`.
    pub reason: Text,
    /// The text for people.
    pub message: String,
    /// What it is about, such as `pods` or `jobs.batch`. That need not be what was asked for.
    pub resource: Box<str>,
    /// The kinds of its causes, such as `NamespaceTerminating`.
    pub causes: Vec<Text>,
    /// How long the server asks us to wait.
    pub retry_after: Option<Duration>,
}

impl Status {
    /// Reads a `Status` object.
    pub fn decode(payload: &Payload) -> Result<Self, DecodeError> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Json {
            code: u16,
            reason: Text,
            message: String,
            details: Details,
        }
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Details {
            group: Text,
            kind: Text,
            causes: Vec<Cause>,
        }
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Cause {
            reason: Text,
        }

        // Despite its name, `kind` mostly holds the plural.
        let qualified = |kind: &str, group: &str| match group {
            "" => Box::from(kind),
            _ => format!("{kind}.{group}").into(),
        };
        Ok(match payload.encoding {
            Encoding::Json => {
                let Json { code, reason, message, details } = payload.json()?;
                let causes = details.causes.into_iter().map(|cause| cause.reason).collect();
                Self {
                    code,
                    reason,
                    message,
                    resource: qualified(&details.kind, &details.group),
                    causes,
                    retry_after: None,
                }
            }
            Encoding::Protobuf => {
                let status: pb::Status = payload.protobuf()?;
                let details = status.details.unwrap_or_default();
                Self {
                    code: status.code.try_into().unwrap_or_default(),
                    reason: status.reason.into(),
                    message: String::from_utf8_lossy(&status.message).into_owned(),
                    resource: qualified(&details.kind, &details.group),
                    causes: details.causes.into_iter().map(|it| it.reason.into()).collect(),
                    retry_after: None,
                }
            }
        })
    }
}

/// The server's own words, which stock copies into conditions and Events.
impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match StatusCode::from_u16(self.code) {
            Ok(code) if self.message.is_empty() => write!(f, "the API server answered {code}"),
            _ => f.write_str(&self.message),
        }
    }
}
