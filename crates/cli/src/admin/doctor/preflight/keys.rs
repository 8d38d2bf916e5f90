//! Whether a worker could read each file that its flags name.
//!
//! A Secret or a ConfigMap is read. A node's file can be looked at only on that node. From anywhere else, the evidence
//! is that stock reads the same file, and as whom. No file's content is ever shown.

use std::{collections::BTreeSet, fs, io::ErrorKind, os::unix::fs::MetadataExt, path::Path};

use k8s_openapi::ByteString;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use serde::Deserialize;
use serde_json::Value;

use super::InstallTarget;
use crate::admin::{
    cluster::{Resource, items},
    doctor::{
        Check, Finding, Severity, StockPod,
        chart::{Chart, Files},
        command_line::pairs,
        mounts::{Mount, Origin},
        nodes::Node,
        some_of,
    },
    output::counted,
};

const KEYS: Check = Check("keys");

const SAME_USER: &str = "set podSecurityContext.runAsUser and runAsGroup to the file's owner";

/// How sure it is that a file is unreadable, why, and the cure.
struct Unreadable(Severity, String, &'static str);

/// `nodes` are those on which a worker may run.
pub(super) async fn findings(target: &InstallTarget<'_>, chart: &Chart, nodes: &[&Node]) -> Vec<Finding> {
    let (Files { paths, mounts, volumes }, reader) = (chart.files(), Reader::of(&chart.security()));
    let (mounts, is_on_a_node) = (Mount::all(&mounts, &volumes), nodes.iter().any(|node| node.is_this_machine()));
    let (mut findings, mut seen) = (Vec::new(), Vec::new());
    for (flag, path) in &paths {
        let Some(mount) = Mount::holding(&mounts, path) else {
            let lack = format!("--{flag} cannot be read: {path} is in no volume");
            findings.push(KEYS.fault(lack, "mount it with worker.extraVolumes and worker.extraVolumeMounts"));
            continue;
        };
        let Some(origin) = mount.origin(path).filter(|origin| !seen.contains(origin)) else { continue };
        let doubt = match &origin {
            Origin::Host(file) if is_on_a_node => on_this_machine(file, &reader, target.stock),
            Origin::Host(file) => beside_stock(file, &reader, target.stock),
            Origin::Secret { name, key } => {
                stored(target, "Secret", name, key, flag).await.or_else(|| by_mode(mount, &reader))
            }
            Origin::ConfigMap { name, key } => stored(target, "ConfigMap", name, key, flag).await,
        };
        findings
            .extend(doubt.map(|Unreadable(verdict, why, cure)| KEYS.finds(verdict, format!("--{flag} {why}"), cure)));
        seen.push(origin);
    }

    let strangers = some_of(nodes.iter().filter(|node| !node.is_control_plane()).map(|node| &node.name));
    if seen.iter().any(|origin| matches!(origin, Origin::Host(_))) && !strangers.is_empty() {
        findings.push(KEYS.warning(
            format!("a worker mounts keys from its node, and may be placed off the control plane, on {strangers}"),
            "turn on runOnControlPlane, or narrow nodeSelector",
        ));
    }
    if findings.is_empty() && !seen.is_empty() {
        findings.push(KEYS.ok(format!("the workers would be able to read their {}", counted(seen.len(), "file"))));
    }
    findings
}

/// Who a worker runs as. It has no capabilities, so a file's mode binds root too.
struct Reader {
    user: u64,
    groups: BTreeSet<u64>,
    /// The kubelet lets that group read a Secret's files, whatever their mode.
    has_fs_group: bool,
}

impl Reader {
    fn of(security: &Value) -> Self {
        let groups = [&security["runAsGroup"], &security["fsGroup"]].into_iter();
        Self {
            user: security["runAsUser"].as_u64().unwrap_or_default(),
            groups: groups.chain(items(&security["supplementalGroups"])).filter_map(Value::as_u64).collect(),
            has_fs_group: !security["fsGroup"].is_null(),
        }
    }

    fn may_read(&self, owner: u64, group: u64, mode: u64) -> bool {
        let bit = match (owner == self.user, self.groups.contains(&group)) {
            (true, _) => 0o400,
            (false, true) => 0o040,
            (false, false) => 0o004,
        };
        mode & bit != 0
    }
}

fn unreadable(why: String, cure: &'static str) -> Option<Unreadable> {
    Some(Unreadable(Severity::Fault, format!("cannot be read: {why}"), cure))
}

fn on_this_machine(file: &Path, reader: &Reader, stock: &[StockPod]) -> Option<Unreadable> {
    let name = file.display();
    match fs::metadata(file) {
        Ok(found) if !found.is_file() => unreadable(format!("{name} is no file on this node"), "correct its path"),
        Ok(found) => {
            let (owner, group, mode, user) = (found.uid(), found.gid(), found.mode() & 0o777, reader.user);
            if reader.may_read(owner.into(), group.into(), mode.into()) {
                return None;
            }
            unreadable(
                format!("{name} is {mode:04o} and owned by {owner}:{group}, and a worker is user {user}"),
                SAME_USER,
            )
        }
        Err(error) if error.kind() == ErrorKind::NotFound => {
            unreadable(format!("this node has no {name}"), "correct its path")
        }
        // Its directory is closed to whoever runs this, which a worker's mount gets around.
        Err(_) => beside_stock(file, reader, stock),
    }
}

fn beside_stock(file: &Path, reader: &Reader, stock: &[StockPod]) -> Option<Unreadable> {
    let name = file.display();
    let flags_for_it = |pod: &StockPod| {
        let (mounts, flags) = (pod.mounts(), pairs(&pod.flags).0.into_iter());
        let origin =
            |path: &str| Mount::holding(&mounts, path).map_or(Some(Origin::Host(path.into())), |it| it.origin(path));
        Vec::from_iter(flags.filter(|(_, path)| origin(path) == Some(Origin::Host(file.into()))).map(|(flag, _)| flag))
    };
    let Some((pod, flags)) = stock.iter().map(|pod| (pod, flags_for_it(pod))).find(|(_, flags)| !flags.is_empty())
    else {
        let verdict = if stock.is_empty() { Severity::Note } else { Severity::Warning };
        let why = format!("is {name} on the nodes, which no pod of stock's is seen to read");
        return Some(Unreadable(verdict, why, "run this as root on such a node, where it looks at the file"));
    };
    let (theirs, ours) = (pod.user(), reader.user);
    let why = format!("stock reads {name} as user {theirs}, and a worker is user {ours}");
    match flags.iter().any(|flag| flag.ends_with("-key-file")) {
        _ if theirs == ours => None,
        true => unreadable(why, SAME_USER),
        // Most installers let anybody read a certificate.
        false => Some(Unreadable(Severity::Warning, format!("may be unreadable: {why}"), SAME_USER)),
    }
}

async fn stored(target: &InstallTarget<'_>, kind: &str, name: &str, key: &str, flag: &str) -> Option<Unreadable> {
    const CURE: &str = "correct that object, or its name and key in the values";
    let (namespace, plural) = (target.namespace, format!("{}s", kind.to_lowercase()));
    let path = format!("{}/{name}", Resource::new("v1", &plural).path(Some(namespace)));
    let object = match target.cluster.get(&path).await {
        Ok(Some(object)) => object,
        Ok(None) => return unreadable(format!("namespace {namespace} has no {kind} {name}"), CURE),
        Err(error) => {
            return Some(Unreadable(
                Severity::Warning,
                format!("is not checked: {error}"),
                "run this with more rights",
            ));
        }
    };
    let decoded = |field: &str| Some(ByteString::deserialize(object[field].get(key)?).ok()?.0);
    let content = match kind {
        "Secret" => decoded("data"),
        _ => object["data"][key].as_str().map(Vec::from).or_else(|| decoded("binaryData")),
    };
    let lack = match content {
        None => return unreadable(format!("{kind} {name} has no key {key}"), CURE),
        Some(pem) if flag.ends_with("-key-file") => {
            PrivateKeyDer::from_pem_slice(&pem).is_err().then_some("private key")
        }
        Some(pem) if flag.ends_with("-file") => CertificateDer::from_pem_slice(&pem).is_err().then_some("certificate"),
        Some(_) => None,
    };
    unreadable(format!("{key} of {kind} {name} holds no PEM {}", lack?), CURE)
}

/// The files of a Secret's volume are root's.
fn by_mode(Mount { volume, .. }: Mount<'_>, reader: &Reader) -> Option<Unreadable> {
    let mode = volume.get("projected").unwrap_or(&volume["secret"])["defaultMode"].as_u64()?;
    if reader.has_fs_group || reader.may_read(0, 0, mode) {
        return None;
    }
    let why = format!("it would be {mode:04o} and root's, and a worker is user {}", reader.user);
    unreadable(why, "set podSecurityContext.fsGroup")
}
