//! The file that lists the machines. One that is not in it is gone, so a file in any doubt is refused whole.

use std::{
    collections::BTreeMap,
    io::Read,
    net::IpAddr,
    path::Path,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;

/// Room for a hundred thousand machines.
const LARGEST_FILE: u64 = 16 << 20;

/// A file that changed more lately than this may be half written.
const SETTLING: Duration = Duration::from_secs(2);

pub struct Inventory {
    machines: BTreeMap<String, Machine>,
    modified: SystemTime,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    machines: Vec<Machine>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Machine {
    /// That of its Node.
    name: String,
    /// Where the gateway reaches it: one address for each IP family.
    pub addresses: Vec<IpAddr>,
    #[serde(default)]
    pub state: State,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    #[default]
    Running,
    ShutDown,
}

impl Inventory {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            let (file, mut text) = (std::fs::File::open(path)?, String::new());
            ensure!(
                (&file).take(LARGEST_FILE + 1).read_to_string(&mut text)? as u64 <= LARGEST_FILE,
                "it is over 16 MiB"
            );
            Ok(Self { machines: parse(&text)?, modified: file.metadata()?.modified()? })
        };
        read().with_context(|| format!("cannot use the inventory {}", path.display()))
    }

    pub fn machine(&self, name: &str) -> Option<&Machine> {
        self.machines.get(name)
    }

    /// Whether a machine's absence can be believed.
    pub fn has_settled(&self) -> bool {
        // A time far ahead comes from another clock, and not from a write under way.
        self.modified.elapsed().unwrap_or_else(|ahead| ahead.duration()) >= SETTLING
    }
}

fn parse(text: &str) -> Result<BTreeMap<String, Machine>> {
    let file: File = serde_saphyr::from_str(text).map_err(|error| anyhow!("{}", error.without_snippet()))?;
    ensure!(!file.machines.is_empty(), "it lists no machine");
    let mut machines = BTreeMap::new();
    for machine in file.machines {
        // A slip in a name would have the real Node deleted as soon as it is not ready.
        let (name, is_plain) = (machine.name.clone(), |c: char| matches!(c, 'a'..='z' | '0'..='9' | '-' | '.'));
        ensure!(!name.is_empty() && name.chars().all(is_plain), "no Node can be called {name:?}");
        ensure!(!machine.addresses.is_empty(), "{name} has no address");
        ensure!(machines.insert(name.clone(), machine).is_none(), "it lists {name} twice");
    }
    Ok(machines)
}

#[test]
fn a_file_that_could_be_misread_is_refused() {
    let one = "  - {name: a, addresses: [192.0.2.1], state: shut-down}\n";
    assert_eq!(parse(&format!("\u{feff}machines:\r\n{one}")).unwrap()["a"].state, State::ShutDown);
    for text in
        ["", "machines:", "machines: []", "hosts: []", "machines:\n  - name: a\n", &format!("machines:\n{one}{one}")]
    {
        assert!(parse(text).is_err(), "{text:?}");
    }
    assert!(parse(&format!("machines:\n{}", one.replace("a,", "A,"))).is_err());
    assert!(parse(&format!("machines:\n{one}---\nmachines:\n{one}")).is_err());
}
