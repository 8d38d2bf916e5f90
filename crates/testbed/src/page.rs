//! Reads the pages that a process serves over plain HTTP, such as `/readyz`.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use http_body_util::BodyExt;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;

/// These pages come from memory. Only a frozen process takes this long.
const TIMEOUT: Duration = Duration::from_secs(10);

/// The status and text of a page.
pub(crate) async fn get(address: SocketAddr, path: &str) -> Result<(u16, String)> {
    let url = format!("http://{address}{path}").parse()?;
    let fetch = async {
        let response = Client::builder(TokioExecutor::new()).build_http::<String>().get(url).await?;
        let code = response.status().as_u16();
        let body = response.into_body().collect().await?.to_bytes();
        anyhow::Ok((code, String::from_utf8_lossy(&body).into_owned()))
    };
    tokio::time::timeout(TIMEOUT, fetch).await?
}
