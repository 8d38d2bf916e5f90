//! `shoal demo`, which brings a cluster of its own.

use shoal_testbed::harness::prelude::*;

use crate::rig;

pub fn tests() -> Vec<Test> {
    tests![
        #[alone]
        #[long]
        the_tour_ends_well
    ]
}

async fn the_tour_ends_well(t: Context) -> Result<()> {
    let demo = rig::spawn(&t, &["demo", "--exit"])?;
    let (status, log) = (demo.wait().await, demo.log());
    ensure!(status.success(), "{status}: {log}");
    for outcome in ["every Deployment is available", "the rollout is complete", "serves shop now", "leads", "(settled)"]
    {
        ensure!(log.contains(outcome), "no {outcome:?} in: {log}");
    }
    Ok(())
}
