//! How long a step may take before it counts as stalled.

use std::time::Duration;

use crate::{Error, Result};

/// The one step timeout, as a layer that waits sees it.
#[derive(Clone, Copy, Debug)]
pub struct StepTimeout {
    /// How long to wait.
    pub limit: Duration,
    /// What a user can raise, for an error to name.
    pub setting: &'static str,
    is_overridden: bool,
}

impl StepTimeout {
    /// Enough for a long prefill step on a slow processor.
    pub const DEFAULT: Duration = Duration::from_secs(600);

    /// The seconds in the environment's `variable`, or else the default.
    pub fn from_environment(variable: &'static str) -> Result<Self> {
        let Some(text) = std::env::var_os(variable).filter(|text| !text.is_empty()) else {
            return Ok(Self { limit: Self::DEFAULT, setting: variable, is_overridden: false });
        };
        let seconds = text.to_str().and_then(|text| text.parse().ok()).filter(|&seconds| seconds > 0.0);
        match seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()) {
            Some(limit) => Ok(Self { limit, setting: variable, is_overridden: true }),
            None => Err(Error::Request(format!("{variable} is {text:?}; it must be a number of seconds above 0"))),
        }
    }

    /// Takes the limit that the front end passed down, unless the environment overrides it.
    pub fn given(self, limit: Duration) -> Self {
        if self.is_overridden { self } else { Self { limit, setting: "--step-timeout", ..self } }
    }
}
