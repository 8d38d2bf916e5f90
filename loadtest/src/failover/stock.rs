//! The events, as they befall stock's leader while one standby waits.

use anyhow::{Result, ensure};
use shoal_testbed::{Cluster, Signal, Stock, StockOptions};
use tokio::time::sleep;

use super::{BASELINE, Event, Options, Probes, REST, Trial, until};

pub struct StockRig {
    leader: Stock,
    standby: Stock,
    options: StockOptions,
    cluster: Cluster,
}

impl StockRig {
    pub async fn start(cluster: &Cluster, options: &Options) -> Result<Self> {
        let options = options.stock();
        let leader = Stock::start(cluster, StockOptions { name: "stock-0".into(), ..options.clone() }).await?;
        let standby = Stock::spawn(cluster, StockOptions { name: "stock-1".into(), ..options.clone() })?;
        Ok(Self { leader, standby, options, cluster: cluster.clone() })
    }

    /// Gives nothing for an event that only a fleet can have.
    pub async fn measure(&mut self, event: Event, probes: &Probes) -> Result<Option<Trial>> {
        let signal = match event {
            Event::Baseline => None,
            Event::Stopped => Some(Signal::TERM),
            Event::Killed => Some(Signal::KILL),
            Event::Frozen => Some(Signal::STOP),
            Event::Added
            | Event::Drained
            | Event::CutOff
            | Event::CutOffFromApi
            | Event::CoordinatorKilled
            | Event::HostDied
            | Event::Takeover => {
                return Ok(None);
            }
        };
        probes.warm_up().await?;
        sleep(REST).await;
        let waits = probes.during(|_| true, self.cause(signal)).await?;
        if signal.is_some() {
            let old = self.leader.process();
            if old.is_running() {
                old.kill().await?;
            }
            let fresh = Stock::spawn(&self.cluster, StockOptions { name: old.name().into(), ..self.options.clone() })?;
            self.leader = std::mem::replace(&mut self.standby, fresh);
        }
        Ok(Some(Trial::new(event, &waits, |_| signal.is_some())))
    }

    async fn cause(&self, signal: Option<Signal>) -> Result<()> {
        ensure!(!self.standby.has_led(), "the leader lost its Lease with no help; the machine is too busy");
        let Some(signal) = signal else {
            sleep(BASELINE).await;
            return Ok(());
        };
        self.leader.process().signal(signal)?;
        until("the standby leads", || async {
            ensure!(self.standby.has_led(), "its log ends:\n{}", self.standby.process().log_tail(""));
            Ok(())
        })
        .await
    }
}
