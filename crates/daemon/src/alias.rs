//! shoal under the name `kube-controller-manager`, for installers that let you change only the image.
//!
//! It is then `shoal standalone`, and must make do with the flags and the pod that were written for stock.

use std::{
    ffi::{OsStr, OsString},
    io,
    net::{Ipv6Addr, UdpSocket},
    path::Path,
};

use clap::Command;
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

/// The name of stock's program.
pub const NAME: &str = "kube-controller-manager";

const SUBCOMMAND: &str = "standalone";

/// Whether the path `program` ends in `name`.
pub fn is_called(program: &OsStr, name: &str) -> bool {
    Path::new(program).file_name().is_some_and(|called| called == name)
}

/// Has `command` read `words`, which begin with the program's name, as `shoal standalone` would.
pub(crate) fn adapt(command: Command, words: &mut Vec<OsString>) -> Command {
    words.insert(1, SUBCOMMAND.into());
    command.mut_subcommand(SUBCOMMAND, |standalone| {
        standalone
            .display_name("shoal")
            .override_usage(format!("{NAME} [OPTIONS]"))
            .mut_arg("listen", |listen| listen.help("Serve gRPC here").default_value(every_address()))
    })
}

/// Stock's replicas never call each other, but these must, to form one fleet.
fn every_address() -> &'static str {
    // IPv6's wildcard takes both families, but a kernel may lack it.
    if UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).is_ok() { "[::]:7443" } else { "0.0.0.0:7443" }
}

/// Lets the process read root's files, if its binary has `CAP_DAC_OVERRIDE` as a permitted file capability.
///
/// kubeadm's pod names no user, and mounts keys that only root may read. The image's user is not root. Its binary's
/// capability is not effective from the start, because Linux would then refuse to run it in a pod that drops them all.
///
/// Capabilities belong to a thread, so call this before starting another.
pub fn raise_file_access() -> io::Result<()> {
    let mut sets = capabilities(None)?;
    if sets.permitted.difference(sets.effective).contains(CapabilitySet::DAC_OVERRIDE) {
        sets.effective.insert(CapabilitySet::DAC_OVERRIDE);
        set_capabilities(None, sets)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use crate::command::{Arguments, Daemon};

    fn read(line: &str) -> Result<Daemon, clap::Error> {
        Ok(Arguments::read(line.split(' ').map(Into::into))?.0.daemon)
    }

    fn listens_on(line: &str) -> SocketAddr {
        let Daemon::Standalone { coordinator, .. } = read(line).unwrap() else { panic!("{line} is not standalone") };
        coordinator.listen
    }

    #[test]
    fn under_stocks_name_other_nodes_can_reach_it() {
        let address = listens_on("/usr/local/bin/kube-controller-manager --bind-address=127.0.0.1");
        assert!(address.ip().is_unspecified() && address.port() == 7443, "{address}");
        assert_eq!(listens_on("kube-controller-manager --listen=:1").port(), 1);
        assert!(listens_on("shoal standalone").ip().is_loopback());
    }

    #[test]
    fn under_stocks_name_it_says_what_it_is() {
        let answer = |line| read(line).err().unwrap().to_string();
        assert_eq!(answer("kube-controller-manager --version"), concat!("shoal ", env!("CARGO_PKG_VERSION"), "\n"));
        assert!(answer("kube-controller-manager --help").contains("Usage: kube-controller-manager [OPTIONS]"));
    }
}
