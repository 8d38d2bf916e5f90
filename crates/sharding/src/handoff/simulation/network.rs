//! The messages that are on their way between workers and coordinators.

use shoal_seams::Instant;

use crate::{
    Instance,
    handoff::{Grant, LoadReport, Profile, Report, Working},
};

#[derive(Clone)]
pub enum Message {
    Report(Profile, Report, Option<LoadReport>),
    Grant(Instance, Grant),
    Working(Instance, Working),
    Noted(Instance, u64),
}

#[derive(Default)]
pub struct Network(Vec<(Instant, Message)>);

impl Network {
    pub fn post(&mut self, arrives: Instant, message: Message) {
        self.0.push((arrives, message));
    }

    /// What has arrived by `now`, in any order.
    pub fn arrivals(&mut self, now: Instant, random: &mut shoal_seams::Rng) -> Vec<Message> {
        let mut due: Vec<_> = self.0.extract_if(.., |(arrives, _)| *arrives <= now).map(|(_, it)| it).collect();
        random.shuffle(&mut due);
        due
    }
}
