//! Where a load runs, and how each of its phases is measured.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use tokio::time::{MissedTickBehavior, interval, sleep};

use super::{Local, Target};
use crate::measure::{Measurement, Meter, Sample, is_manager_write};
use crate::observe::Observer;
use crate::report::Phase;

/// How often progress is looked at, and so the precision of a wall time.
const POLL: Duration = Duration::from_millis(100);
const SAMPLE_PERIOD: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct StageOptions {
    /// How long a manager must go without writing before its costs are read; shoal labels objects after 5 s
    #[arg(long, value_name = "SECONDS", default_value = "7")]
    quiet_period: u32,
    /// How long a built-in workload waits for one step, and how long a manager may go on writing after a phase
    #[arg(long, value_name = "SECONDS", default_value = "1800")]
    timeout: u32,
}

pub struct Stage<'a> {
    options: &'a StageOptions,
    pub observer: Observer,
    pub target: Target,
    phases: Mutex<Vec<Phase>>,
    local: Option<Local>,
}

impl<'a> Stage<'a> {
    pub(super) fn new(options: &'a StageOptions, target: Target, local: Option<Local>) -> Self {
        Self { options, observer: Observer::start(target.client()), target, phases: Mutex::default(), local }
    }

    pub fn local(&self) -> Result<&Local> {
        self.local.as_ref().context("this needs a local cluster")
    }

    pub(super) fn manager_name(&self) -> String {
        self.local.as_ref().map_or("cluster".to_owned(), |local| local.contender.to_string())
    }

    pub(super) fn take_phases(&self) -> Vec<Phase> {
        std::mem::take(&mut self.phases.lock())
    }

    /// Measures `work`, and what the manager goes on to do because of it.
    pub async fn phase(&self, name: &str, work: impl Future<Output = Result<()>>) -> Result<()> {
        let meter = match &self.local {
            Some(local) => Some(Meter::start(&local.cluster, local.metered()).await?),
            None => None,
        };
        self.observer.stopwatch.take();
        let (start, mut timeline) = (Instant::now(), Vec::new());
        let timed = async {
            work.await?;
            let wall = start.elapsed();
            crate::output::say(format!("{}: {name} took {wall:.1?}", self.manager_name()));
            self.wait_quiet().await.map(|()| wall)
        };
        let wall = tokio::select! {
            wall = timed => wall,
            Err(crash) = self.watch_over(meter.as_ref(), &mut timeline) => Err(crash),
        };
        let mut measurement = Measurement {
            wall_seconds: wall.with_context(|| format!("in {name}"))?.as_secs_f64(),
            latencies: self.observer.stopwatch.take(),
            timeline,
            ..Measurement::default()
        };
        if let Some((meter, local)) = meter.zip(self.local.as_ref()) {
            meter.finish(local.metered(), &mut measurement).await?;
        }
        let mut phases = self.phases.lock();
        let names = std::iter::once(name.to_owned()).chain((2..).map(|number| format!("{name}-{number}")));
        let name = names.into_iter().find(|name| phases.iter().all(|phase| phase.name != *name)).unwrap_or_default();
        phases.push(Phase { name, measurement });
        Ok(())
    }

    /// Takes samples until a process crashes.
    async fn watch_over(&self, meter: Option<&Meter>, timeline: &mut Vec<Sample>) -> Result<Infallible> {
        let (start, mut ticks) = (Instant::now(), interval(SAMPLE_PERIOD));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        loop {
            ticks.tick().await;
            let (seconds, ready_pods) = (start.elapsed().as_secs_f64(), self.observer.ready_pods());
            let mut sample = Sample { seconds, ready_pods, ..Sample::default() };
            if let Some((meter, local)) = meter.zip(self.local.as_ref()) {
                local.check()?;
                sample = meter.sample(&local.metered(), sample);
            }
            timeline.push(sample);
        }
    }

    /// Waits until each of `items` has passed `check`, which must cost the API server nothing.
    pub async fn wait_for_each<T>(&self, what: &str, items: &[T], check: impl Fn(&T) -> Result<()>) -> Result<()> {
        let (progress, deadline) = (self.progress(what, items.len()), Instant::now() + self.timeout());
        let mut unfinished: Vec<_> = items.iter().collect();
        for polls in 0u32.. {
            // To look at all of them each time would take a tenth of a core from what is being measured.
            if polls.is_multiple_of(10) {
                unfinished.retain(|item| check(item).is_err());
            }
            while unfinished.pop_if(|item| check(item).is_ok()).is_some() {}
            progress.set_position((items.len() - unfinished.len()) as u64);
            let Some(last) = unfinished.last() else { break };
            if Instant::now() > deadline {
                let late = || format!("{} of {} {what} are unfinished at --timeout", unfinished.len(), items.len());
                check(last).with_context(late)?;
            }
            sleep(POLL).await;
        }
        Ok(())
    }

    /// A bar that shows only on a terminal.
    pub fn progress(&self, what: &str, total: usize) -> ProgressBar {
        let style = ProgressStyle::with_template("{prefix} {wide_bar} {pos}/{len} {msg}, {elapsed}");
        let bar = ProgressBar::new(total as u64).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        bar.with_prefix(self.manager_name()).with_message(what.to_owned())
    }

    /// Waits until a local manager has written nothing for the quiet period, but for the Leases that it always renews.
    pub async fn wait_quiet(&self) -> Result<()> {
        let Some(local) = &self.local else { return Ok(()) };
        let audit = local.cluster.audit()?;
        let quiet_period = Duration::from_secs(self.options.quiet_period.into());
        let deadline = Instant::now() + self.timeout();
        let (mut mark, mut quiet_since) = (audit.mark()?, Instant::now());
        while quiet_since.elapsed() < quiet_period {
            sleep(POLL).await;
            local.check()?;
            let since = std::mem::replace(&mut mark, audit.mark()?);
            let writes = audit.events_since(since, |event| is_manager_write(event) && event.resource != "leases")?;
            if let Some(last) = writes.last() {
                quiet_since = Instant::now();
                ensure!(quiet_since < deadline, "the manager still writes at --timeout: {} {}", last.verb, last.uri);
            }
        }
        Ok(())
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.options.timeout.into())
    }
}
