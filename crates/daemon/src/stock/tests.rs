//! Holds the command line to stock's own help, and the docs to the command line.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::LazyLock,
};

use clap::{Arg, Command, CommandFactory, error::ErrorKind};
use shoal_controllers::{
    CONTROLLERS, ControllerDescriptor,
    settings::{Features, Gate, Stage, go},
};
use shoal_sharding::KubeVersion;
use shoal_testbed::Assets;

use super::foreign::{FOREIGN, Treatment};
use crate::command::Arguments;

const COMMANDS: [&str; 2] = ["standalone", "worker"];

/// The flags that stock 1.34 lacks, each with the minor version that brought it.
const LATER_FLAGS: [(&str, u16); 6] = [
    ("concurrent-device-taint-eviction-syncs", 35),
    ("controller-shutdown-timeout", 35),
    ("min-compatibility-version", 35),
    ("concurrent-resourceclaim-syncs", 36),
    ("tls-curve-preferences", 36),
    ("concurrent-disruption-syncs", 37),
];

/// What OpenShift's build of stock adds to its help.
const DOWNSTREAM: [&str; 4] = [
    "unsupported-kube-api-over-localhost",
    "MinimumKubeletVersion",
    "RouteExternalCertificate",
    "StoragePerformantSecurityPolicy",
];

static ASSETS: LazyLock<Assets> =
    LazyLock::new(|| tokio::runtime::Runtime::new().unwrap().block_on(Assets::find()).unwrap());

static VERSION: LazyLock<KubeVersion> = LazyLock::new(|| KubeVersion::v1(ASSETS.minor().unwrap()));

fn run_stock(flags: &[&str]) -> std::process::Output {
    let program = ASSETS.program("kube-controller-manager").unwrap();
    std::process::Command::new(program).env_clear().arg("--secure-port=0").args(flags).output().unwrap()
}

static HELP: LazyLock<String> = LazyLock::new(|| {
    let help = String::from_utf8(run_stock(&["--help"]).stdout).unwrap();
    help.split_inclusive('\n').filter(|line| !DOWNSTREAM.iter().any(|name| line.contains(name))).collect()
});

struct StockFlag {
    name: &'static str,
    /// Go's name for its type. A switch has none.
    kind: &'static str,
    default: Option<&'static str>,
}

impl StockFlag {
    /// Its default, or else a value of its type that asks for nothing.
    fn harmless_value(&self) -> &'static str {
        self.default.filter(|default| !default.is_empty()).unwrap_or(match (self.name, self.kind) {
            ("tls-min-version", _) => "VersionTLS12",
            (_, "") => "false",
            (_, "int" | "int32" | "Level" | "quantity" | "duration") => "0",
            _ => "",
        })
    }
}

/// All but `--help` and `--version`, which end the program.
fn stock_flags() -> Vec<StockFlag> {
    let parse = |line: &'static str| {
        let line = line.trim();
        let (usage, text) = line.trim_start_matches("-v, ").strip_prefix("--")?.split_once("  ")?;
        let (name, kind) = usage.split_once(' ').unwrap_or((usage, ""));
        let default = text.rsplit_once("(default ").and_then(|(_, default)| default.strip_suffix(')'));
        Some(StockFlag { name, kind, default: default.map(|default| default.trim_matches(['"', '[', ']'])) })
    };
    let flags: Vec<_> = HELP.lines().filter_map(parse).filter(|flag| flag.name != "version").collect();
    assert!(flags.len() > 130, "stock's help was misread: it has {} flags", flags.len());
    flags
}

fn command(name: &str) -> Command {
    let mut root = Arguments::command();
    root.build();
    root.find_subcommand(name).unwrap().clone()
}

fn declared<'a>(command: &'a Command, name: &str) -> &'a Arg {
    command.get_arguments().find(|arg| arg.get_long() == Some(name)).unwrap_or_else(|| panic!("no --{name}"))
}

/// The warnings for a command line.
fn parse(command: &str, flags: &[&str]) -> Result<Vec<String>, clap::Error> {
    Arguments::read(["shoal", command].iter().chain(flags).map(Into::into)).map(|(_, warnings)| warnings)
}

#[test]
fn every_flag_of_stock_is_taken_in_each_of_gos_spellings() {
    // No value of this one asks for nothing.
    let flags: Vec<_> = stock_flags().into_iter().filter(|flag| flag.name != "tls-sni-cert-key").collect();
    let spellings: [fn(&StockFlag) -> Vec<String>; 3] = [
        |flag| vec![format!("--{}={}", flag.name, flag.harmless_value())],
        |flag| vec![format!("--{}={}", flag.name.replace('-', "_"), flag.harmless_value())],
        |flag| match (flag.kind, flag.harmless_value()) {
            ("", "true") => vec![format!("--{}", flag.name)],
            ("", _) => vec![format!("--{}=F", flag.name)],
            (_, value) => vec![format!("--{}", flag.name), value.into()],
        },
    ];
    for name in COMMANDS {
        let words: Vec<Vec<String>> = spellings.iter().map(|spell| flags.iter().flat_map(spell).collect()).collect();
        let warnings = |words: &[String]| {
            parse(name, &words.iter().map(String::as_str).collect::<Vec<_>>()).unwrap_or_else(|error| panic!("{error}"))
        };
        let once = warnings(&words[0]);
        assert!(words.iter().all(|words| warnings(words) == once));
        assert_eq!(warnings(&words.concat()), once, "a flag that is repeated is warned of once");
    }
}

