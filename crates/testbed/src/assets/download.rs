//! Downloads the official releases, and installs nothing that fails its published checksum.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Seek};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use flate2::read::GzDecoder;
use indicatif::{ProgressBar, ProgressStyle};
use sha2::{Digest, Sha256};
use ureq::tls::TlsConfig;
use ureq::{Agent, Proxy};

use super::Release;
use crate::cluster::transport::crypto_provider;

const HELM_VERSION: &str = "3.19.0";
/// Limits silence and not the whole transfer, so that a slow link still gets there.
const NETWORK_TIMEOUT: Duration = Duration::from_secs(60);

/// Where each project publishes its releases.
pub(super) struct Releases {
    pub kubernetes: String,
    pub etcd: String,
    pub helm: String,
    pub proxy: Option<Proxy>,
}

pub(super) struct Download {
    pub program: &'static str,
    pub url: String,
    pub checksum_url: String,
    /// The program's path inside a `.tar.gz`, or none if the download is the program itself.
    pub member: Option<String>,
}

impl Releases {
    pub fn official() -> Self {
        Self {
            kubernetes: "https://dl.k8s.io/release".into(),
            etcd: "https://github.com/etcd-io/etcd/releases/download".into(),
            helm: "https://get.helm.sh".into(),
            proxy: Proxy::try_from_env(),
        }
    }

    pub fn install(&self, downloads: &[Download], dir: &Path) -> Result<()> {
        let agent = Agent::config_builder()
            .tls_config(TlsConfig::builder().unversioned_rustls_crypto_provider(crypto_provider()).build())
            .proxy(self.proxy.clone())
            .timeout_connect(Some(NETWORK_TIMEOUT))
            .timeout_per_read(Some(NETWORK_TIMEOUT))
            .build()
            .new_agent();
        fs::create_dir_all(dir)?;
        for download in downloads {
            download.install(&agent, dir).with_context(|| format!("cannot download {}", download.url))?;
        }
        Ok(())
    }

    /// One program of a Kubernetes release.
    pub fn program(&self, version: &str, program: &'static str) -> Result<Download> {
        let (path, member) = match program {
            "e2e.test" | "ginkgo" => {
                (format!("kubernetes-test-linux-{}.tar.gz", arch()?), Some(format!("kubernetes/test/bin/{program}")))
            }
            _ => (format!("bin/linux/{}/{program}", arch()?), None),
        };
        let url = format!("{}/v{version}/{path}", self.kubernetes);
        Ok(Download { program, checksum_url: format!("{url}.sha256"), url, member })
    }

    /// What every testbed needs.
    pub fn downloads(&self, Release { kubernetes, etcd }: &Release) -> Result<Vec<Download>> {
        let arch = arch()?;
        let kubernetes = ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl", "kubeadm"]
            .map(|program| self.program(kubernetes, program));
        let etcd = Download {
            program: "etcd",
            url: format!("{}/v{etcd}/etcd-v{etcd}-linux-{arch}.tar.gz", self.etcd),
            checksum_url: format!("{}/v{etcd}/SHA256SUMS", self.etcd),
            member: Some(format!("etcd-v{etcd}-linux-{arch}/etcd")),
        };
        let url = format!("{}/helm-v{HELM_VERSION}-linux-{arch}.tar.gz", self.helm);
        let member = Some(format!("linux-{arch}/helm"));
        let helm = Download { program: "helm", checksum_url: format!("{url}.sha256sum"), url, member };
        kubernetes.into_iter().chain([Ok(etcd), Ok(helm)]).collect()
    }
}

fn arch() -> Result<&'static str> {
    match (std::env::consts::OS, std::env::consts::ARCH) {
        ("linux", "x86_64") => Ok("amd64"),
        ("linux", "aarch64") => Ok("arm64"),
        (os, arch) => bail!("there is no official kube-apiserver to download for {os} on {arch}"),
    }
}

impl Download {
    pub fn file_name(&self) -> &str {
        self.url.rsplit('/').next().unwrap_or_default()
    }

    fn install(&self, agent: &Agent, dir: &Path) -> Result<()> {
        let listing = agent
            .get(&self.checksum_url)
            .call()
            .and_then(|mut response| response.body_mut().read_to_string())
            .with_context(|| format!("cannot read {}", self.checksum_url))?;
        let published = published_checksum(&listing, self.file_name())
            .with_context(|| format!("{} has no checksum for it", self.checksum_url))?;

        let mut file = self.fetch(agent, dir)?;
        let mut hasher = Sha256::new();
        io::copy(&mut file, &mut hasher)?;
        let actual = format!("{:x}", hasher.finalize());
        ensure!(actual.eq_ignore_ascii_case(published), "its SHA-256 is {actual}, but {published} is published");

        file.rewind()?;
        let destination = dir.join(self.program);
        match &self.member {
            Some(member) => extract(file, member, &destination),
            None => write_program(file, &destination),
        }
    }

    /// Downloads into a file with no name, which therefore cannot be left behind.
    fn fetch(&self, agent: &Agent, dir: &Path) -> Result<File> {
        let body = agent.get(&self.url).call()?.into_body();
        let progress = body.content_length().map_or_else(ProgressBar::no_length, ProgressBar::new);
        progress.set_style(ProgressStyle::with_template("{msg:24} {wide_bar} {bytes}/{total_bytes}")?);
        progress.set_message(self.program);
        if progress.is_hidden() {
            eprintln!("Downloading {}", self.url);
        }
        let mut file = tempfile::tempfile_in(dir)?;
        io::copy(&mut progress.wrap_read(body.into_reader()), &mut file)?;
        progress.finish();
        file.rewind()?;
        Ok(file)
    }
}

/// Reads either a bare checksum or the output of `sha256sum`.
fn published_checksum<'a>(listing: &'a str, file_name: &str) -> Option<&'a str> {
    listing.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        let checksum = words.next().filter(|word| word.len() == 64 && word.bytes().all(|b| b.is_ascii_hexdigit()))?;
        words.next().is_none_or(|name| name.trim_start_matches('*') == file_name).then_some(checksum)
    })
}

fn extract(archive: File, member: &str, destination: &Path) -> Result<()> {
    for entry in tar::Archive::new(GzDecoder::new(archive)).entries()? {
        let entry = entry?;
        if entry.path()? == Path::new(member) {
            return write_program(entry, destination);
        }
    }
    bail!("the archive has no {member}")
}

/// The program appears whole and executable, or not at all.
fn write_program(mut content: impl Read, destination: &Path) -> Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(destination.with_file_name(""))?;
    io::copy(&mut content, &mut file)?;
    file.as_file().set_permissions(Permissions::from_mode(0o755))?;
    // Linux refuses to run a file that is open for writing, so it is closed first.
    Ok(file.into_temp_path().persist(destination)?)
}
