//! `shoal top`: the fleet at a glance, redrawn on a terminal and printed once elsewhere.

mod frame;
mod screen;

use std::{io::IsTerminal, time::Duration};

use anyhow::Result;
use clap::Args;
use shoal_api::v1;
use shoal_controllers::settings::go;
use shoal_daemon::{FleetFlags, stop_on_signal};
use tokio::time::{Instant, sleep};

use self::{
    frame::{Frame, Sample},
    screen::Screen,
};
use super::{
    Format, Remote,
    output::{Show, fit_for_stdout},
    printable,
};

#[derive(Args)]
pub struct TopFlags {
    /// The time between two looks, over which rates are measured
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = interval)]
    interval: Duration,
    /// Print one view and exit, as when the output is not a terminal
    #[arg(long)]
    once: bool,
    #[command(flatten)]
    format: Format,
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_millis(100)..=Duration::from_secs(3600);
    go::period(text).ok().filter(|interval| allowed.contains(interval)).ok_or("use a duration from 100ms to 1h")
}

pub async fn top(fleet: &FleetFlags, TopFlags { interval, once, format }: TopFlags) -> Result<()> {
    let (mut remote, name) = (Remote::new(fleet).await?, fleet.fleet.as_str());
    let mut before = sample(&mut remote).await?;
    if once || !format.is_for_people() || !std::io::stdout().is_terminal() {
        sleep(interval).await;
        return format.print(&Frame::new(name, &sample(&mut remote).await?, &before));
    }

    let stop = stop_on_signal()?;
    let mut screen = Screen::enter(stop.clone())?;
    let redraw = async {
        let (mut picture, mut complaint) = (Frame::new(name, &before, &before).show(format.is_wide()), String::new());
        loop {
            screen.draw(&fit_for_stdout(format!("{complaint}{picture}")))?;
            sleep(interval).await;
            match sample(&mut remote).await {
                Ok(now) => {
                    (picture, complaint) = (Frame::new(name, &now, &before).show(format.is_wide()), String::new());
                    before = now;
                }
                Err(error) => complaint = format!("Out of date: {}\n", printable(&error.to_string())),
            }
        }
    };
    stop.run_until_cancelled(redraw).await.unwrap_or(Ok(()))
}

async fn sample(remote: &mut Remote) -> Result<Sample> {
    let (status, at) = (remote.status().await?, Instant::now());
    let inspection = remote.ask(async |admin| admin.inspect(v1::Inquiry::default()).await);
    Ok(Sample { status, workers: inspection.await?.workers, at })
}
