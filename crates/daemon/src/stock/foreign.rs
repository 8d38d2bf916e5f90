//! Stock's flags that set nothing in shoal, and what becomes of each.

use clap::{Arg, ArgAction, ArgMatches};

use self::{Treatment::*, Values::*};

/// What to do about a value that does not describe shoal.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Treatment {
    /// The cluster ends up the same.
    Warn,
    /// It asks for behaviour that shoal lacks.
    Refuse,
}

/// The values that say what shoal does anyway, and so need no remark.
enum Values {
    Switch(bool),
    Text(&'static [&'static str]),
}

const NONE: Values = Text(&[]);
const EMPTY: Values = Text(&[""]);

pub(super) struct Flag {
    pub name: &'static str,
    fitting: Values,
    pub otherwise: Treatment,
    reason: &'static str,
}

const fn flag(name: &'static str, fitting: Values, otherwise: Treatment, reason: &'static str) -> Flag {
    Flag { name, fitting, otherwise, reason }
}

const NO_CLOUD: &str = "shoal has no built-in cloud provider, and calls the one at --cloud-provider-endpoint";
const NO_MIGRATION: &str = "shoal has no leader migration";
const NO_PROFILER: &str = "shoal has no Go profiler";
const NO_TEMPLATE: &str = "shoal recycles volumes only with the default pod";
const NO_RESYNC: &str = "shoal reconciles on changes, and needs no resync";
const ALL_METRICS: &str = "shoal always serves all of its own metrics";
const HTTP_1: &str = "the secure port speaks only HTTP/1.1";
const PLAIN_LOGS: &str = "logs go to standard error, unbuffered";

#[rustfmt::skip]
pub(super) const FOREIGN: &[Flag] = &[
    flag("cloud-provider", Text(&["", "external"]), Refuse, NO_CLOUD),
    flag("external-cloud-volume-plugin", EMPTY, Refuse, NO_CLOUD),
    flag("cidr-allocator-type", Text(&["RangeAllocator"]), Refuse, "shoal has only the RangeAllocator"),
    flag("cloud-config", EMPTY, Warn, NO_CLOUD),

    flag("leader-elect-resource-lock", Text(&["leases"]), Refuse, "the only lock is leases"),
    flag("enable-leader-migration", Switch(false), Refuse, NO_MIGRATION),
    flag("leader-migration-config", EMPTY, Warn, NO_MIGRATION),
    flag("min-compatibility-version", EMPTY, Warn, "no controller depends on it"),
    flag("controller-shutdown-timeout", NONE, Warn, "a worker waits for its handoff, which the Lease's timers bound"),
    flag("use-service-account-credentials", Switch(true), Warn, "each controller always writes as its own account"),
    flag("kube-api-content-type", Text(&["application/json"]), Warn, "shoal sends every request as JSON"),
    flag("controller-start-interval", Text(&["0", "0s"]), Warn, "controllers start together, as shards arrive"),
    flag("min-resync-period", NONE, Warn, NO_RESYNC),
    flag("namespace-sync-period", NONE, Warn, NO_RESYNC),

    flag("flex-volume-plugin-dir", EMPTY, Warn, "shoal runs no FlexVolume driver"),
    flag("pv-recycler-pod-template-filepath-hostpath", EMPTY, Refuse, NO_TEMPLATE),
    flag("pv-recycler-pod-template-filepath-nfs", EMPTY, Refuse, NO_TEMPLATE),

    flag("tls-sni-cert-key", NONE, Refuse, "the secure port has one certificate, from --tls-cert-file"),
    flag("disable-http2-serving", Switch(true), Warn, HTTP_1),
    flag("http2-max-streams-per-connection", NONE, Warn, HTTP_1),
    flag("permit-address-sharing", Switch(true), Warn, "SO_REUSEADDR is always set"),
    flag("profiling", Switch(false), Warn, NO_PROFILER),
    flag("contention-profiling", Switch(false), Warn, NO_PROFILER),
    flag("allow-metric-labels", EMPTY, Warn, ALL_METRICS),
    flag("allow-metric-labels-manifest", EMPTY, Warn, ALL_METRICS),
    flag("disabled-metrics", EMPTY, Warn, ALL_METRICS),
    flag("show-hidden-metrics-for-version", EMPTY, Warn, ALL_METRICS),

    flag("log-flush-frequency", NONE, Warn, PLAIN_LOGS),
    flag("log-json-info-buffer-size", Text(&["0"]), Warn, PLAIN_LOGS),
    flag("log-text-info-buffer-size", Text(&["0"]), Warn, PLAIN_LOGS),
    flag("log-json-split-stream", Switch(false), Warn, PLAIN_LOGS),
    flag("log-text-split-stream", Switch(false), Warn, PLAIN_LOGS),
    flag("vmodule", EMPTY, Warn, "it names Go files; SHOAL_LOG filters by module"),
];

impl Flag {
    pub(super) fn arg(&self) -> Arg {
        let action = match self.fitting {
            Switch(_) => ArgAction::SetTrue,
            Text(_) => ArgAction::Set,
        };
        Arg::new(self.name).long(self.name).action(action).hide(true)
    }

    /// The warning that its value calls for, if any, or why it is refused.
    pub(super) fn judge(&self, matches: &ArgMatches) -> Result<Option<String>, String> {
        let Self { name, reason, .. } = self;
        let misfit = match self.fitting {
            Switch(fitting) => matches.get_one::<bool>(name).filter(|on| **on != fitting).map(bool::to_string),
            Text(fitting) => matches.get_one::<String>(name).filter(|text| !fitting.contains(&text.as_str())).cloned(),
        };
        match (misfit, self.otherwise) {
            (None, _) => Ok(None),
            (Some(_), Warn) => Ok(Some(super::no_effect(name, reason))),
            (Some(value), Refuse) => Err(format!("--{name}={} is refused: {reason}", value.escape_debug())),
        }
    }
}
