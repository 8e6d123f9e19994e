//! What to make, and what is heard of it meanwhile.

use std::path::PathBuf;

use halfbyte::LoadOptions;
use halfbyte_core::models::Config;
use halfbyte_core::{Error, Result};

use crate::TextSource;

/// The group sizes that every AWQ runtime has kernels for, best first.
const GROUPS: [usize; 3] = [128, 64, 32];

/// One conversion.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The folder to write.
    pub output: PathBuf,
    /// The format.
    pub scheme: Scheme,
    /// Fixes which text is used.
    pub seed: u64,
    /// The most resident memory. By default, what is free.
    pub max_memory: Option<u64>,
    /// The backend and the threads.
    pub load: LoadOptions,
}

/// A format, and how weights are rounded to it.
#[derive(Clone, Debug)]
pub enum Scheme {
    /// 4 bits in groups.
    Awq {
        /// Inputs in a group. By default the most that divides every layer.
        group: Option<usize>,
        /// Whether every zero point is 8.
        symmetric: bool,
        /// Without it, each weight goes to its nearest level.
        calibration: Option<Calibration>,
    },
    /// 8 bits, symmetric, with one scale for each output.
    Int8,
}

/// The text that rounding is fitted to.
#[derive(Clone, Debug)]
pub struct Calibration {
    /// Where it comes from.
    pub source: TextSource,
    /// How many windows.
    pub samples: usize,
    /// The tokens in each.
    pub length: usize,
}

/// News of a conversion.
#[derive(Clone, Copy, Debug)]
pub enum Progress<'a> {
    /// A task has come this far, in units of its own.
    Step {
        /// What is being done.
        task: &'static str,
        /// Starts above zero on a resume.
        done: usize,
        /// Where it ends.
        total: usize,
    },
    /// One line on a choice made on the user's behalf.
    Notice(&'a str),
}

pub(crate) type Listener<'a> = &'a mut dyn FnMut(Progress<'_>);

impl Scheme {
    pub(crate) fn calibration(&self) -> Option<&Calibration> {
        if let Self::Awq { calibration, .. } = self { calibration.as_ref() } else { None }
    }

    /// The scheme with the choices that depend on the model made, or why the model cannot have it.
    pub(crate) fn fitted(mut self, config: &Config, listener: Listener) -> Result<Self> {
        let Self::Awq { group, calibration, .. } = &mut self else { return Ok(self) };
        let widths = [config.hidden, config.heads * config.head_dim, config.intermediate];
        let misfit = |group: usize| widths.into_iter().find(|width| !width.is_multiple_of(group));
        let fits = GROUPS.into_iter().find(|&group| misfit(group).is_none());
        let Some(fits) = fits.filter(|_| (config.kv_heads * config.head_dim).is_multiple_of(8)) else {
            return Err(Error::Request(format!(
                "no AWQ group size divides the model's widths {widths:?}; use --w-bits 8"
            )));
        };
        if let Some((asked, width)) = group.and_then(|asked| Some((asked, misfit(asked)?))) {
            let problem =
                format!("groups of {asked} do not divide the model's width of {width}; use --w-group-size {fits}");
            return Err(Error::Request(problem));
        }
        if group.is_none() && fits != GROUPS[0] {
            listener(Progress::Notice(&format!("using groups of {fits}, the largest that divide every layer")));
        }
        group.get_or_insert(fits);

        let context = context(config);
        if let Some(Calibration { length, .. }) =
            calibration.as_mut().filter(|calibration| calibration.length > context)
        {
            listener(Progress::Notice(&format!(
                "samples are cut from {length} to the model's context of {context} tokens"
            )));
            *length = context;
        }
        Ok(self)
    }
}

/// The longest window that the model runs as it was trained to.
pub(crate) fn context(config: &Config) -> usize {
    config.rope.own_context().min(config.sliding_window.unwrap_or(usize::MAX))
}
