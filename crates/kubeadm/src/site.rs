//! What outlasts a cluster: the network, the registry and the API servers' load balancer.

use std::{net::Ipv4Addr, path::PathBuf, rc::Rc};

use anyhow::{Context, Result};
use shoal_testbed::{Assets, Sandbox};
use tokio::net::{TcpListener, TcpStream};

use crate::Shell;

/// The root of the source tree.
const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

/// Set aside for tests by RFC 2544. The files in `images/` name addresses in it too.
const SUBNET: &str = "198.18.0.0/16";
const SERVICES: Ipv4Addr = address(2);
const REGISTRY_PORT: u16 = 5000;
/// Names the image under test, which `deploy/image.sh` has built.
const IMAGE_VARIABLE: &str = "SHOAL_IMAGE";

pub(crate) const fn address(host: u8) -> Ipv4Addr {
    Ipv4Addr::new(198, 18, 0, host)
}

/// An internal Docker network, on which one cluster at a time can run.
pub struct Site {
    /// The operator's desk: a directory with the chart and the manifests, and a `PATH` with shoal, kubectl and helm.
    pub desk: Shell,
    /// The release of Kubernetes under test.
    pub assets: Assets,
    /// Of the network, and the value of the label on all its containers.
    pub(crate) name: String,
    /// Where the engine pushes to.
    pub(crate) registry: String,
    sandbox: Rc<Sandbox>,
}

impl Site {
    pub(crate) async fn open() -> Result<Self> {
        let image = std::env::var(IMAGE_VARIABLE).context("SHOAL_IMAGE must name shoal's image; see .ci/full")?;
        let (name, assets) = (format!("shoal-test-{}", std::process::id()), Assets::find().await?);
        let cleanup = format!(
            "docker ps --all --quiet --filter label=shoal-test={name} | xargs -r docker rm --force --volumes
             docker network rm {name}"
        );
        let sandbox = Rc::new(Sandbox::with_cleanup(&cleanup)?);
        let (dir, programs) = (sandbox.dir().display(), assets.program("kubectl")?.with_file_name(""));
        let variables = [
            format!("PATH={dir}/bin:{}:{}", programs.display(), std::env::var("PATH")?),
            format!("KUBECONFIG={dir}/kubeconfig"),
            format!("CHECKOUT={CHECKOUT}"),
        ];
        let desk = Shell::new(sandbox.clone()).under(variables.iter().map(String::as_str));
        let site = Self { desk, assets, name, registry: forward_to_registry().await?, sandbox };

        site.desk.run(r#"ln -s "$CHECKOUT/helm" "$CHECKOUT/deploy" . && mkdir bin"#).await?;
        site.build_base_images().await?;
        site.desk.run(&format!("docker network create --internal --subnet {SUBNET} {}", site.name)).await?;
        let services = "haproxy -D -f /etc/haproxy.cfg && exec docker-registry serve /etc/registry.yaml";
        let run = format!("{} shoal-test/node sh -c '{services}'", site.docker_run("services", SERVICES));
        site.desk.run(&run).await?;
        site.desk.until(&format!("docker exec {}-services curl -f localhost:{REGISTRY_PORT}/v2/", site.name)).await?;
        site.publish_shoal(&image).await?;
        site.publish_kubernetes(&site.assets).await?;
        Ok(site)
    }

    /// The start of a command that runs a container here. No name that it looks up leaves it.
    pub(crate) fn docker_run(&self, host: &str, address: Ipv4Addr) -> String {
        let site = &self.name;
        format!(
            "docker run --detach --name {site}-{host} --hostname {host} --label shoal-test={site} \
             --network {site} --ip {address} --dns 127.0.0.1 --volume /var"
        )
    }

    /// Where a log of this name belongs. `SHOAL_LOG_DIR` keeps it after the run.
    pub fn log_file(&self, name: &str) -> PathBuf {
        self.sandbox.log_file(name)
    }
}

/// An internal network publishes no port, and the engine pushes without TLS only to loopback.
async fn forward_to_registry() -> Result<String> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let address = listener.local_addr()?.to_string();
    tokio::spawn(async move {
        while let Ok((mut engine, _)) = listener.accept().await {
            tokio::spawn(async move {
                let mut registry = TcpStream::connect((SERVICES, REGISTRY_PORT)).await?;
                tokio::io::copy_bidirectional(&mut engine, &mut registry).await
            });
        }
    });
    Ok(address)
}
