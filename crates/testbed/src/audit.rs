//! The API server's own record of who asked for what.
//!
//! A request is logged just after its reply, so a reader that has only now seen a write may not find it here yet.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Seek, SeekFrom};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;

use crate::Identity;
use crate::cluster::path_flag;
use crate::sandbox::Sandbox;

const EPOCH_KEY: &str = "shoal.dev/epoch";
const WRITE_VERBS: [&str; 5] = ["create", "update", "patch", "delete", "deletecollection"];
/// More than any run writes, so that the log is never rotated under its reader.
const ROTATE_AT_MEGABYTES: u32 = 1_000_000;

/// Which requests the API server logs. Its own and the simulated nodes' are always left out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Audit {
    /// None.
    #[default]
    Off,
    /// Those that create, change or delete.
    Writes,
    /// Reads too. A watch is logged when it opens.
    Everything,
}

/// One request, and how it was answered.
#[derive(Clone, Debug, Default)]
pub struct AuditEvent {
    /// When it arrived.
    pub received: Timestamp,
    /// When it was answered.
    pub answered: Timestamp,
    /// Such as `create`, `patch` or `watch`.
    pub verb: String,
    /// The path and query.
    pub uri: String,
    /// Who sent it.
    pub user: String,
    /// On whose behalf, if another's.
    pub impersonated_user: Option<String>,
    /// The epoch that it carried, if a worker of the default fleet sent it for a controller.
    pub epoch: Option<u64>,
    /// The plural, with any subresource: `pods` or `deployments/status`. Empty for a path such as `/readyz`.
    pub resource: String,
    /// Empty for a request that is not within a namespace.
    pub namespace: String,
    /// Empty for a collection, and for a create that leaves the name to the server.
    pub name: String,
    /// The HTTP status of the reply.
    pub code: u16,
    /// Why it was refused, if it was.
    pub message: String,
}

impl AuditEvent {
    /// Whether it asked for a change, even in vain.
    pub fn is_write(&self) -> bool {
        WRITE_VERBS.contains(&self.verb.as_str())
    }

    /// Whether it was a dry run, or the sender's question about itself. Both use a write's verb, and store nothing.
    pub fn is_question(&self) -> bool {
        self.resource.starts_with("selfsubject") || self.uri.contains("dryRun=")
    }

    /// Whether stock or a member of a fleet sent it.
    pub fn is_from_manager(&self) -> bool {
        Identity::is_manager(&self.user)
    }

    /// Whether it succeeded.
    pub fn succeeded(&self) -> bool {
        (200..300).contains(&self.code)
    }

    /// Whether it was refused for resting on an old version, or for a name that was taken.
    pub fn is_conflict(&self) -> bool {
        self.code == 409
    }
}

/// A place in the audit log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AuditMark(usize);

/// Reads a cluster's audit log as it grows.
pub struct AuditLog {
    policy_file: PathBuf,
    log_file: PathBuf,
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    bytes: u64,
    events: Vec<AuditEvent>,
}

impl AuditLog {
    pub(crate) fn prepare(sandbox: &Sandbox, audit: Audit) -> Result<Option<Self>> {
        let verbs: &[&str] = match audit {
            Audit::Off => return Ok(None),
            Audit::Writes => &WRITE_VERBS,
            Audit::Everything => &[],
        };
        let policy = json!({
            "apiVersion": "audit.k8s.io/v1",
            "kind": "Policy",
            "omitStages": ["RequestReceived"],
            "rules": [
                {"level": "None", "users": ["system:apiserver", crate::nodes::USER]},
                {"level": "Metadata", "verbs": verbs},
            ],
        });
        let policy_file = sandbox.write("audit-policy.json", &policy.to_string())?;
        let log_file = sandbox.log_file("audit");
        File::create(&log_file)?;
        Ok(Some(Self { policy_file, log_file, seen: Mutex::default() }))
    }

