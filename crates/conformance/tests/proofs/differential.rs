//! The same random actions leave the same objects under shoal as under stock, after every step.

use anyhow::{Context, Result, ensure};
use shoal_conformance::{Portrait, Rig, Space, all_of, setting};
use shoal_testbed::ManagerKind;

use crate::script::script;

const DEFAULT_SEEDS: &str = "0..3";
/// As many as two cores can settle in about the time that one takes.
const SEEDS_PER_CLUSTER: usize = 8;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it takes long"]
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

/// Plays each seed in a namespace of its own: under stock, and then on a new cluster under `candidate`.
async fn compare(candidate: ManagerKind, seeds: &[u64]) -> Result<()> {
    let models = play(ManagerKind::Stock, seeds, None).await.context("in the model")?;
    play(candidate, seeds, Some(&models)).await.map(drop)
}

/// Checks each step of each seed against `models`. Without any, returns how each left its namespace.
async fn play(manager: ManagerKind, seeds: &[u64], models: Option<&[Vec<Portrait>]>) -> Result<Vec<Vec<Portrait>>> {
    let rig = &Rig::start().await?;
    let _manager = rig.start_manager(manager).await?;
    let runs = seeds.iter().enumerate().map(|(index, &seed)| async move {
        let (space, steps) = (Space::create(rig, &format!("seed-{seed}")).await?, script(seed));
        let outcome = match models {
            Some(models) => space.replay(&steps, &models[index]).await.map(|()| Vec::new()),
            None => space.play(&steps).await,
        };
        rig.explain(space.name(), outcome).with_context(|| format!("SHOAL_SEEDS={seed}"))
    });
    all_of(seeds.len(), runs).await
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