#[test]
fn switches_and_defaults_are_stocks() {
    let command = command("standalone");
    for flag in stock_flags() {
        let (name, ours) = (flag.name, declared(&command, flag.name));
        assert_eq!(ours.is_require_equals_set(), flag.kind.is_empty(), "--{name}");
        // The help of --controllers has its default on a later line.
        let has_own_default =
            ["kube-api-qps", "secure-port", "controllers"].contains(&name) || name.ends_with("-syncs");
        if has_own_default || ours.is_hide_set() {
            continue;
        }
        let default = ours.get_default_values().iter().map(|it| it.to_str().unwrap()).collect::<Vec<_>>().join(",");
        match flag.kind {
            "duration" => assert_eq!(go::duration(&default), go::duration(flag.harmless_value()), "--{name}"),
            _ if default.is_empty() => assert_eq!(flag.default.unwrap_or_default(), "", "--{name}"),
            _ => assert_eq!(default, flag.harmless_value(), "--{name}"),
        }
    }
    assert!(HELP.contains(&format!("(default {})", crate::secure::STOCK_PORT)));
}

#[test]
fn short_flags_help_and_version_take_gos_spellings() {
    for flags in [&["-v=2"][..], &["-v", "2"], &["-v2"], &["--v=2"], &["--version=false", "--help=0"]] {
        assert!(parse("worker", flags).unwrap().is_empty());
    }
    for flag in ["--version", "--version=true", "--version=raw"] {
        assert_eq!(parse("standalone", &[flag]).unwrap_err().kind(), ErrorKind::DisplayVersion);
    }
    for flag in ["-h", "--help=true"] {
        assert_eq!(parse("standalone", &[flag]).unwrap_err().kind(), ErrorKind::DisplayHelp);
    }
}

#[test]
fn a_flag_that_sets_nothing_is_warned_of_or_refused_by_name() {
    let command = command("standalone");
    for flag in FOREIGN {
        let values: &[_] =
            if declared(&command, flag.name).is_require_equals_set() { &["true", "false"] } else { &["x"] };
        let outcomes = values.iter().map(|value| parse("standalone", &[&format!("--{}={value}", flag.name)]));
        let remarks: Vec<_> = outcomes
            .flat_map(|outcome| match outcome {
                Ok(warnings) => warnings.into_iter().map(|warning| (Treatment::Warn, warning)).collect(),
                Err(error) => vec![(Treatment::Refuse, error.to_string())],
            })
            .collect();
        let [(treatment, text)] = &remarks[..] else { panic!("--{}: {remarks:?}", flag.name) };
        assert!(*treatment == flag.otherwise && text.contains(&format!("--{}", flag.name)), "{text}");
    }
}

#[test]
fn a_flag_that_another_leaves_idle_is_warned_of() {
    let warnings = |command: &str, flags: &[&str]| parse(command, flags).unwrap().join("\n");
    assert_eq!(warnings("worker", &["--cert-dir=a"]), "--cert-dir has no effect: --secure-port is 0");
    assert_eq!(warnings("worker", &["--cert-dir=a", "--secure-port=1"]), "");
    assert_eq!(warnings("standalone", &["--cert-dir=a"]), "");
    assert!(warnings("worker", &["--kube-api-burst=5"]).starts_with("--kube-api-burst has no effect"));
}

#[test]
fn a_gate_is_honoured_warned_of_or_refused() {
    for gate in Gate::ALL {
        let Some(only) = gate.only() else { continue };
        let set = |on: bool| parse("worker", &[&format!("--feature-gates={}={on}", gate.name())]);
        assert!(set(only).unwrap().is_empty());
        assert!(set(!only).unwrap_err().to_string().contains(gate.name()));
    }
    let warnings = parse("worker", &["--feature-gates=KubeletPSI=true,EnvFiles=true"]).unwrap();
    assert!(warnings.len() == 1 && warnings[0].contains("KubeletPSI, EnvFiles"), "{warnings:?}");
}

#[test]
fn gates_have_stocks_names_stages_and_defaults() {
    let listed = HELP.lines().filter_map(|line| line.trim().strip_prefix("kube:")?.split_once("=true|false "));
    let listed: BTreeMap<_, _> = listed.collect();
    assert!(listed.len() > 100, "stock's help was misread: it has {} gates", listed.len());
    for gate in Gate::ALL {
        // The help leaves out those that are stable.
        let expected = match gate.stage(*VERSION) {
            Some(Stage::Alpha) => Some("(ALPHA - default=false)".to_owned()),
            Some(Stage::Beta(on)) => Some(format!("(BETA - default={on})")),
            Some(Stage::Stable | Stage::Locked) | None => None,
        };
        assert_eq!(listed.get(gate.name()).copied(), expected.as_deref(), "{gate:?}");
    }
    for (name, stage) in listed.into_iter().filter(|(name, _)| !["AllAlpha", "AllBeta"].contains(name)) {
        let flag = format!("--feature-gates={name}={}", stage.ends_with("true)"));
        parse("worker", &[&flag]).unwrap_or_else(|error| panic!("{error}"));
    }
}

