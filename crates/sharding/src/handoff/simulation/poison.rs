//! A namespace that kills any worker which works on it, among others that do no harm.

use super::{Env, network::Message};
use crate::{
    Instance, Namespaces, ShardSet, Slot,
    handoff::{Action, Admission, Turnstile},
};

pub const POISON: &str = "poison";

/// A worker's reconciles, as far as they bear on that.
#[derive(Default)]
pub struct Reconciles {
    pub turnstile: Turnstile,
    isolated: Namespaces,
    announced: u64,
}

impl Reconciles {
    pub fn act(&mut self, action: &Action) {
        match action {
            Action::Arrange(arrangement) => self.isolated.clone_from(&arrangement.isolated),
            Action::Suspect(probation) => self.turnstile.follow(probation.clone()),
            _ => {}
        }
    }

    /// Runs a key in each namespace that may run. Returns whether the worker has died of that.
    pub fn step(&mut self, instance: Instance, serving: ShardSet, env: &mut Env) -> bool {
        self.turnstile.step(env.now);
        let working = self.turnstile.working();
        if std::mem::replace(&mut self.announced, working.serial) != working.serial {
            env.send(Message::Working(instance, working));
        }
        // The others share its slot, as far as the turnstile can tell.
        let slot = Slot::home(POISON);
        for namespace in ["before", POISON, "after"] {
            if serving.contains(slot) && !self.isolated.contains(namespace) {
                match self.turnstile.enter("job", slot, namespace, env.now) {
                    Admission::Wait => {}
                    _ if namespace == POISON => return true,
                    _ => self.turnstile.leave(namespace),
                }
            }
        }
        // Its keys have ended, and a real worker steps again at once.
        self.turnstile.step(env.now);
        false
    }
}
