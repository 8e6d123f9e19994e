//! How one module is said to be quantized, and which modules that is said of.

use fancy_regex::{Regex, RegexBuilder};

use super::SUPPORTED;
use super::settings::Settings;
use crate::Result;
use crate::checkpoint::Fields;
use crate::weights::Bits;

const BITS: [&str; 3] = ["bits", "w_bit", "wbits"];
const GROUP: [&str; 2] = ["group_size", "q_group_size"];
/// The most that one pattern may take, compiled and for one match. A module's name is a few dozen bytes.
const MAX_PATTERN_BYTES: usize = 1 << 20;
const MAX_BACKTRACKS: usize = 10_000;

/// Each field is `None` where the settings do not say.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Scheme {
    pub bits: Option<Bits>,
    /// Inputs per group.
    pub group: Option<usize>,
    /// Whether every zero point is the middle level.
    pub is_symmetric: Option<bool>,
    /// Whether each group's inputs are scattered, so that a `g_idx` must list them.
    pub has_act_order: Option<bool>,
}

impl Scheme {
    /// The group size of one group to each output, which tools write as -1.
    pub const WHOLE_ROW: usize = usize::MAX;

    /// The scheme of AutoAWQ, AutoGPTQ and their heirs, which share most spellings.
    pub(super) fn parse(settings: &mut Settings) -> Result<Self> {
        let has_static_groups = settings.first_value(&["static_groups"])? == Some(true);
        let desc_act = settings.agreed(&["desc_act"], |fields, name| fields.optional::<bool>(name))?;
        // transformers 5 leaves GPTQ's default `sym` in AWQ's settings, where it means nothing.
        let symmetry = if settings.first(&["zero_point"]).is_some() { "zero_point" } else { "sym" };
        Ok(Self {
            bits: settings.agreed(&BITS, bits)?,
            group: settings.agreed(&GROUP, group)?,
            is_symmetric: settings.agreed(&[symmetry], is_symmetric)?,
            // Static groups are fixed before the inputs are sorted, so they stay in order.
            has_act_order: desc_act.map(|desc_act| desc_act && !has_static_groups),
        })
    }

    /// This scheme with one module's overrides.
    pub(super) fn with(self, overrides: &Fields) -> Result<Self> {
        Ok(Self {
            bits: bits(overrides, "bits")?.or(self.bits),
            group: group(overrides, "group_size")?.or(self.group),
            is_symmetric: is_symmetric(overrides, "sym")?.or(self.is_symmetric),
            has_act_order: overrides.optional("desc_act")?.or(self.has_act_order),
        })
    }
}

pub fn bits(fields: &Fields, name: &str) -> Result<Option<Bits>> {
    match fields.optional::<f64>(name)? {
        None => Ok(None),
        Some(4.0) => Ok(Some(Bits::Four)),
        Some(8.0) => Ok(Some(Bits::Eight)),
        Some(bits) => Err(fields.unsupported(format_args!("{bits}-bit quantization (`{name}`)"), SUPPORTED)),
    }
}

pub fn group(fields: &Fields, name: &str) -> Result<Option<usize>> {
    if fields.optional::<f64>(name)?.is_some_and(|size| size <= 0.0) {
        return Ok(Some(Scheme::WHOLE_ROW));
    }
    fields.count(name, u32::MAX as usize)
}

fn is_symmetric(fields: &Fields, name: &str) -> Result<Option<bool>> {
    let is_negated = name == "zero_point";
    Ok(fields.optional::<bool>(name)?.map(|value| value != is_negated))
}

#[derive(Clone, Debug)]
pub struct Rule {
    pub modules: Modules,
    /// `None` for modules that stay dense.
    pub scheme: Option<Scheme>,
}

#[derive(Clone, Debug)]
pub enum Modules {
    Named(String),
    Containing(String),
    Matching(Regex),
    /// Embedding tables.
    Tables,
    All,
}

impl Modules {
    /// The modules that Python's `re.match` finds with `pattern`, which one of `fields` holds.
    pub fn matching(fields: &Fields, pattern: &str) -> Result<Self> {
        let mut builder = RegexBuilder::new(&format!("^(?:{pattern})"));
        let regex = builder.delegate_size_limit(MAX_PATTERN_BYTES).backtrack_limit(MAX_BACKTRACKS).build();
        regex
            .map(Self::Matching)
            .map_err(|cause| fields.error(format!("the pattern `{pattern}` cannot be used: {cause}")))
    }

    pub fn include(&self, module: &str, is_table: bool) -> bool {
        match self {
            Self::Named(name) => module == name,
            Self::Containing(part) => {
                // Lists that were made on the language model alone lack its place in a model with a tower.
                module.contains(part) || module.replacen("language_model.", "", 1).contains(part)
            }
            Self::Matching(pattern) => pattern.is_match(module).unwrap_or(false),
            Self::Tables => is_table,
            Self::All => true,
        }
    }
}
