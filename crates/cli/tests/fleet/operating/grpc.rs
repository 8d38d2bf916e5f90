//! What general gRPC tools ask of a server.

use futures::stream;
use shoal_api::Audience;
use shoal_testbed::harness::prelude::*;
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest, server_reflection_response::MessageResponse,
};

use crate::rig::{Rig, idle_options};

pub fn tests() -> Vec<Test> {
    tests![the_leader_serves_health_and_reflection]
}

async fn the_leader_serves_health_and_reflection(t: Context) -> Result<()> {
    let rig = Rig::spawn(&t, idle_options(&t, 1, 0)).await?;
    eventually("the coordinator answers", || rig.status()).await?;
    let channel = rig.directory.dial(Audience::Viewer).await?;
    for service in ["", "shoal.v1.Admin", "shoal.v1.Fleet"] {
        let health = HealthClient::new(channel.clone()).check(HealthCheckRequest { service: service.into() }).await?;
        ensure!(health.get_ref().status() == ServingStatus::Serving, "{service}: {health:?}");
    }

    let questions =
        [MessageRequest::ListServices(String::new()), MessageRequest::FileContainingSymbol("shoal.v1.Inquiry".into())];
    let questions = questions.map(|it| ServerReflectionRequest { host: String::new(), message_request: Some(it) });
    let mut answers =
        ServerReflectionClient::new(channel).server_reflection_info(stream::iter(questions)).await?.into_inner();
    let mut next = async || anyhow::Ok(answers.message().await?.and_then(|answer| answer.message_response));
    let Some(MessageResponse::ListServicesResponse(listed)) = next().await? else { bail!("no list of services") };
    for name in ["shoal.v1.Admin", "grpc.health.v1.Health"] {
        ensure!(listed.service.iter().any(|service| service.name == name), "{listed:?}");
    }
    ensure!(matches!(next().await?, Some(MessageResponse::FileDescriptorResponse(_))));
    rig.finish()
}