    pub(crate) fn flags(&self) -> [String; 3] {
        [
            path_flag("audit-policy-file", &self.policy_file),
            path_flag("audit-log-path", &self.log_file),
            format!("--audit-log-maxsize={ROTATE_AT_MEGABYTES}"),
        ]
    }

    /// The present end of the log.
    pub fn mark(&self) -> Result<AuditMark> {
        let mut seen = self.seen.lock();
        self.catch_up(&mut seen)?;
        Ok(AuditMark(seen.events.len()))
    }

    /// The events that `wanted` accepts, oldest first.
    pub fn events(&self, wanted: impl Fn(&AuditEvent) -> bool) -> Result<Vec<AuditEvent>> {
        self.events_since(AuditMark::default(), wanted)
    }

    /// Fails if one of `users` wrote in a namespace after another had taken that over from it, since `mark`.
    pub fn check_turns(&self, mark: AuditMark, users: impl Fn(&str) -> bool) -> Result<()> {
        let mut writes = self.events_since(mark, |it| {
            it.is_write() && it.succeeded() && it.impersonated_user.is_some() && users(&it.user)
        })?;
        writes.sort_by_key(|write| write.received);
        let mut writers = HashMap::<_, Vec<_>>::new();
        for AuditEvent { namespace, user, uri, .. } in &writes {
            let turns = writers.entry(namespace).or_default();
            if turns.last() != Some(&user) {
                ensure!(!turns.contains(&user), "{user} wrote {uri} when the turns had been {turns:?}");
                turns.push(user);
            }
        }
        Ok(())
    }

    /// The events after `mark` that `wanted` accepts, oldest first.
    pub fn events_since(&self, mark: AuditMark, wanted: impl Fn(&AuditEvent) -> bool) -> Result<Vec<AuditEvent>> {
        let mut seen = self.seen.lock();
        self.catch_up(&mut seen)?;
        Ok(seen.events.iter().skip(mark.0).filter(|event| wanted(event)).cloned().collect())
    }

    fn catch_up(&self, seen: &mut Seen) -> Result<()> {
        let mut reader = BufReader::new(File::open(&self.log_file).context("cannot open the audit log")?);
        reader.seek(SeekFrom::Start(seen.bytes))?;
        let mut line = Vec::new();
        // A line with no end is still being written.
        while reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
            seen.bytes += line.len() as u64;
            let record: Record = serde_json::from_slice(&line).context("cannot decode a line of the audit log")?;
            seen.events.extend(record.into_event());
            line.clear();
        }
        Ok(())
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    stage: String,
    request_received_timestamp: Timestamp,
    stage_timestamp: Timestamp,
    verb: String,
    #[serde(rename = "requestURI")]
    request_uri: String,
    user: User,
    impersonated_user: Option<User>,
    #[serde(default)]
    object_ref: ObjectRef,
    #[serde(default)]
    response_status: ResponseStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct User {
    username: String,
    extra: HashMap<String, Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ObjectRef {
    resource: String,
    subresource: Option<String>,
    namespace: String,
    name: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ResponseStatus {
    code: u16,
    message: String,
}

impl Record {
    /// A watch is recorded twice: when it opens, which is kept, and when it closes.
    fn into_event(self) -> Option<AuditEvent> {
        let ObjectRef { resource, subresource, namespace, name } = self.object_ref;
        ((self.stage == "ResponseStarted") == (self.verb == "watch")).then(|| AuditEvent {
            received: self.request_received_timestamp,
            answered: self.stage_timestamp,
            epoch: self.impersonated_user.as_ref().and_then(|user| user.extra.get(EPOCH_KEY)?.first()?.parse().ok()),
            verb: self.verb,
            uri: self.request_uri,
            user: self.user.username,
            impersonated_user: self.impersonated_user.map(|user| user.username),
            resource: match subresource {
                Some(subresource) => format!("{resource}/{subresource}"),
                None => resource,
            },
            namespace,
            name,
            code: self.response_status.code,
            message: self.response_status.message,
        })
    }
}
