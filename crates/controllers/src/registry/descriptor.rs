//! What a row of the table says of a controller.

use std::num::NonZeroUsize;

use shoal_runtime::Registration;

use crate::settings::{FlagError, Gate, Settings};

/// What `--controllers` may call a controller, when it runs, and how it is made.
#[derive(Debug)]
pub struct ControllerDescriptor {
    /// Stock's name, less its `-controller` suffix.
    pub name: &'static str,
    /// The older name that stock still accepts, if that is another.
    pub alias: Option<&'static str>,
    /// Whether `*` turns it on where there is no cloud provider.
    pub by_default: bool,
    /// It runs only if all of these are on.
    pub gates: &'static [Gate],
    /// It runs only with a cloud provider, and `*` then turns it on.
    pub(super) needs_cloud: bool,
    /// The value of its `--concurrent-*-syncs` flag, if that is given.
    pub(super) syncs: fn(&Settings) -> Option<NonZeroUsize>,
    pub(super) register: fn(&Settings) -> Registered,
}

impl ControllerDescriptor {
    pub(super) const fn new(name: &'static str, register: fn(&Settings) -> Registered) -> Self {
        Self { name, alias: None, by_default: true, gates: &[], needs_cloud: false, syncs: |_| None, register }
    }

    pub(super) const fn alias(self, alias: &'static str) -> Self {
        Self { alias: Some(alias), ..self }
    }

    pub(super) const fn off_by_default(self) -> Self {
        Self { by_default: false, ..self }
    }

    pub(super) const fn behind(self, gates: &'static [Gate]) -> Self {
        Self { gates, ..self }
    }

    pub(super) const fn needs_cloud(self) -> Self {
        Self { needs_cloud: true, ..self.off_by_default() }
    }

    pub(super) const fn syncs(self, syncs: fn(&Settings) -> Option<NonZeroUsize>) -> Self {
        Self { syncs, ..self }
    }

    /// Whether `name` is one of its spellings.
    pub fn answers_to(&self, name: &str) -> bool {
        self.name == name.strip_suffix("-controller").unwrap_or(name) || self.alias == Some(name)
    }
}

/// A controller that is ready to run, or none if the flags leave it nothing to do.
pub(super) type Registered = Result<Option<Registration>, FlagError>;

/// What a controller's `register` function may return.
pub(super) trait Outcome {
    fn registered(self) -> Registered;
}

impl Outcome for Registration {
    fn registered(self) -> Registered {
        Ok(Some(self))
    }
}

impl Outcome for Option<Registration> {
    fn registered(self) -> Registered {
        Ok(self)
    }
}

impl<T: Outcome> Outcome for Result<T, FlagError> {
    fn registered(self) -> Registered {
        self?.registered()
    }
}
