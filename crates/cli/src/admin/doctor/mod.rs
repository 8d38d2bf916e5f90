//! `shoal doctor`: what stands in the way of a fleet, installed or not, and the cure for each fault. It changes
//! nothing.
//!
//! A check that cannot be made is a finding like any other, so one missing right hides nothing else.

mod chart;
mod command_line;
mod control_plane;
pub(super) mod coverage;
mod fleet;
mod from_stock;
mod mounts;
mod nodes;
mod objects;
pub(super) mod parity;
mod pods;
mod preflight;
mod rights;
mod stock_pod;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use serde::Serialize;
use shoal_api::ClusterError;
use shoal_daemon::FleetFlags;

pub(super) use self::stock_pod::StockPod;
use self::{chart::Chart, fleet::FleetSnapshot, pods::FleetPod};
use super::{
    Format, Remote, Unmet,
    output::{Show, counted, headed},
    selectors,
};

#[derive(Args)]
pub struct DoctorFlags {
    /// Check that this user could run the fleet [default: the accounts of its pods]
    #[arg(long, value_name = "USER")]
    for_user: Option<String>,
    /// Only print the chart's values for kube-controller-manager's flags: those of its pod, or of the Pod, Deployment,
    /// command line or k3s log in FILE (- for standard input)
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = from_stock::CLUSTER, conflicts_with = "for_user")]
    from_stock: Option<String>,
    /// Check that the chart's pods could start with these values [default, before an install: those of --from-stock]
    #[arg(long, value_name = "FILE", conflicts_with = "from_stock")]
    values: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Severity {
    Ok,
    /// Worth knowing, and perhaps meant.
    Note,
    /// Something works worse than it could, or will break later.
    Warning,
    /// Something does not work, or is unsafe.
    Fault,
}

#[derive(Debug, Serialize)]
struct Finding {
    check: &'static str,
    result: Severity,
    message: String,
    cure: String,
}

/// Names a check, and makes its findings.
#[derive(Clone, Copy)]
struct Check(&'static str);

impl Check {
    fn finds(self, result: Severity, message: impl Into<String>, cure: impl Into<String>) -> Finding {
        Finding { check: self.0, result, message: message.into(), cure: cure.into() }
    }

    fn ok(self, message: impl Into<String>) -> Finding {
        self.finds(Severity::Ok, message, "")
    }

    fn note(self, message: impl Into<String>, cure: impl Into<String>) -> Finding {
        self.finds(Severity::Note, message, cure)
    }

    fn warning(self, message: impl Into<String>, cure: impl Into<String>) -> Finding {
        self.finds(Severity::Warning, message, cure)
    }

    fn fault(self, message: impl Into<String>, cure: impl Into<String>) -> Finding {
        self.finds(Severity::Fault, message, cure)
    }

    fn not_made(self, error: &ClusterError) -> Finding {
        match error {
            ClusterError::Refused(_, said) => self.warning(format!("not checked: {said}"), "run this with more rights"),
            other => self.warning(format!("not checked: {other}"), "run this again"),
        }
    }
}

#[derive(Serialize)]
struct Report {
    healthy: bool,
    installed: bool,
    findings: Vec<Finding>,
}

pub async fn doctor(
    flags: &FleetFlags,
    DoctorFlags { for_user, from_stock, values, format }: DoctorFlags,
) -> Result<()> {
    if let Some(source) = from_stock {
        return from_stock::run(flags, &source, format).await;
    }
    let chart = values.as_deref().map(Chart::read).transpose()?;
    let (installed, findings) = match control_plane::reach(flags).await {
        Ok((mut remote, version)) => {
            let (installed, findings) = examine(&mut remote, for_user.as_deref(), chart.as_ref()).await;
            (installed, [version].into_iter().chain(findings).collect())
        }
        Err(fault) => (false, vec![fault]),
    };
    let faults = findings.iter().filter(|finding| finding.result == Severity::Fault).count();
    format.print(&Report { healthy: faults == 0, installed, findings })?;
    ensure!(faults == 0, Unmet(format!("found {}", counted(faults, "fault"))));
    Ok(())
}

/// Returns whether a fleet is installed, and the findings.
async fn examine(remote: &mut Remote, user: Option<&str>, chart: Option<&Chart>) -> (bool, Vec<Finding>) {
    // This is a management cluster, whose own stock and Lease say nothing of the fleet's.
    if chart.is_some_and(Chart::is_hosted) {
        return (false, preflight::findings(remote, chart).await);
    }
    let (cluster, directory) = (remote.cluster(), remote.directory.clone());
    let (sighting, pods) = tokio::join!(FleetSnapshot::take(remote), pods::list(&cluster, &directory));
    let known_pods: &[FleetPod] = pods.as_deref().unwrap_or_default();
    let installed = sighting.is_installed() || !known_pods.is_empty();
    // A user is named for a fleet on the hosts, which has no use for the chart.
    let awaits_chart = chart.is_some() || !(installed || user.is_some());

    let (absence, own_rights, fleets_rights, managers, selectors, objects, preflight) = tokio::join!(
        async { if installed { None } else { Some(fleet::absence(remote).await) } },
        rights::of_the_user(remote, installed),
        rights::of_the_fleet(remote, &sighting, known_pods, user),
        control_plane::managers(remote, &sighting, installed),
        check_selectors(remote),
        async { if installed { objects::findings(&directory).await } else { Vec::new() } },
        async { if awaits_chart { preflight::findings(remote, chart).await } else { Vec::new() } },
    );
    let presence = absence.unwrap_or_else(|| sighting.findings(&directory));
    let findings = [
        own_rights,
        fleets_rights,
        presence,
        objects,
        pods::findings(&pods, &directory),
        managers,
        preflight,
        selectors,
    ];
    (installed, findings.into_iter().flatten().collect())
}

async fn check_selectors(remote: &Remote) -> Vec<Finding> {
    const SELECTORS: Check = Check("selectors");
    let label = remote.directory.fleet().slot_label();
    match selectors::dependents(&remote.cluster(), &label, None).await {
        Ok(found) if found.is_empty() => vec![SELECTORS.ok(format!("no selector names {label}"))],
        Ok(found) => {
            let risk = |it| format!("{it} selects by {label}, which changes with a split and is gone under stock");
            found.iter().map(|it| SELECTORS.warning(risk(it), it.cure(&label))).collect()
        }
        Err(error) => vec![SELECTORS.not_made(&error)],
    }
}

/// The first few of `names`, and how many more there are.
fn some_of(names: impl IntoIterator<Item = impl ToString>) -> String {
    const MOST: usize = 5;
    let names: Vec<_> = names.into_iter().map(|name| name.to_string()).collect();
    match names.split_at_checked(MOST) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

impl Show for Report {
    fn show(&self, _wide: bool) -> String {
        let lines = self.findings.iter().flat_map(|Finding { check, result, message, cure }| {
            let result = if *result == Severity::Ok { "OK".to_owned() } else { format!("{result:?}") };
            let cure = (!cure.is_empty()).then(|| vec![" ".into(), " ".into(), format!("-> {cure}")]);
            [vec![(*check).to_owned(), result, message.clone()]].into_iter().chain(cure)
        });
        headed(&["CHECK", "RESULT", "FINDING"], lines)
    }
}
