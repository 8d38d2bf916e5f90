//! The flags of the network controllers.

use std::time::Instant;

use super::{
    mirroring::{self, manual_service, subset},
    *,
};
use crate::profiles::TUNED;

/// As in [`TUNED`].
const BATCH_PERIOD: Duration = Duration::from_secs(1);

pub fn tests() -> Vec<Test> {
    TUNED.of(tests![
        a_slice_holds_no_more_endpoints_than_the_flag_allows,
        no_more_addresses_are_mirrored_than_the_flag_allows,
        a_pod_s_change_waits_for_the_batch_period,
    ])
}

async fn a_slice_holds_no_more_endpoints_than_the_flag_allows(t: Context) -> Result<()> {
    for name in ["a", "b", "c"] {
        run_pod(&t, name, json!({})).await?;
    }
    t.create(service(json!({}))).await?;
    eventually("three pods fill two slices", || async {
        let sizes = sorted(slices_of(&t, "web").await?.iter().map(|it| items(&it["endpoints"]).count().to_string()));
        ensure!(sizes == ["1", "2"], "they hold {sizes:?}");
        Ok(())
    })
    .await
}

async fn no_more_addresses_are_mirrored_than_the_flag_allows(t: Context) -> Result<()> {
    t.create(manual_service()).await?;
    t.create(mirroring::endpoints(json!([subset(&["192.0.2.1", "192.0.2.2", "192.0.2.3"], 80)]))).await?;
    assert_eq!(
        t.wait_event("endpoints", "web", "TooManyAddressesToMirror").await?["message"],
        "A max of 2 addresses can be mirrored to EndpointSlices per Endpoints subset. 1 addresses were skipped"
    );
    assert_eq!(items(&t.wait_count("endpointslices", "", 1).await?[0]["endpoints"]).count(), 2);
    Ok(())
}

async fn a_pod_s_change_waits_for_the_batch_period(t: Context) -> Result<()> {
    run_pod(&t, "a", json!({})).await?;
    t.create(service(json!({}))).await?;
    wait_subsets(&t, &["[http:8080] a"]).await?;
    wait_slices(&t, &["IPv4 [http:8080] a"]).await?;
    // A batch that is still open would take the change along early.
    tokio::time::sleep(BATCH_PERIOD + QUIET).await;

    let start = Instant::now();
    t.nodes().set_ready(t.namespace(), "a", false).await?;
    let waits = tokio::try_join!(
        async { wait_subsets(&t, &["[http:8080] a(unready)"]).await.map(|_| start.elapsed()) },
        async { wait_slices(&t, &["IPv4 [http:8080] a(unready,idle)"]).await.map(|_| start.elapsed()) },
    )?;
    ensure!(waits.0.min(waits.1) >= BATCH_PERIOD, "the Endpoints and the slice changed after {waits:?}");
    Ok(())
}
