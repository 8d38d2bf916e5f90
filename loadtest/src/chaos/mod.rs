//! `shoal-loadtest chaos`: faults strike a fleet under churn, one or two at a time,
//! and a checker judges every write.

mod checker;
mod churn;
mod disks;
mod faults;
mod recorder;
mod report;
mod rig;
mod schedule;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use fastrand::Rng;
use futures::future::try_join_all;
use shoal_testbed::shoal_binary;
use tokio::time::sleep;

use self::faults::{Fault, Lingering, Strike};
use self::report::Report;
use self::rig::Rig;
use self::schedule::Round;

/// How the names of the namespaces begin that the churn changes and the checker replays.
const NAMESPACE_PREFIX: &str = "chaos-";
/// Lets the churn find the fleet whole again between two faults.
const REST: Duration = Duration::from_millis(500);
/// Watches lag for a tenth of the run, but at least past the shortened timer, and at most for minutes.
const LAG_LIMITS: (Duration, Duration) = (Duration::from_secs(6), Duration::from_secs(180));

#[derive(clap::Args)]
pub struct Options {
    /// Decides the order of the faults, their victims and the churn, though not their timing
    #[arg(long, default_value = "0")]
    seed: u64,
    /// For how long faults keep coming, such as 30m [default: until each has struck once]
    #[arg(long, value_parser = duration)]
    duration: Option<Duration>,
    /// Use only these faults
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    faults: Vec<Fault>,
    /// In this share of the rounds, a second fault strikes during the first
    #[arg(long, value_name = "PERCENT", default_value = "33", value_parser = clap::value_parser!(u8).range(..=100))]
    overlap: u8,
    /// Split and merge namespaces meanwhile
    #[arg(long)]
    splits: bool,
    /// The coordinators' --shard-by
    #[arg(long, value_name = "UNIT", default_value = "namespace", value_parser = ["namespace", "object"])]
    shard_by: String,
    /// The coordinators' --fence
    #[arg(long, value_name = "KIND", default_value = "admission", value_parser = ["admission", "timer"])]
    fence: String,
    /// Keep the default timers, instead of a Lease of 6 s and a timer of 4 s
    #[arg(long)]
    real_timers: bool,
    /// Also write the results to this file, as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
}

fn duration(text: &str) -> Result<Duration> {
    let parsed = text.parse::<jiff::SignedDuration>().ok().and_then(|signed| signed.try_into().ok());
    parsed.context("use a length of time, such as 90s or 30m")
}

impl Options {
    fn has_policy(&self) -> bool {
        self.fence == "admission"
    }

    fn shards_by_object(&self) -> bool {
        self.shard_by == "object"
    }

    fn kinds(&self) -> Result<Vec<Fault>> {
        let can_strike = |fault: &Fault| self.has_policy() || *fault != Fault::PolicyDeleted;
        ensure!(self.faults.iter().all(can_strike), "with --fence=timer there is no policy to delete");
        let is_wanted = |fault: &Fault| self.faults.is_empty() || self.faults.contains(fault);
        Ok(Fault::value_variants().iter().copied().filter(is_wanted).filter(can_strike).collect())
    }
}

pub async fn run(options: Options) -> Result<()> {
    crate::output::check(options.json.as_deref())?;
    let kinds = options.kinds()?;
    ensure!(!(options.splits && options.shards_by_object()), "with --shard-by=object nothing can be split or merged");
    let mut random = Rng::with_seed(options.seed);
    let rig = Rig::start(shoal_binary().await?, &options).await?;
    churn::prepare(&rig.cluster, &rig.recorder).await?;

    let mut report = Report::new(options.seed);
    let (start, tally) = (Instant::now(), churn::Tally::default());
    let (churn, splits) = (random.fork(), random.fork());
    let struck = tokio::select! {
        struck = strike(&rig, &options, &kinds, random, &mut report) => struck,
        never = churn::run(&rig.cluster, &rig.recorder, churn, &tally) => match never {},
        never = churn::reshape(&rig.fleet, splits, &tally), if options.splits => match never {},
    };
    // The history is judged even when the run could not go on, since it may tell why.
    let ended = match struck {
        Ok(()) => rig.finish().await,
        failed => failed,
    };
    report.findings = rig.recorder.judge().await?;
    report.findings.violations.extend(ended.err().map(|error| format!("{error:#}")));
    (report.seconds, report.churn) = (start.elapsed().as_secs(), tally.into_inner());

    print!("{report}");
    crate::output::write(options.json.as_deref(), &report)?;
    if !report.findings.violations.is_empty() {
        bail!("seed {} failed; set SHOAL_LOG_DIR to keep the logs", options.seed);
    }
    Ok(())
}

async fn strike(rig: &Rig, options: &Options, kinds: &[Fault], mut random: Rng, report: &mut Report) -> Result<()> {
    let start = Instant::now();
    let lingering = Lingering::new((options.duration.unwrap_or_default() / 10).clamp(LAG_LIMITS.0, LAG_LIMITS.1));
    for (done, round) in schedule::rounds(kinds, options.overlap, random.fork()).enumerate() {
        if options.duration.map_or(done == kinds.len(), |duration| start.elapsed() >= duration) {
            break;
        }
        eprintln!("{:.3} {round}", jiff::Timestamp::now());
        let began = Instant::now();
        play(round, rig, &lingering, random.fork()).await.with_context(|| format!("during {round}"))?;
        rig.heal().await.with_context(|| format!("after {round}"))?;
        report.count(round, began.elapsed());
        sleep(REST).await;
    }
    lingering.finish().await;
    Ok(())
}

async fn play(Round { first, second }: Round, rig: &Rig, lingering: &Lingering, mut random: Rng) -> Result<()> {
    let mut victims = rig.fleet.workers();
    victims.sort_by(|a, b| a.name().cmp(b.name()));
    random.shuffle(&mut victims);
    let faults = [(first, Duration::ZERO)].into_iter().chain(second);
    let strikes = faults.zip(victims).map(|((fault, delay), victim)| {
        let strike = Strike { rig, lingering, victim, random: random.fork(), is_alone: second.is_none() };
        async move {
            sleep(delay).await;
            strike.inject(fault).await
        }
    });
    try_join_all(strikes).await.map(drop)
}
