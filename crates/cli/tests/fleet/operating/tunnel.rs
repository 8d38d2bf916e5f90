//! The fall-back to a port-forward, through the real API server to a stand-in for the kubelet's end of it.

use std::{net::SocketAddr, sync::Arc};

use futures::{SinkExt, StreamExt};
use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use shoal_testbed::{free_address, harness::prelude::*};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use tokio_rustls::TlsAcceptor;
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{Message, handshake::derive_accept_key, protocol::Role},
};
use tokio_util::task::AbortOnDropHandle;

use super::shoal;
use crate::rig::{Rig, idle_options};

pub fn tests() -> Vec<Test> {
    tests![a_leader_that_cannot_be_dialled_is_reached_by_port_forward]
}

/// Forwards `port` of pod `coordinator-0` to `target`, as a kubelet does for a WebSocket.
async fn forward(tls: TlsAcceptor, stream: TcpStream, port: u16, target: SocketAddr) -> Result<()> {
    let (mut stream, mut head) = (tls.accept(stream).await?, String::new());
    while !head.ends_with("\r\n\r\n") {
        head.push(stream.read_u8().await?.into());
    }
    ensure!(head.contains(&format!("/coordinator-0?port={port} ")) && head.contains("v4.channel.k8s.io"), "{head}");
    let key = head.lines().find_map(|line| line.strip_prefix("Sec-Websocket-Key: ")).context("there is no key")?;
    let reply = format!(
        "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
         Sec-WebSocket-Accept: {}\r\nSec-WebSocket-Protocol: v4.channel.k8s.io\r\n\r\n",
        derive_accept_key(key.as_bytes())
    );
    stream.write_all(reply.as_bytes()).await?;
    let mut socket = WebSocketStream::from_raw_socket(stream, Role::Server, None).await;
    let on = |channel: u8, bytes: &[u8]| Message::binary([&[channel], bytes].concat());
    for channel in [0, 1] {
        socket.send(on(channel, &port.to_le_bytes())).await?;
    }
    let Ok(mut pod) = TcpStream::connect(target).await else {
        socket.send(on(1, b"nothing listens in the pod")).await?;
        while let Some(Ok(_)) = socket.next().await {}
        return Ok(());
    };
    let mut buffer = [0; 4096];
    loop {
        tokio::select! {
            message = socket.next() => match message {
                Some(Ok(Message::Binary(bytes))) => pod.write_all(bytes.strip_prefix(&[0]).context("not data")?).await?,
                _ => return Ok(()),
            },
            read = pod.read(&mut buffer) => match read? {
                0 => return Ok(()),
                length => socket.send(on(0, &buffer[..length])).await?,
            },
        }
    }
}

async fn a_leader_that_cannot_be_dialled_is_reached_by_port_forward(t: Context) -> Result<()> {
    // The advertised port answers nothing, like an address behind a firewall.
    let (firewall, kubelet) = (TcpListener::bind("127.0.0.1:0").await?, TcpListener::bind("127.0.0.1:0").await?);
    let (advertised, real) = (firewall.local_addr()?, free_address()?);
    let mut options = idle_options(&t, 1, 0);
    options.coordinator_args.extend([format!("--listen={real}"), format!("--advertise-address={advertised}")]);
    let rig = Rig::spawn(&t, options).await?;

    let node = t.unique("node");
    let status = json!({
        "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet.local_addr()?.port()}},
    });
    let object =
        json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": node}, "spec": {"unschedulable": true}});
    t.create(object.with(json!({"status": status}))).await?;
    t.create(fixtures::pod("coordinator-0").with(json!({"spec": {"nodeName": node}}))).await?;

    let certificate = t.cluster().server_certificate(&[])?;
    let chain = vec![CertificateDer::from_pem_slice(certificate.pem.as_bytes())?];
    let key = PrivateKeyDer::from_pem_slice(certificate.key_pem.as_bytes())?;
    #[expect(deprecated, reason = "ring is the only provider that is built")]
    let config = ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    let tls = TlsAcceptor::from(Arc::new(
        config.with_safe_default_protocol_versions()?.with_no_client_auth().with_single_cert(chain, key)?,
    ));
    let _kubelet = AbortOnDropHandle::new(tokio::spawn(async move {
        while let Ok((stream, _)) = kubelet.accept().await {
            tokio::spawn(forward(tls.clone(), stream, advertised.port(), real));
        }
    }));

    let checks = async {
        eventually("the coordinator answers", || rig.status()).await?;
        rig.expect_refusal("drain stranger", "stranger").await?;
        rig.kill("coordinator-0").await?;
        shoal(&t, "status").await?.expect(1, &["no answer", "nor by port-forward: nothing listens in the pod"])
    };
    let result = checks.await;
    t.kubectl("delete pod coordinator-0 --force").await?;
    t.delete("node", &node).await?;
    result.and_then(|_| rig.finish())
}
