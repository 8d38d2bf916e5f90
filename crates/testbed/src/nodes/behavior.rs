//! What a pod asks of its simulated node, through an annotation or the name of an image.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use jiff::SignedDuration;

use super::pod::Pod;

/// The pod annotation that steers a simulated node: directives, separated by commas.
///
/// An image called `sim/DIRECTIVE` does the same, which suits `kubectl set image`.
///
/// | Directive | The pod |
/// | --- | --- |
/// | `unscheduled` | is bound to no node |
/// | `pending` | is bound, but never starts |
/// | `never-ready` | runs, but is not ready |
/// | `ready-after:2s` | runs, and is ready later |
/// | `exit-3`, `exit-3:2s` | runs, then its containers exit with that code; its restart policy applies |
/// | `linger`, `linger:2s` | runs on once deleted, for that long or until the directive is removed |
pub const BEHAVIOR_ANNOTATION: &str = "sim.shoal.dev/behavior";
const IMAGE_PREFIX: &str = "sim/";

/// When something happens, counted from the step before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Delay {
    For(Duration),
    Forever,
}

impl Delay {
    pub const NONE: Self = Self::For(Duration::ZERO);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Behavior {
    pub schedules: bool,
    pub starts: bool,
    pub ready: Delay,
    pub exit: Option<(i32, Duration)>,
    pub linger: Delay,
}

impl Default for Behavior {
    fn default() -> Self {
        Self { schedules: true, starts: true, ready: Delay::NONE, exit: None, linger: Delay::NONE }
    }
}

impl Behavior {
    pub fn of(pod: &Pod) -> Result<Self> {
        let images = pod.spec.containers.iter().filter_map(|container| container.image.strip_prefix(IMAGE_PREFIX));
        let annotated = pod.metadata.annotations.get(BEHAVIOR_ANNOTATION).into_iter().flat_map(|list| list.split(','));
        Self::parse(images.chain(annotated))
    }

    fn parse<'a>(directives: impl Iterator<Item = &'a str>) -> Result<Self> {
        let mut behavior = Self::default();
        for directive in directives.map(str::trim).filter(|directive| !directive.is_empty()) {
            behavior.apply(directive).with_context(|| format!("bad directive {directive:?}"))?;
        }
        Ok(behavior)
    }

    fn apply(&mut self, directive: &str) -> Result<()> {
        let (name, delay) = match directive.split_once(':') {
            Some((name, delay)) => (name, Some(Duration::try_from(delay.parse::<SignedDuration>()?)?)),
            None => (directive, None),
        };
        match (name, delay) {
            ("unscheduled", None) => self.schedules = false,
            ("pending", None) => self.starts = false,
            ("never-ready", None) => self.ready = Delay::Forever,
            ("ready-after", Some(delay)) => self.ready = Delay::For(delay),
            ("linger", _) => self.linger = delay.map_or(Delay::Forever, Delay::For),
            _ => match name.strip_prefix("exit-") {
                Some(code) => self.exit = Some((code.parse()?, delay.unwrap_or_default())),
                None => {
                    bail!("use unscheduled, pending, never-ready, ready-after:TIME, exit-N[:TIME] or linger[:TIME]")
                }
            },
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn directives_combine() {
        let behavior = Behavior::parse("ready-after:500ms, exit-3:2s,linger".split(',')).unwrap();
        assert_eq!(behavior.ready, Delay::For(Duration::from_millis(500)));
        assert_eq!(behavior.exit, Some((3, Duration::from_secs(2))));
        assert_eq!(behavior.linger, Delay::Forever);
    }

    #[test]
    fn a_bad_directive_is_named() {
        for directive in ["sleepy", "ready-after", "linger:soon", "linger:-1s", "exit-x", "pending:1s"] {
            let error = Behavior::parse([directive].into_iter()).unwrap_err();
            assert_eq!(error.to_string(), format!("bad directive {directive:?}"));
        }
    }
}
