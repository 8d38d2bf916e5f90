//! The flags of the network controllers.

use super::*;
use crate::profiles::TUNED;

pub fn tests() -> Vec<Test> {
    TUNED.of(tests![a_slice_holds_no_more_endpoints_than_the_flag_allows])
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
