//! The same random actions leave the same objects under shoal as under stock, after every step.

use anyhow::{Context, Result, ensure};
use shoal_conformance::{Rig, Space, all_of, setting};
use shoal_testbed::ManagerKind;

use crate::script::script;

const DEFAULT_SEEDS: &str = "0..3";
/// As many as two cores can settle in about the time that one takes.
const SEEDS_PER_CLUSTER: usize = 8;

#[tokio::test(flavor = "multi_thread")]
async fn random_actions_settle_as_under_stock() -> Result<()> {
    let seeds = parse_seeds(&setting("SHOAL_SEEDS").unwrap_or(DEFAULT_SEEDS.into()))
        .context("SHOAL_SEEDS takes numbers and ranges, such as 7,20..30")?;
    // Stock against itself shows whether the comparison rests on chance.
    let candidate = setting("SHOAL_MANAGER").map_or(Ok(ManagerKind::Shoal), |name| name.parse())?;
    for seeds in seeds.chunks(SEEDS_PER_CLUSTER) {
        compare(candidate, seeds).await.with_context(|| format!("under {candidate}, with stock as the model"))?;
        println!("seeds {seeds:?} agree");
    }
    Ok(())
}

/// Plays each seed in a namespace of its own, on two new clusters at once.
async fn compare(candidate: ManagerKind, seeds: &[u64]) -> Result<()> {
    let (model_rig, rig) = &tokio::try_join!(Rig::start(), Rig::start())?;
    let _managers = tokio::try_join!(model_rig.start_manager(ManagerKind::Stock), rig.start_manager(candidate))?;
    let runs = seeds.iter().map(|seed| async move {
        let name = format!("seed-{seed}");
        let (model, space) = tokio::try_join!(Space::create(model_rig, &name), Space::create(rig, &name))?;
        let outcome = space.play_beside(&model, &script(*seed)).await;
        rig.explain(&name, outcome).with_context(|| format!("SHOAL_SEEDS={seed}"))
    });
    all_of(seeds.len(), runs).await.map(drop)
}

fn parse_seeds(list: &str) -> Result<Vec<u64>> {
    let mut seeds = Vec::new();
    for item in list.split(',') {
        match item.split_once("..") {
            Some((first, end)) => seeds.extend(first.parse::<u64>()?..end.parse()?),
            None => seeds.push(item.parse()?),
        }
    }
    seeds.sort_unstable();
    seeds.dedup();
    ensure!(!seeds.is_empty(), "{list} holds no seed");
    Ok(seeds)
}
