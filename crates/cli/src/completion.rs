//! Completions for shells, and the names under which kubectl runs this program as its plugin.

use anyhow::Result;
use clap::{Arg, Command};
use clap_complete::Shell;

use crate::admin::emit;

/// `kubectl shoal` runs the program of this name on the `PATH`.
pub const PLUGIN: &str = "kubectl-shoal";

/// kubectl asks the program of this name to complete the words after `kubectl shoal`.
pub const PLUGIN_COMPLETER: &str = "kubectl_complete-shoal";

/// The last line of an answer to kubectl says whether it may offer the names of files.
const FILES: &str = ":0";
const NO_FILES: &str = ":4";

pub fn script(shell: Shell, whole: Command) -> Result<()> {
    // The generators would offer hidden commands too.
    let shown = whole.get_subcommands().filter(|it| !it.is_hide_set()).cloned();
    let mut command = Command::new("shoal").args(whole.get_arguments().cloned()).subcommands(shown);
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "shoal", &mut script);
    emit(&String::from_utf8_lossy(&script)).map(drop)
}

/// The ways to finish the last of `words`, a line each.
pub fn for_kubectl(mut root: Command, words: &[String]) -> String {
    root.build();
    let (begun, before) = words.split_last().map_or(("", words), |(last, before)| (last.as_str(), before));
    let command = before.iter().find_map(|word| root.find_subcommand(word)).unwrap_or(&root);
    let spellings = |arg: &Arg| {
        let short = arg.get_short().map(|short| format!("-{short}"));
        arg.get_long().map(|long| format!("--{long}")).into_iter().chain(short)
    };
    let values = |arg: &Arg| arg.get_possible_values().into_iter().map(|value| value.get_name().to_owned());
    let awaited = command.get_arguments().find(|arg| {
        let takes_next = arg.get_action().takes_values() && !arg.is_require_equals_set();
        takes_next && spellings(arg).any(|spelling| before.last() == Some(&spelling))
    });
    let mut lines: Vec<String> = match awaited {
        Some(arg) => values(arg).collect(),
        None if begun.starts_with('-') => {
            command.get_arguments().filter(|arg| !arg.is_hide_set()).flat_map(spellings).collect()
        }
        None => {
            let subcommands =
                command.get_subcommands().filter(|it| !it.is_hide_set()).map(|it| it.get_name().to_owned());
            subcommands.chain(command.get_positionals().flat_map(values)).collect()
        }
    };
    lines.retain(|line| line.starts_with(begun));
    let wants_file = awaited.and_then(Arg::get_value_names).is_some_and(|names| names.iter().any(|it| it == "FILE"));
    lines.push(if wants_file { FILES } else { NO_FILES }.to_owned());
    lines.join("\n")
}

#[test]
fn kubectl_is_offered_commands_flags_and_values() {
    let offers = |line: &str| {
        let words: Vec<_> = line.split(' ').map(String::from).collect();
        for_kubectl(<crate::Arguments as clap::CommandFactory>::command(), &words).replace('\n', " ")
    };
    assert_eq!(offers("un"), "undrain unlabel :4");
    assert_eq!(offers("-n shoal workers --wa"), "--watch :4");
    assert!(!offers("h").contains("hook"));
    assert_eq!(offers("status -o "), "table wide json yaml :4");
    assert_eq!(offers("status --kubeconfig "), ":0");
}
