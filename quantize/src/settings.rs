//! A conversion's settings, and the progress that it reports.

use std::cmp::Reverse;
use std::path::PathBuf;

use halfbyte::LoadOptions;
use halfbyte_core::models::{Blueprint, Config};
use halfbyte_core::{Error, Result};

use crate::text_source::TextSource;

/// The group sizes that every AWQ runtime has kernels for, best first.
const GROUP_SIZES: [usize; 3] = [128, 64, 32];
/// Rows in a step. The same on every backend, so that sums are joined in one order.
pub(crate) const STEP_ROWS: usize = 256;

/// One conversion.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The folder to write.
    pub output: PathBuf,
    /// The format.
    pub scheme: Scheme,
    /// Chooses the calibration samples.
    pub seed: u64,
    /// The limit on resident memory. By default, what is free.
    pub max_memory: Option<u64>,
    /// The limit on the bytes of a shard's tensors. By default, the usual one.
    pub max_shard_size: Option<u64>,
    /// The backend and the threads.
    pub load: LoadOptions,
}

/// A format, and how weights are rounded to it.
#[derive(Clone, Debug)]
pub enum Scheme {
    /// 4 bits in groups.
    Awq {
        /// Inputs in a group. By default the largest size that divides every layer.
        group: Option<usize>,
        /// Whether every zero point is 8.
        symmetric: bool,
        /// Without calibration, each weight is rounded to its nearest level.
        calibration: Option<Calibration>,
    },
    /// 8 bits, symmetric, with one scale for each output.
    Int8,
}

/// How quantized matrices are saved.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Layout {
    AwqGemm,
    /// compressed-tensors' `pack-quantized`, in symmetric groups. transformers reads 4-bit experts in no other layout.
    PackedInt4,
    /// The same with 8 bits, and one scale for each output.
    Int8,
}

/// The text whose activations guide the rounding.
#[derive(Clone, Debug)]
pub struct Calibration {
    /// Where the text comes from.
    pub source: TextSource,
    /// How many windows.
    pub samples: usize,
    /// The tokens in each window.
    pub length: usize,
}

/// What a conversion reports as it runs.
#[derive(Clone, Copy, Debug)]
pub enum Progress<'a> {
    /// A task has come this far, in units of its own.
    Step {
        /// What is being done.
        task: &'static str,
        /// Starts above zero on a resume.
        done: usize,
        /// The value of `done` when the task ends.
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

    pub(crate) fn group(&self) -> Option<usize> {
        if let Self::Awq { group, .. } = self { *group } else { None }
    }

    pub(crate) fn layout(&self, config: &Config) -> Layout {
        match self {
            Self::Int8 => Layout::Int8,
            Self::Awq { .. } if config.layers.iter().any(|layer| layer.experts().is_some()) => Layout::PackedInt4,
            Self::Awq { .. } => Layout::AwqGemm,
        }
    }

    /// Fills in the settings that depend on the model, or says why the model cannot have this scheme.
    pub(crate) fn resolve(mut self, config: &Config, listener: Listener) -> Result<Self> {
        let layout = self.layout(config);
        let Self::Awq { group, symmetric, calibration } = &mut self else { return Ok(self) };
        *group = Some(choose_group_size(*group, config, listener)?);
        if layout == Layout::PackedInt4 {
            *symmetric = true;
            listener(Progress::Notice(
                "experts are saved as compressed-tensors, in symmetric groups, for transformers",
            ));
        }

        let context = context(config);
        if let Some(Calibration { length, .. }) = calibration
            && *length > context
        {
            listener(Progress::Notice(&format!(
                "samples are cut from {length} to the model's context of {context} tokens"
            )));
            *length = context;
        }
        Ok(self)
    }
}

fn choose_group_size(asked: Option<usize>, config: &Config, listener: Listener) -> Result<usize> {
    let layers = (0..config.layers.len()).map(|layer| Blueprint::layer(config, context(config), layer));
    let matrices = layers.flat_map(|layer| layer.recipes).filter(|recipe| !recipe.stays_dense);
    let mut widths = Vec::from_iter(matrices.map(|recipe| recipe.stored_inputs));
    widths.sort_by_key(|&width| Reverse(width));
    widths.dedup();
    let indivisible_width = |group: usize| widths.iter().copied().find(|width| !width.is_multiple_of(group));
    // AWQ packs eight outputs to a word.
    let kv_fills_words =
        config.attentions().all(|attention| (attention.kv_heads * attention.head_dim).is_multiple_of(8));
    let largest = match GROUP_SIZES.into_iter().find(|&group| indivisible_width(group).is_none()) {
        Some(largest) if kv_fills_words => largest,
        _ => {
            let problem = format!("no AWQ group size divides the model's widths {widths:?}; use --w-bits 8");
            return Err(Error::Request(problem));
        }
    };
    let Some(asked) = asked else {
        if largest != GROUP_SIZES[0] {
            listener(Progress::Notice(&format!("using groups of {largest}, the largest that divide every layer")));
        }
        return Ok(largest);
    };
    if let Some(width) = indivisible_width(asked) {
        let problem =
            format!("groups of {asked} do not divide the model's width of {width}; use --w-group-size {largest}");
        return Err(Error::Request(problem));
    }
    Ok(asked)
}

/// The longest sample: the model's context, or its sliding window if that is shorter.
pub(crate) fn context(config: &Config) -> usize {
    config.own_context().min(config.sliding_window().unwrap_or(usize::MAX))
}