#[test]
fn a_gate_is_locked_where_stock_s_is() {
    // One at a time, as stock stops at the first that it does not know.
    for gate in Gate::ALL.iter().filter(|gate| gate.stage(*VERSION).is_some()) {
        let off = format!("--feature-gates={}=false", gate.name());
        let complaint = String::from_utf8(run_stock(&[&off, "--kubeconfig=/no/such/file"]).stderr).unwrap();
        // A gate that has been removed is on for good.
        let is_locked = ["feature is locked", "unrecognized feature gate"].iter().any(|it| complaint.contains(it));
        assert_eq!(is_locked, gate.stage(*VERSION) == Some(Stage::Locked), "{gate:?}: {complaint}");
    }
}

#[test]
fn controllers_have_stocks_names() {
    let listed = |heading: &str| -> BTreeSet<_> {
        let line = HELP.lines().find_map(|line| line.trim().strip_prefix(heading)).unwrap();
        line.split([',', ' ']).filter_map(|name| name.strip_suffix("-controller")).collect()
    };
    let mut theirs = listed("All controllers:");
    let features = Features::of(*VERSION);
    for ControllerDescriptor { name, by_default, gates, .. } in CONTROLLERS {
        let runs = *by_default && gates.iter().all(|gate| features.has(*gate));
        assert!(theirs.remove(name) || !runs, "stock has no {name}");
    }
    assert!(theirs.is_empty(), "shoal has none of {theirs:?}");
    let off = CONTROLLERS.iter().filter(|descriptor| !descriptor.by_default).map(|it| it.name).collect();
    assert!(listed("Disabled-by-default controllers:").is_subset(&off));

    // Stock names each controller that it does not know, and exits before it reads any kubeconfig.
    let aliases: Vec<_> = CONTROLLERS.iter().filter_map(|it| it.alias).collect();
    let complaint =
        run_stock(&[&format!("--controllers=nonesuch,{}", aliases.join(",")), "--kubeconfig=/no/such/file"]);
    let complaint = String::from_utf8_lossy(&complaint.stderr);
    assert_eq!(complaint.matches("is not in the list of known controllers").count(), 1, "{complaint}");
}

/// What the first cells of the tables in `docs/flags.md` name, each with its section's heading.
fn documented() -> BTreeMap<&'static str, &'static str> {
    let mut documented = BTreeMap::new();
    for section in include_str!("../../../../docs/flags.md").split("\n## ").skip(1) {
        let heading = section.lines().next().unwrap();
        let cells = section.lines().filter_map(|line| line.strip_prefix('|')?.split('|').next());
        for name in cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)) {
            assert!(documented.insert(name.trim_start_matches('-'), heading).is_none(), "{name} is listed twice");
        }
    }
    documented
}

#[test]
fn the_docs_give_each_flag_and_gate_its_treatment() {
    let (mut documented, command) = (documented(), command("worker"));
    let later = LATER_FLAGS.iter().filter(|(_, minor)| KubeVersion::v1(*minor) > *VERSION).map(|(name, _)| *name);
    for name in stock_flags().iter().map(|flag| flag.name).chain(later) {
        declared(&command, name);
        let expected = match FOREIGN.iter().find(|flag| flag.name == name).map(|flag| flag.otherwise) {
            None => "Honoured",
            Some(Treatment::Warn) => "Accepted with a warning",
            Some(Treatment::Refuse) => "Refused",
        };
        assert!(documented.remove(name).is_some_and(|heading| heading.starts_with(expected)), "--{name}: {expected}");
    }
    for gate in Gate::ALL {
        let is_fixed = gate.only().is_some() || gate.stage(KubeVersion::OLDEST) == Some(Stage::Locked);
        let expected = if is_fixed { "Refused" } else { "Feature gates" };
        assert_eq!(documented.remove(gate.name()), Some(expected), "{gate:?}");
    }
    assert!(documented.is_empty(), "stock has none of {documented:?}");
}

#[test]
fn the_docs_give_each_gate_s_default_in_each_version() {
    let rows = include_str!("../../../../docs/flags.md").split("\n## Feature gates").nth(1).unwrap().lines();
    for gate in Gate::ALL {
        let Some(row) = rows.clone().find(|row| row.starts_with('|') && row.contains(&format!("`{}`", gate.name())))
        else {
            continue;
        };
        let cell = |version| match gate.stage(version) {
            None => "–",
            Some(Stage::Locked) => "locked",
            Some(stage) => {
                if stage.is_on() {
                    "on"
                } else {
                    "off"
                }
            }
        };
        assert!(
            row.ends_with(&format!("| {} |", Vec::from_iter(KubeVersion::supported().map(cell)).join(" | "))),
            "{row}"
        );
    }
}
