//! A machine: a container with systemd, containerd and a kubelet.

use std::{net::Ipv4Addr, ops::Deref};

use anyhow::Result;
use shoal_testbed::Assets;

use crate::{Shell, Site};

/// Enough to run containers, but short of `--privileged`: a node has none of the host's devices, and can write to
/// neither its clock, its modules nor `/proc/sys`. `images/node/boot` does the rest.
const ALLOWANCES: &str = "--cap-add SYS_ADMIN --cap-add NET_ADMIN --cap-add SYS_PTRACE --cap-add SYS_NICE \
    --cap-add DAC_READ_SEARCH --security-opt seccomp=unconfined --security-opt apparmor=unconfined \
    --cgroupns private --device-cgroup-rule 'a *:* rwm' --tmpfs /run:exec --tmpfs /tmp:exec --tty";

/// A node, which is also root's [`Shell`] on it.
#[derive(Clone)]
pub struct Node {
    /// Its host name, and the name of its Node.
    pub name: String,
    container: String,
    desk: Shell,
    shell: Shell,
}

impl Node {
    pub(crate) async fn boot(site: &Site, name: String, address: Ipv4Addr, assets: &Assets) -> Result<Self> {
        let run = site.docker_run(&name, address);
        site.desk.run(&format!("{run} --label shoal-test-node {ALLOWANCES} shoal-test/node")).await?;
        let container = format!("{}-{name}", site.name);
        let shell = site.desk.under(["docker", "exec", &container]);
        let node = Self { name, container, desk: site.desk.clone(), shell };
        node.install(assets).await?;
        node.until("systemctl is-active containerd").await?;
        Ok(node)
    }

    /// Installs a release's kubeadm and kubelet. A kubelet that is running carries on.
    pub async fn install(&self, assets: &Assets) -> Result<()> {
        for program in ["kubeadm", "kubelet"] {
            self.copy(&assets.extra(program).await?.to_string_lossy(), "/usr/local/bin/").await?;
        }
        Ok(())
    }

    /// Copies a file to it from the desk.
    pub async fn copy(&self, file: &str, destination: &str) -> Result<()> {
        let destination = format!("{}:{destination}", self.container);
        self.desk.run_with(r#"docker cp --follow-link "$1" "$2""#, &[file, &destination]).await.map(drop)
    }

    /// Cuts its power.
    pub async fn kill(&self) -> Result<()> {
        self.desk.run(&format!("docker kill {}", self.container)).await.map(drop)
    }

    /// Starts it again after [`kill`](Self::kill).
    pub async fn revive(&self) -> Result<()> {
        self.desk.run(&format!("docker start {}", self.container)).await.map(drop)
    }
}

impl Deref for Node {
    type Target = Shell;

    fn deref(&self) -> &Shell {
        &self.shell
    }
}
