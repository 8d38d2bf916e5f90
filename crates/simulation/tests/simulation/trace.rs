//! The record of a run: every reply and every stored write, and which of the rarer paths were taken.

use std::collections::BTreeSet;

use http::StatusCode;
use shoal_apiserver::Commit;

use crate::{
    failover::Waits,
    objects::subject,
    request::{Request, Verb},
};

/// Something that a set of seeds must bring about, if their passing is to mean anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Landmark {
    ListAtAVersion,
    HandoffOfPodsByNamespace,
    UrlRefused,
    WatchOfOneNamespace,
    WatchThatExcludesNamespaces,
    WarmTakeover,
    Conflict,
    FencedWrite,
    LabelCorrected,
    CrashAfterWrite,
    PoisonIsolated,
    StalledWorkerRelieved,
    StrandedConnectionsLeft,
    SlowListsAwaited,
    TakenOverFromStock,
}

impl Landmark {
    pub const ALL: &[Self] = &[
        Self::ListAtAVersion,
        Self::HandoffOfPodsByNamespace,
        Self::UrlRefused,
        Self::WatchOfOneNamespace,
        Self::WatchThatExcludesNamespaces,
        Self::WarmTakeover,
        Self::Conflict,
        Self::FencedWrite,
        Self::LabelCorrected,
        Self::CrashAfterWrite,
    ];

    fn of(request: &Request, status: StatusCode) -> Option<Self> {
        Some(match (request.verb, &request.namespace) {
            _ if status == StatusCode::URI_TOO_LONG => Self::UrlRefused,
            (Verb::List, Some(_)) if request.resource == "pods" && request.asks_for("NotOlderThan") => {
                Self::HandoffOfPodsByNamespace
            }
            (Verb::List, None) if request.asks_for("NotOlderThan") => Self::ListAtAVersion,
            (Verb::Watch, None) if request.uri.query()?.ends_with("timeoutSeconds=3") => Self::WarmTakeover,
            (Verb::Watch, Some(_)) => Self::WatchOfOneNamespace,
            (Verb::Watch, None) if request.asks_for("metadata.namespace") => Self::WatchThatExcludesNamespaces,
            _ if !request.changes_the_cluster() => return None,
            _ if status == StatusCode::CONFLICT => Self::Conflict,
            _ if status.is_success() && !request.impersonates => Self::LabelCorrected,
            _ => return None,
        })
    }
}

#[derive(Default)]
pub struct Trace {
    pub lines: Vec<String>,
    pub landmarks: BTreeSet<Landmark>,
    /// How many writes of the fleet's were stored before the cluster had settled.
    pub writes_until_settled: usize,
    pub waits: Waits,
    writes: usize,
}

impl Trace {
    pub fn answered(&mut self, request: &Request, status: StatusCode) {
        self.landmarks.extend(Landmark::of(request, status));
        self.note(format!("{request} -> {} after {:?}", status.as_u16(), request.sent.elapsed()));
    }

    pub fn committed(&mut self, commit: &Commit, request: Option<&Request>) {
        self.writes += usize::from(request.is_some());
        let (object, author) = (subject(commit), request.map_or(&*commit.sender.user, |it| &*it.process.host));
        let change = match (&commit.before, &commit.after) {
            (None, _) => "created",
            (_, None) => "removed",
            (Some(before), Some(after)) if before.is_terminating() != after.is_terminating() => "deleted",
            _ => "changed",
        };
        let (revision, resource) = (commit.revision, commit.resource);
        self.note(format!("{revision}: {author} {change} {resource} {}/{}", object.namespace(), object.name()));
        tracing::trace!(object = %***object);
    }

    pub fn settled(&mut self) {
        self.writes_until_settled = self.writes;
    }

    fn note(&mut self, line: String) {
        tracing::debug!("{line}");
        self.lines.push(format!("{} {line}", shoal_seams::now().as_millisecond()));
    }
}
